"""Everything that is decided before a run starts: frames, automatic settings and the weights' description."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from dformerpp.console import log
from dformerpp.data.dataset import Dataset
from dformerpp.data.frames import fitted, scaled
from dformerpp.data.images import Size
from dformerpp.data.splits import hold_out
from dformerpp.data.survey import Survey, verify
from dformerpp.devices import has_bf16
from dformerpp.errors import InputError, listing, unknown
from dformerpp.inference.segmenter import default_precision
from dformerpp.models import Preprocessing, list_models
from dformerpp.models.sizes import DINO_MODELS
from dformerpp.schema import Schema, format_size
from dformerpp.training.losses import balancing_weights
from dformerpp.training.samples import steps_per_epoch
from dformerpp.training.settings import NO_INIT, OWN_SIZE, Recipe, Settings, overlay, read_recipe
from dformerpp.weights.encoders import ENCODERS
from dformerpp.weights.format import Config, Provenance, Weights
from dformerpp.weights.sources import BUNDLED, DEFAULT, load_bundled, load_weights

# (epochs, fewest samples)
USUAL_SCHEDULE, DINO_SCHEDULE, CACHED_SCHEDULE = (100, 4000), (30, 6000), (6, 2000)
# On fewer validation frames, the best score is more likely luck than a better model than the last.
FEWEST_FRAMES_TO_PICK_BY = 20
SCRATCH_LR, FINE_TUNING_LR = 1e-3, 1e-4
USUAL_SIZE, NANO_SIZE = (480, 640), (240, 320)


class Plan(Schema):
    """Stored with the run, so that a resumed run decides nothing again."""

    settings: Settings
    config: Config
    provenance: Provenance
    train: tuple[str, ...]
    val: tuple[str, ...]
    data_digest: str
    class_weights: tuple[float, ...] | None = None

    @property
    def steps(self) -> int:
        assert self.settings.steps is not None
        return self.settings.steps

    def caches_tokens(self, device: torch.device) -> bool:
        return _can_cache_tokens(self.config.model, self.settings, device) and bool(self.settings.views)

    def describe(self) -> str:
        settings = self.settings
        fresh = "on the pretrained encoder" if settings.model in DINO_MODELS else "from scratch"
        origin = fresh if settings.init == NO_INIT else f"from {settings.init}"
        views = f", {settings.views} views of each frame" if settings.views else ""
        size = format_size(self.config.size) if self.config.size else "each frame's own size"
        return (
            f"Training {settings.model} {origin}, with {len(self.train)} frames and {len(self.val)} more to validate: "
            f"{self.steps} steps of {settings.batch_size} at {size}, crop {format_size(self.config.reference_size)}, "
            f"lr {settings.lr:g}, {settings.precision}{views}."
        )


def make_plan(
    dataset: Dataset, recipe: Recipe, overrides: Mapping[str, Any], device: torch.device
) -> tuple[Plan, dict[str, torch.Tensor]]:
    """The plan, and the tensors to start from."""
    asked = overrides.get("model") or recipe.model
    init = _choose_init(overrides.get("init") or recipe.init, asked, recipe)
    model = _choose_model(asked, recipe, init)
    family = read_recipe("dino" if model in DINO_MODELS else None).for_model(model)
    settings = Settings.parse(overlay(overlay(family, recipe.for_model(model)), overrides), "Settings")
    frozen = model in DINO_MODELS and not settings.encoder_lr

    train, val, survey = _choose_frames(dataset, settings)
    size, crop = _choose_sizes(settings, model, init, dataset.read(train[0]).size)
    preprocessing = _choose_preprocessing(settings, model, init, raw=dataset.depth_unit == "raw")
    cached = _can_cache_tokens(model, settings, device)
    steps = _choose_steps(settings, model, len(train), cached)
    chosen = {
        "model": model,
        "init": overrides.get("init") or recipe.init or (init.source if init else NO_INIT),
        "steps": steps,
        "views": _choose_views(settings, len(train), cached),
        "lr": settings.lr or (FINE_TUNING_LR if init else SCRATCH_LR),
        "size": size or OWN_SIZE,
        "crop": crop,
        "channel_order": preprocessing.channel_order,
        "depth_encoding": preprocessing.depth_encoding,
        "precision": settings.precision or _choose_precision(model, device),
        "keep": settings.keep or ("best" if len(val) >= FEWEST_FRAMES_TO_PICK_BY else "last"),
    }
    config = Config(model=model, reference_size=crop, size=size, preprocessing=preprocessing, labels=dataset.classes)
    # The encoder starts as the public one, unless `init` has tuned it. A tuned encoder is stored with the weights.
    config = config.model_copy(update={"encoder": init.config.encoder if init else ENCODERS.get(model)})
    torch.manual_seed(settings.seed)
    first = config.create_model()
    if init:
        init.load_into(first, _fresh_parts(init, dataset))
    if not frozen:
        config = config.model_copy(update={"encoder": None})

    inherited = init.provenance.trained if init else ()
    provenance = Provenance(
        trained=tuple(sorted({*inherited, *map(dataset.fingerprint, train)})),
        validated=tuple(map(dataset.fingerprint, val)),
    )
    if seen := len({*provenance.trained} & {*provenance.validated}):
        log.warning(f"Validation scores will be too high: this run or its --init trains on {seen} of those frames.")
    settings = settings.model_copy(update=chosen)
    plan = Plan(
        settings=settings,
        config=config,
        provenance=provenance,
        train=train,
        val=val,
        data_digest=dataset.digest([*train, *val]),
        class_weights=balancing_weights(survey.class_totals(train), settings.balance) if settings.balance else None,
    )
    return plan, config.own_tensors(first)


def loader_workers(settings: Settings, device: torch.device) -> int:
    """On a CPU, loading in the background would only take cores from the model."""
    if settings.workers is not None:
        return settings.workers
    return 0 if device.type != "cuda" else min(8, (os.cpu_count() or 1) // torch.cuda.device_count())


def _can_cache_tokens(model: str, settings: Settings, device: torch.device) -> bool:
    return device.type == "cpu" and model in DINO_MODELS and not settings.encoder_lr


def _choose_init(asked: str | None, model: str | None, recipe: Recipe) -> Weights | None:
    """Unless told otherwise, a model that has bundled weights starts from them."""
    if asked:
        return None if asked == NO_INIT else load_weights(asked)
    if recipe.needs_init:
        raise InputError(
            "This recipe fine-tunes a pretrained encoder. Give it as --init, or start from scratch with --init none."
        )
    model = model or recipe.default_model or BUNDLED[DEFAULT]
    return next((load_bundled(name) for name in BUNDLED if BUNDLED[name] == model), None)


def _choose_model(asked: str | None, recipe: Recipe, init: Weights | None) -> str:
    if asked and asked not in list_models():
        raise InputError(unknown("model", asked, list_models()))
    if init and asked not in (None, init.config.model):
        raise InputError(f"{init.source} holds a {init.config.model}, not a {asked}. Leave out --model.")
    if init:
        return init.config.model
    return asked or recipe.default_model or BUNDLED[DEFAULT]


def _choose_frames(dataset: Dataset, settings: Settings) -> tuple[tuple[str, ...], tuple[str, ...], Survey]:
    """The frames to train and to validate on, all checked."""
    if not (names := dataset.listed_for_training()):
        raise InputError(f"{dataset.root} has no frames to train on. List some in train.txt and in no other list.")
    if leaked := [name for (first, _), shared in dataset.overlaps().items() if first == "train" for name in shared]:
        log.warning(f"Not training on {listing(leaked)}: val.txt or test.txt names them, as train.txt does.")
    listed = dataset.splits.get("val", [])
    survey = verify(dataset, [*names, *listed])
    val = listed or hold_out({name: survey.class_pixels[name] for name in names}, settings.holdout)
    held_out, scored = set(val), set(map(dataset.fingerprint, [*val, *dataset.splits.get("test", [])]))
    train = [name for name in names if name not in held_out]
    copies = {name for name in train if dataset.fingerprint(name) in scored}
    if 0 < len(copies) < len(train):  # where all are copies, someone means to score the training frames
        log.warning(f"Not training on {listing(sorted(copies))}: each is a copy of a validation or test frame.")
        train = [name for name in train if name not in copies]
    return tuple(train), tuple(val), survey


def _choose_sizes(settings: Settings, model: str, init: Weights | None, frame: Size) -> tuple[Size | None, Size]:
    inherited = init.config if init and init.config.labels else None
    usual = NANO_SIZE if model == "dformerpp-nano" else USUAL_SIZE
    size = settings.size or ((inherited.size or OWN_SIZE) if inherited else usual)
    if not isinstance(size, str):
        return size, settings.crop or fitted(frame, size)
    return None, settings.crop or min(
        scaled(frame, 1), fitted(frame, inherited.reference_size if inherited else USUAL_SIZE)
    )


def _choose_preprocessing(settings: Settings, model: str, init: Weights | None, raw: bool) -> Preprocessing:
    usual = Preprocessing(depth_encoding="log" if model in DINO_MODELS else "standard")
    base = init.config.preprocessing if init else usual
    chosen = replace(
        base,
        channel_order=settings.channel_order or base.channel_order,
        depth_encoding=settings.depth_encoding or base.depth_encoding,
        raw=raw,
    )
    before, after = (f"{each.channel_order.upper()} and {each.depth_encoding} depth" for each in (base, chosen))
    if init and before != after:
        log.info(f"{init.source} was trained on {before}. As the settings say, this run uses {after}.")
    elif init and replace(base, raw=False) != usual:
        log.info(f"Keeping the preprocessing of {init.source}: {before}.")
    return chosen


def _choose_steps(settings: Settings, model: str, frames: int, cached: bool) -> int:
    epoch = steps_per_epoch(frames, settings.batch_size)
    if settings.steps or settings.epochs:
        return settings.steps or epoch * (settings.epochs or 0)
    epochs, fewest_samples = CACHED_SCHEDULE if cached else DINO_SCHEDULE if model in DINO_MODELS else USUAL_SCHEDULE
    return max(epochs * epoch, math.ceil(fewest_samples / settings.batch_size))


def _choose_views(settings: Settings, frames: int, cached: bool) -> int:
    """Zero stands for a new view every time, which only costs more where tokens could have been cached."""
    if settings.views is not None or not cached:
        return settings.views or 0
    return 8 if frames <= 100 else 4 if frames <= 1000 else 2


def _choose_precision(model: str, device: torch.device) -> str:
    if device.type != "cuda":
        return default_precision(model, device)
    return "bf16" if has_bf16(device) else "fp16"


def _fresh_parts(init: Weights, dataset: Dataset) -> tuple[str, ...]:
    if init.config.labels and init.config.labels.difference(dataset.classes):
        log.info(f"{init.source} has other classes, so its classifier is replaced by a new one.")
        return ("head.classifier.",)
    return ()
