"""What a run starts from, whatever it learns: its settings, its model and its first weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dformerpp.console import log
from dformerpp.data.dataset import Dataset
from dformerpp.devices import has_bf16
from dformerpp.errors import InputError, listing, root_cause
from dformerpp.models import Preprocessing, Variant
from dformerpp.models.sizes import DINO_MODELS, QUICKER_IN_BF16, check_model
from dformerpp.models.two_backbones import PREFIX, create_backbone
from dformerpp.training.settings import NO_INIT, TIMM_INIT, Recipe, Settings, overlay, read_recipe
from dformerpp.weights.format import Config, Weights
from dformerpp.weights.sources import BUNDLED, DEFAULT, load_bundled, load_weights

KNOWN_CLASSES = 0.5


@dataclass(frozen=True)
class Start:
    model: str
    init: Weights | None
    variant: Variant
    settings: Settings

    def preprocessing(self, *, raw: bool = False) -> Preprocessing:
        settings, init = self.settings, self.init
        usual = Preprocessing(depth_encoding="log" if self.model in DINO_MODELS else "standard")
        base = init.config.preprocessing if init else usual
        chosen = replace(
            base,
            channel_order=settings.channel_order or base.channel_order,
            depth_encoding=settings.depth_encoding or base.depth_encoding,
            raw=raw,
        )
        before, after = (f"{each.channel_order.upper()} and {each.depth_encoding} depth" for each in (base, chosen))
        if self.model in DINO_MODELS and before != after and replace(chosen, raw=False) != usual:
            raise InputError(
                f"{self.model} takes RGB and log depth, and the settings ask for {after}. "
                "Leave out channel_order and depth_encoding, or the paper's recipe, which is for the paper's models."
            )
        if init and before != after:
            log.info(f"{init.source} was trained on {before}. As the settings say, this run uses {after}.")
        elif init and replace(base, raw=False) != usual:
            log.info(f"Keeping the preprocessing of {init.source}: {before}.")
        return chosen

    def resolved(self, config: Config, device: torch.device, **chosen: Any) -> Settings:
        """The settings with nothing left open, given the choices that depend on the task."""
        common = {
            "size": config.size or "own",
            "crop": config.reference_size,
            "channel_order": config.preprocessing.channel_order,
            "depth_encoding": config.preprocessing.depth_encoding,
            "precision": self.settings.precision or training_precision(self.model, device),
            **self.variant.changes(),
        }
        return self.settings.model_copy(update=common | chosen)

    def initialise(self, model: nn.Module, fresh: tuple[str, ...] = ()) -> None:
        """Gives `model` the weights of `init`, but for the parts whose names start with one of `fresh`."""
        if self.settings.init == TIMM_INIT:
            _load_from_timm(model.get_submodule("encoder"), self.model.removeprefix(PREFIX), self.variant)
        elif self.init and self.init.config.variant == self.variant:
            self.init.load_into(model, fresh)
        elif self.init:
            _transfer(self.init, model, fresh)


def training_precision(model: str, device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if has_bf16(device) else "fp16"
    return "bf16" if model in QUICKER_IN_BF16 and has_bf16(device) else "fp32"


def make_start(
    recipe: Recipe,
    overrides: Mapping[str, Any],
    base: str | None = None,
    dino_base: str | None = None,
    *,
    dataset: Dataset | None = None,
    processes: int = 1,
) -> Start:
    """`base` is the recipe that speaks wherever `recipe` is silent, and `dino_base` that for a dino model."""
    asked, source = overrides.get("model") or recipe.model, overrides.get("init") or recipe.init
    usual = recipe.default_model or read_recipe(base).default_model or BUNDLED[DEFAULT]
    if asked:
        check_model(asked)
    init = _choose_init(source, asked or usual, recipe, dataset)
    if init and asked not in (None, init.config.model):
        raise InputError(f"{init.source} holds a {init.config.model}, not a {asked}. Leave out --model.")
    model = init.config.model if init else asked or usual
    if source == TIMM_INIT and not model.startswith(PREFIX):
        raise InputError(f"--init {TIMM_INIT} is for a model such as {PREFIX}resnet18. Name one with --model.")
    family = read_recipe(dino_base if model in DINO_MODELS and dino_base else base).for_model(model)
    named = {"model": model, "init": source or (init.source if init else NO_INIT)}
    wanted = overlay(recipe.for_model(model), overrides)
    settings = Settings.parse(overlay(family, wanted) | named, "Settings")
    if "batch_size" not in wanted and settings.batch_size < (parts := processes * settings.accumulate):
        settings = settings.model_copy(update={"batch_size": parts})  # a sample for each

    inherited = init.config.variant if init else Variant()
    if init and not init.config.labels:  # an encoder that was pretrained on one input is fine-tuned on both
        inherited = replace(inherited, inputs="rgbd")
    return Start(model, init, replace(inherited, **settings.variant_changes()), settings)


def _choose_init(source: str | None, model: str, recipe: Recipe, dataset: Dataset | None) -> Weights | None:
    """Unless told otherwise, a model starts from its bundled weights only for the kind of scene that they know."""
    if source:
        return None if source in (NO_INIT, TIMM_INIT) else load_weights(source)
    if recipe.needs_init:
        raise InputError(
            "This recipe fine-tunes a pretrained encoder. Give it as --init, or start from scratch with --init none."
        )
    bundled = next((load_bundled(name) for name in BUNDLED if BUNDLED[name] == model), None)
    if bundled is None or dataset is None or dataset.depth_unit == "raw":
        return None
    # On other scenes, what they know of rooms gives no steady gain.
    return bundled if dataset.classes.share_known_to(bundled.require_classes()) > KNOWN_CLASSES else None


def _transfer(init: Weights, model: nn.Module, fresh: tuple[str, ...]) -> None:
    """Copies what another variant of the model has in common with this one."""
    init.create_model()  # refuses weights that are not whole
    fresh = fresh if init.config.labels else (*fresh, "head.")
    wanted = {key: value for key, value in model.state_dict().items() if not key.startswith(fresh)}
    shared = {key: _fitted(key, init.tensors[key], value) for key, value in wanted.items() if key in init.tensors}
    model.load_state_dict({key: value for key, value in shared.items() if value is not None}, strict=False)
    new = [key for key in wanted if shared.get(key) is None]
    started = f" Of its tensors, {len(new)} start anew: {listing(new, 2)}." if new else ""
    log.info(f"Converting {init.source} to this run's variant of the model.{started}")


def _fitted(key: str, theirs: Tensor, ours: Tensor) -> Tensor | None:
    if theirs.shape == ours.shape:
        return theirs
    if "depth" in key and theirs.ndim == 4 and {theirs.shape[1], ours.shape[1]} == {1, 3}:
        # The depth stem, between colour and depth as its input. It answers a grey image as it did before.
        stem = theirs.sum(1, keepdim=True).expand(-1, ours.shape[1], -1, -1) / ours.shape[1]
        return stem if stem.shape == ours.shape else None
    return None


def _load_from_timm(encoder: nn.Module, name: str, variant: Variant) -> None:
    for stream, channels in ("rgb", 3), ("depth", variant.depth_stem_channels):
        try:
            pretrained = create_backbone(name, channels, pretrained=True)
        except InputError:
            raise
        except Exception as error:  # the hub passes on the errors of whichever HTTP client it uses
            raise InputError(
                f"timm's weights for {name} are not in the cache and could not be downloaded "
                f"({root_cause(error)}). Mend the connection, or point HF_HOME at a copy of a cache that has them."
            ) from error
        encoder.get_submodule(stream).load_state_dict(pretrained.state_dict())
