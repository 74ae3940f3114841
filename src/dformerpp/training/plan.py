"""Everything that is decided before a run starts: frames, automatic settings and the weights' description."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from dformerpp.console import log
from dformerpp.data.dataset import Dataset
from dformerpp.data.frames import check_modality, fitted, scaled
from dformerpp.data.images import Size
from dformerpp.data.mirroring import mirrored_numbers, one_sided
from dformerpp.devices import seed_random_numbers
from dformerpp.errors import InputError, listing
from dformerpp.models import SegmentationModel
from dformerpp.models.sizes import DINO_MODELS
from dformerpp.schema import LARGEST_CROP, Schema, format_size
from dformerpp.training.frame_choice import choose_frames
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
    mirrored: tuple[int, ...] | None = None
    """Each class's number in a flipped view, where left and right are different classes."""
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
    dataset: Dataset, recipe: Recipe, overrides: Mapping[str, Any], device: torch.device, processes: int = 1
) -> tuple[Plan, dict[str, torch.Tensor]]:
    """The plan of a segmentation run, and the tensors to start from."""
    start = make_start(recipe, overrides, dino_base=_dino_recipe(dataset), dataset=dataset, processes=processes)
    model, init, settings = start.model, start.init, start.settings
    teacher = _checked_teacher(settings.teacher, dataset) if settings.teacher else None
    if start.variant.inputs != "rgb":
        dataset.require_depth()
    preprocessing = start.preprocessing(raw=dataset.depth_unit == "raw")
    frames = choose_frames(dataset, settings.holdout, [init, teacher])
    train, val, survey = frames.train, frames.val, frames.survey
    size, crop = choose_sizes(start, dataset.read(train[0]).size)
    config = Config(
        model=model,
        variant=start.variant,
        reference_size=crop,
        size=size,
        preprocessing=preprocessing,
        depth_storage=survey.depth.storage(dataset.depth_unit),
        frame_size=survey.sizes.most_common(1)[0][0],
        labels=dataset.classes,
        # The encoder starts as the public one, unless `init` has tuned it.
        encoder=init.config.encoder if init else ENCODERS.get(model),
    )
    seed_random_numbers(settings.seed)
    start.initialise(first := config.create_model(), fresh := _fresh_parts(init, dataset))
    _refuse_idle_settings(first, settings, overrides)
    if model not in DINO_MODELS or settings.encoder_lr:  # a tuned encoder is stored with the weights
        config = config.model_copy(update={"encoder": None})

    cached = _can_cache_tokens(model, settings, device)
    settings = start.resolved(
        config,
        device,
        steps=choose_steps(settings, model, len(train), cached=cached),
        flip=_choose_flip(settings, dataset),
        views=_choose_views(settings, len(train), cached),
        lr=settings.lr or _choose_rate(settings, has_new_classes=bool(fresh)),
        keep=settings.keep or ("best" if len(val) >= FEWEST_FRAMES_TO_PICK_BY else "last"),
    )
    plan = Plan(
        settings=settings,
        config=config,
        provenance=frames.provenance,
        train=train,
        val=val,
        data_digest=dataset.digest([*train, *val]),
        class_weights=balancing_weights(survey.class_totals(train), settings.balance) if settings.balance else None,
        mirrored=mirrored_numbers(dataset.classes.names),
    )
    return plan, config.own_tensors(first)


def _refuse_idle_settings(model: SegmentationModel, settings: Settings, overrides: Mapping[str, Any]) -> None:
    """Before the run folder is written, for it would then hold a run that can never go on."""
    model.recompute_activations(settings.checkpoint_activations)
    if settings.freeze_depth and not model.depth_stream():
        raise InputError(f"freeze_depth finds no part of {settings.model} with `depth` in its name. Leave it out.")
    # Only where typed for this run: a recipe may serve several models, and a run's settings.yaml lists them all.
    lacking = {
        "token_dropout": None if settings.model in DINO_MODELS else "a dino model",
        "teacher_share": None if settings.teacher else "a teacher",
        "decay_power": None if settings.schedule == "poly" else "the schedule poly",
    }
    for name, what in lacking.items():
        if what and overrides.get(name):
            raise InputError(f"The setting {name} does nothing without {what}. Leave it out.")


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


def _can_cache_tokens(model: str, settings: Settings, device: torch.device) -> bool:
    return device.type == "cpu" and model in DINO_MODELS and not settings.encoder_lr


def choose_sizes(start: Start, frame: Size) -> tuple[Size | None, Size]:
    """The working size and the crop."""
    settings, model, init = start.settings, start.model, start.init
    inherited = init.config if init and init.config.labels else None
    usual = NANO_SIZE if model == "dformerpp-nano" else USUAL_SIZE
    size = settings.size or ((inherited.size or OWN_SIZE) if inherited else usual)
    if not isinstance(size, str):
        return size, checked_crop(settings.crop or fitted(frame, size))
    largest = fitted(frame, inherited.reference_size if inherited else USUAL_SIZE)
    return None, checked_crop(settings.crop or min(scaled(frame, 1), largest))


def checked_crop(crop: Size) -> Size:
    if math.prod(crop) > LARGEST_CROP:
        raise InputError(
            f"The crop would be {format_size(crop)}, and a model trains on up to {LARGEST_CROP:,} pixels at once. "
            "Give a smaller size, or a crop such as crop=512x512."
        )
    return crop


def choose_steps(settings: Settings, model: str, frames: int, *, cached: bool) -> int:
    epoch = steps_per_epoch(frames, settings.batch_size)
    if settings.steps and settings.epochs and settings.steps != epoch * settings.epochs:
        raise InputError(
            f"The settings give both steps ({settings.steps}) and epochs ({settings.epochs}), which here would be "
            f"{epoch * settings.epochs} steps. Remove the one that you do not mean."
        )
    if settings.steps or settings.epochs:
        return settings.steps or epoch * (settings.epochs or 0)
    epochs, fewest_samples = CACHED_SCHEDULE if cached else DINO_SCHEDULE if model in DINO_MODELS else USUAL_SCHEDULE
    return max(epochs * epoch, math.ceil(fewest_samples / settings.batch_size))


def _choose_rate(settings: Settings, *, has_new_classes: bool) -> float:
    from_scratch, from_weights = DINO_RATES if settings.model in DINO_MODELS else USUAL_RATES
    # All that a dino model trains is a small head. At the lower rate, it loses the rare ones among new classes.
    starts_over = settings.init == NO_INIT or (has_new_classes and settings.model in DINO_MODELS)
    return from_scratch if starts_over else from_weights


def _choose_flip(settings: Settings, dataset: Dataset) -> bool:
    if "flip" in settings.model_fields_set or not (sided := one_sided(dataset.classes.names)):
        return settings.flip
    log.info(f"Not mirroring frames, because {listing(sided)} would then be on the other side.")
    return False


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
