"""Everything that is decided before a run starts: frames, automatic settings and the weights' description."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from dformerpp.console import log
from dformerpp.data.dataset import Dataset
from dformerpp.data.frames import fitted, scaled
from dformerpp.data.images import Size
from dformerpp.data.splits import hold_out
from dformerpp.errors import InputError, unknown
from dformerpp.models import Preprocessing, list_models
from dformerpp.schema import Schema, format_size
from dformerpp.training.samples import steps_per_epoch
from dformerpp.training.settings import NO_INIT, OWN_SIZE, Recipe, Settings, overlay
from dformerpp.weights.format import Config, Provenance, Weights
from dformerpp.weights.sources import load_weights

DEFAULT_EPOCHS, FEWEST_DEFAULT_STEPS = 100, 500
SCRATCH_LR, FINE_TUNING_LR = 1e-3, 1e-4
CPU_MODEL, CPU_SIZE = "dformerpp-nano", (240, 320)
GPU_MODEL, GPU_SIZE = "dformerpp-tiny", (480, 640)


class Plan(Schema):
    """Stored with the run, so that a resumed run decides nothing again."""

    settings: Settings
    config: Config
    provenance: Provenance
    train: tuple[str, ...]
    val: tuple[str, ...]
    data_digest: str

    @property
    def steps(self) -> int:
        assert self.settings.steps is not None
        return self.settings.steps

    def describe(self) -> str:
        settings = self.settings
        origin = "from scratch" if settings.init == NO_INIT else f"from {settings.init}"
        size = format_size(self.config.size) if self.config.size else "each frame's own size"
        return (
            f"Training {settings.model} {origin} on {len(self.train)} frames, validating on {len(self.val)}: "
            f"{self.steps} steps of {settings.batch_size} at {size}, crop {format_size(self.config.reference_size)}, "
            f"lr {settings.lr:g}, {settings.precision}."
        )


@dataclass(frozen=True)
class Start:
    """The weights that a run starts from, less the parts that start afresh."""

    weights: Weights
    fresh: tuple[str, ...] = ()


def make_plan(
    dataset: Dataset, recipe: Recipe, overrides: Mapping[str, Any], device: torch.device
) -> tuple[Plan, Start | None]:
    init_name = overrides.get("init") or recipe.init
    if init_name is None and recipe.needs_init:
        raise InputError(
            "This recipe fine-tunes a pretrained encoder. Give it as --init, or start from scratch with --init none."
        )
    init = None if init_name in (None, NO_INIT) else load_weights(init_name)
    model = _choose_model(overrides.get("model") or recipe.model, recipe, init, device)
    settings = Settings.parse(overlay(recipe.for_model(model), overrides), "Settings")

    train, val = _choose_frames(dataset, settings)
    dataset.require_files([*train, *val])
    size, crop = _choose_sizes(settings, model, init, dataset.read(train[0]).size)
    preprocessing = _choose_preprocessing(settings, init, raw=dataset.depth_unit == "raw")
    epoch = steps_per_epoch(len(train), settings.batch_size)
    steps = settings.epochs * epoch if settings.epochs else max(FEWEST_DEFAULT_STEPS, DEFAULT_EPOCHS * epoch)
    chosen = {
        "model": model,
        "init": init_name or NO_INIT,
        "steps": settings.steps or steps,
        "lr": settings.lr or (FINE_TUNING_LR if init else SCRATCH_LR),
        "size": size or OWN_SIZE,
        "crop": crop,
        "channel_order": preprocessing.channel_order,
        "depth_encoding": preprocessing.depth_encoding,
        "precision": settings.precision or _choose_precision(device),
        "keep": settings.keep if val else "last",
    }
    config = Config(model=model, reference_size=crop, size=size, preprocessing=preprocessing, labels=dataset.classes)
    start = None
    if init:
        start = Start(init, _fresh_parts(init, dataset))
        init.load_into(config.create_model(), start.fresh)  # a faulty file is refused before the run exists

    digest = dataset.verify([*train, *val])
    inherited = init.provenance.trained if init else ()
    provenance = Provenance(
        trained=tuple(sorted({*inherited, *map(dataset.fingerprint, train)})),
        validated=tuple(map(dataset.fingerprint, val)),
    )
    settings = settings.model_copy(update=chosen)
    plan = Plan(settings=settings, config=config, provenance=provenance, train=train, val=val, data_digest=digest)
    return plan, start


def loader_workers(settings: Settings, device: torch.device) -> int:
    """On a CPU, loading in the background would only take cores from the model."""
    if settings.workers is not None:
        return settings.workers
    return 0 if device.type != "cuda" else min(8, (os.cpu_count() or 1) // torch.cuda.device_count())


def _choose_model(asked: str | None, recipe: Recipe, init: Weights | None, device: torch.device) -> str:
    if asked and asked not in list_models():
        raise InputError(unknown("model", asked, list_models()))
    if init and asked not in (None, init.config.model):
        raise InputError(f"{init.source} holds a {init.config.model}, not a {asked}. Leave out --model.")
    if init:
        return init.config.model
    return asked or recipe.default_model or (CPU_MODEL if device.type == "cpu" else GPU_MODEL)


def _choose_frames(dataset: Dataset, settings: Settings) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if not (names := dataset.training_frames()):
        raise InputError(f"{dataset.root} has no frames to train on. List some in train.txt and in no other list.")
    val = dataset.splits.get("val") or hold_out(names, settings.holdout)
    held_out = set(val)
    return tuple(name for name in names if name not in held_out), tuple(val)


def _choose_sizes(settings: Settings, model: str, init: Weights | None, frame: Size) -> tuple[Size | None, Size]:
    if settings.size is None and init and init.config.labels:
        return init.config.size, settings.crop or init.config.reference_size
    if settings.size == OWN_SIZE:
        return None, settings.crop or min(scaled(frame, 1), fitted(frame, GPU_SIZE))
    assert not isinstance(settings.size, str)
    size = settings.size or (CPU_SIZE if model == CPU_MODEL else GPU_SIZE)
    return size, settings.crop or fitted(frame, size)


def _choose_preprocessing(settings: Settings, init: Weights | None, raw: bool) -> Preprocessing:
    base = init.config.preprocessing if init else Preprocessing()
    chosen = replace(
        base,
        channel_order=settings.channel_order or base.channel_order,
        depth_encoding=settings.depth_encoding or base.depth_encoding,
        raw=raw,
    )
    before, after = (f"{each.channel_order.upper()} and {each.depth_encoding} depth" for each in (base, chosen))
    if init and before != after:
        log.info(f"{init.source} was trained on {before}. As the settings say, this run uses {after}.")
    elif init and replace(base, raw=False) != Preprocessing():
        log.info(f"Keeping the preprocessing of {init.source}: {before}.")
    return chosen


def _choose_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def _fresh_parts(init: Weights, dataset: Dataset) -> tuple[str, ...]:
    if init.config.labels and init.config.labels.difference(dataset.classes):
        log.info(f"{init.source} has other classes, so its classifier is replaced by a new one.")
        return ("head.classifier.",)
    return ()
