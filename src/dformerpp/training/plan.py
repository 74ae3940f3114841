"""Everything that is decided before a run starts: frames, automatic settings and the weights' description."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dformerpp.console import log
from dformerpp.data.dataset import Dataset
from dformerpp.data.frames import check_modality, fitted, scaled
from dformerpp.data.images import Size
from dformerpp.data.splits import hold_out
from dformerpp.data.survey import Survey, verify
from dformerpp.errors import InputError, listing
from dformerpp.models.sizes import DINO_MODELS
from dformerpp.schema import Schema, format_size
from dformerpp.training.losses import balancing_weights
from dformerpp.training.samples import steps_per_epoch
from dformerpp.training.settings import NO_INIT, OWN_SIZE, ObjectiveName, Recipe, Settings
from dformerpp.training.start import Start, make_start
from dformerpp.weights.encoders import ENCODERS
from dformerpp.weights.format import Config, Provenance, Weights
from dformerpp.weights.sources import load_weights

# (epochs, fewest samples)
USUAL_SCHEDULE, DINO_SCHEDULE, CACHED_SCHEDULE = (100, 4000), (30, 6000), (6, 2000)
# On fewer validation frames, the best score is more likely luck than a better model than the last.
FEWEST_FRAMES_TO_PICK_BY = 20
FEW_FRAMES, MANY_CLASSES = 100, 20
# (from scratch, from --init)
USUAL_RATES, DINO_RATES = (1e-3, 1e-4), (3e-3, 6e-4)
USUAL_SIZE, NANO_SIZE = (480, 640), (240, 320)


class Plan(Schema):
    """Stored with the run, so that a resumed run decides nothing again."""

    objective: ObjectiveName = "segment"
    settings: Settings
    config: Config
    provenance: Provenance
    train: tuple[str, ...]
    val: tuple[str, ...]
    data_digest: str
    class_weights: tuple[float, ...] | None = None
    photos: tuple[int, int] | None = None
    """How many there are to train and to validate on, where they are not named."""
    outputs: int = 0
    """Of a pretraining head."""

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
        train, val = self.photos or (len(self.train), len(self.val))
        verb = "Training" if self.objective == "segment" else f"Pretraining ({self.objective})"
        variant = "".join(f", {key} {value}" for key, value in self.config.variant.changes().items())
        taught = f", taught by {settings.teacher}" if settings.teacher else ""
        return (
            f"{verb} {settings.model} {origin}{variant}{taught}, with {train} frames and {val} more to validate: "
            f"{self.steps} steps of {settings.batch_size} at {size}, crop {format_size(self.config.reference_size)}, "
            f"lr {settings.lr:g}, {settings.precision}{views}."
        )


def make_plan(
    dataset: Dataset, recipe: Recipe, overrides: Mapping[str, Any], device: torch.device
) -> tuple[Plan, dict[str, torch.Tensor]]:
    """The plan of a segmentation run, and the tensors to start from."""
    start = make_start(recipe, overrides, dino_base=_dino_recipe(dataset))
    model, init, settings = start.model, start.init, start.settings
    teacher = _checked_teacher(settings.teacher, dataset) if settings.teacher else None
    if start.variant.inputs != "rgb":
        dataset.require_depth()
    train, val, survey = choose_frames(dataset, settings)
    size, crop = choose_sizes(start, dataset.read(train[0]).size)
    config = Config(
        model=model,
        variant=start.variant,
        reference_size=crop,
        size=size,
        preprocessing=start.preprocessing(raw=dataset.depth_unit == "raw"),
        labels=dataset.classes,
        # The encoder starts as the public one, unless `init` has tuned it.
        encoder=init.config.encoder if init else ENCODERS.get(model),
    )
    torch.manual_seed(settings.seed)
    start.initialise(first := config.create_model(), _fresh_parts(init, dataset))
    if model not in DINO_MODELS or settings.encoder_lr:  # a tuned encoder is stored with the weights
        config = config.model_copy(update={"encoder": None})

    cached = _can_cache_tokens(model, settings, device)
    settings = start.resolved(
        config,
        device,
        steps=choose_steps(settings, model, len(train), cached=cached),
        views=_choose_views(settings, len(train), cached),
        lr=settings.lr or (DINO_RATES if model in DINO_MODELS else USUAL_RATES)[settings.init != NO_INIT],
        keep=settings.keep or ("best" if len(val) >= FEWEST_FRAMES_TO_PICK_BY else "last"),
    )
    plan = Plan(
        settings=settings,
        config=config,
        provenance=provenance_of(dataset, train, val, [init, teacher]),
        train=train,
        val=val,
        data_digest=dataset.digest([*train, *val]),
        class_weights=balancing_weights(survey.class_totals(train), settings.balance) if settings.balance else None,
    )
    return plan, config.own_tensors(first)


def provenance_of(
    dataset: Dataset, train: Sequence[str], val: Sequence[str], ancestors: Sequence[Weights | None]
) -> Provenance:
    inherited = (fingerprint for weights in ancestors if weights for fingerprint in weights.provenance.trained)
    trained, validated = {*inherited, *map(dataset.fingerprint, train)}, tuple(map(dataset.fingerprint, val))
    if seen := len(trained.intersection(validated)):
        log.warning(
            f"Validation scores will be too high: this run, its --init or its teacher trains on {seen} of those frames."
        )
    return Provenance(trained=tuple(sorted(trained)), validated=validated)


def _dino_recipe(dataset: Dataset) -> str:
    if len(dataset.listed_for_training()) > FEW_FRAMES:
        return "dino"
    return "dino-rare" if len(dataset.classes.names) >= MANY_CLASSES else "dino-few"


def _checked_teacher(source: str, dataset: Dataset) -> Weights:
    teacher = load_weights(source)
    if difference := teacher.require_classes().difference(dataset.classes):
        raise InputError(
            f"The classes of the teacher {source} and of {dataset.root} differ: {difference}. Use another."
        )
    check_modality(dataset.depth_unit == "raw", teacher.config.preprocessing.raw, dataset.root)
    if teacher.config.variant.inputs != "rgb":
        dataset.require_depth()
    return teacher


def loader_workers(settings: Settings, device: torch.device) -> int:
    """On a CPU, loading in the background would only take cores from the model."""
    if settings.workers is not None:
        return settings.workers
    return 0 if device.type != "cuda" else min(8, (os.cpu_count() or 1) // torch.cuda.device_count())


def _can_cache_tokens(model: str, settings: Settings, device: torch.device) -> bool:
    return device.type == "cpu" and model in DINO_MODELS and not settings.encoder_lr


def choose_frames(dataset: Dataset, settings: Settings) -> tuple[tuple[str, ...], tuple[str, ...], Survey]:
    """The frames to train and to validate on, all checked."""
    if not (names := dataset.listed_for_training()):
        raise InputError(f"{dataset.root} has no frames to train on. List some in train.txt and in no other list.")
    if leaked := [name for (first, _), shared in dataset.overlaps().items() if first == "train" for name in shared]:
        log.warning(f"Not training on {listing(leaked)}: val.txt or test.txt names them, as train.txt does.")
    listed = dataset.splits.get("val", [])
    survey = verify(dataset, [*names, *listed])
    val = listed or hold_out({name: survey.class_pixels.get(name, np.ones(1)) for name in names}, settings.holdout)
    held_out, scored = set(val), set(map(dataset.fingerprint, [*val, *dataset.splits.get("test", [])]))
    train = [name for name in names if name not in held_out]
    copies = {name for name in train if dataset.fingerprint(name) in scored}
    if 0 < len(copies) < len(train):  # where all are copies, someone means to score the training frames
        log.warning(f"Not training on {listing(sorted(copies))}: each is a copy of a validation or test frame.")
        train = [name for name in train if name not in copies]
    return tuple(train), tuple(val), survey


def choose_sizes(start: Start, frame: Size) -> tuple[Size | None, Size]:
    """The working size and the crop."""
    settings, model, init = start.settings, start.model, start.init
    inherited = init.config if init and init.config.labels else None
    usual = NANO_SIZE if model == "dformerpp-nano" else USUAL_SIZE
    size = settings.size or ((inherited.size or OWN_SIZE) if inherited else usual)
    if not isinstance(size, str):
        return size, settings.crop or fitted(frame, size)
    return None, settings.crop or min(
        scaled(frame, 1), fitted(frame, inherited.reference_size if inherited else USUAL_SIZE)
    )


def choose_steps(settings: Settings, model: str, frames: int, *, cached: bool) -> int:
    epoch = steps_per_epoch(frames, settings.batch_size)
    if settings.steps or settings.epochs:
        return settings.steps or epoch * (settings.epochs or 0)
    epochs, fewest_samples = CACHED_SCHEDULE if cached else DINO_SCHEDULE if model in DINO_MODELS else USUAL_SCHEDULE
    return max(epochs * epoch, math.ceil(fewest_samples / settings.batch_size))


def _choose_views(settings: Settings, frames: int, cached: bool) -> int:
    """Zero stands for a new view every time, which only costs more where tokens could have been cached."""
    if settings.views is not None or not cached:
        return settings.views or 0
    return 8 if frames <= FEW_FRAMES else 4 if frames <= 1000 else 2


def _fresh_parts(init: Weights | None, dataset: Dataset) -> tuple[str, ...]:
    if init and init.config.labels and init.config.labels.difference(dataset.classes):
        log.info(f"{init.source} has other classes, so its classifier is replaced by a new one.")
        return ("head.classifier.",)
    return ()
