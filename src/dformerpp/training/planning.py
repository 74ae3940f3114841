"""From what a user asked for, and the data, to the plan of a new run or of a resumed one."""

import math
from dataclasses import replace
from pathlib import Path

from dformerpp.console import log
from dformerpp.data.augmentation.mirroring import mirrored_numbers, one_sided
from dformerpp.descriptions.preprocessing import Preprocessing
from dformerpp.errors import InputError, listing
from dformerpp.models.record import ModelRecord
from dformerpp.schema import LARGEST_CROP, Size, format_size
from dformerpp.training.initial_weights import public_encoder
from dformerpp.training.losses import balancing_weights
from dformerpp.training.plan import Plan
from dformerpp.training.settings.fields import FREE_ON_RESUME, Settings
from dformerpp.training.settings.request import GIVEN, Choice, Request
from dformerpp.training.settings.resolve import Choices, as_settings, resolve_settings
from dformerpp.training.tasks.task import Task
from dformerpp.weights.config import Config
from dformerpp.weights.format import Weights


def make_plan(task: Task, request: Request, record: ModelRecord, init: Weights | None) -> tuple[Plan, Choices]:
    # Once before the data is read, so that a mistake does not wait for that.
    early = as_settings(resolve_settings(request, record, init))
    task.check_model(record, early)
    _refuse_idle_settings(request, record, early)
    preprocessing = _preprocessing(record, init, early)

    data = task.summarise_data(early, init)
    choices = resolve_settings(request, record, init, data)
    settings = as_settings(choices)
    assert settings.crop is not None
    _check_crop(settings.crop)
    if data.classes and not settings.flip and (sided := one_sided(data.classes.names)):
        log.info(f"Not mirroring frames, because {listing(sided)} would then be on the other side.")

    config = Config(
        model=record.name,
        variant=settings.variant(),
        reference_size=settings.crop,
        size=None if isinstance(settings.size, str) else settings.size,
        preprocessing=replace(preprocessing, raw=data.is_raw),
        depth_storage=data.depth_storage,
        frame_size=data.usual_size,
        labels=data.classes,
        encoder=None if settings.encoder_lr else public_encoder(record, init),  # a tuned one is stored with the rest
    )
    class_weights = None
    if settings.balance and data.class_pixels is not None:
        class_weights = balancing_weights(data.class_pixels, settings.balance)
    plan = Plan(
        objective=task.objective,
        settings=settings,
        config=config,
        provenance=data.provenance,
        train=data.train,
        val=data.val,
        photos=None if data.train else (data.train_count, data.val_count),
        data_digest=data.digest,
        class_weights=class_weights,
        mirrored=mirrored_numbers(data.classes.names) if data.classes else None,
        outputs=data.outputs,
    )
    return plan, choices


def resume_plan(task: Task, request: Request, plan: Plan, folder: Path) -> tuple[Plan, Choices]:
    """The stored `plan`, unless the request or the data is not the run's."""
    before = vars(plan.settings) | vars(plan.config.variant)
    changed = {name: value for name, value in request.asked(plan.config.model).items() if value != before[name]}
    if plan.photos and changed.get("batch_size", 0) > plan.settings.batch_size == plan.photos[0]:
        del changed["batch_size"]  # it was cut down to the number of photos
    if fixed := sorted(changed.keys() - FREE_ON_RESUME):
        changes = listing(f"{name} {before[name]}, not {changed[name]}" for name in fixed)
        raise InputError(
            f"{folder} was started with other settings: {changes}. "
            f"Resume without them, or start a new run with --init {folder}."
        )
    if not task.has_data_of(plan):
        raise InputError(
            f"The frames or classes in {task.root} are not those that {folder} was started with. "
            f"Restore them, or start a new run with --init {folder}."
        )
    settings = plan.settings.model_copy(update=changed)
    choices = {name: Choice(value, GIVEN if name in changed else "the resumed run") for name, value in settings}
    return task.complete_plan(plan).model_copy(update={"settings": settings}), choices


def idle_settings(record: ModelRecord, settings: Settings) -> dict[str, str]:
    """The settings that do nothing in this run, and what each would need."""
    idle = {}
    if not record.has_token_dropout:
        idle["token_dropout"] = "a dino model"
    if not settings.teacher:
        idle["teacher_share"] = "a teacher"
    if settings.schedule != "poly":
        idle["decay_power"] = "the schedule poly"
    return idle


def _refuse_idle_settings(request: Request, record: ModelRecord, settings: Settings) -> None:
    record.check_variant(settings.variant())
    # Only where typed for this run: a recipe may serve several models, and a run's settings.yaml lists them all.
    for name, needed in idle_settings(record, settings).items():
        if request.overrides.get(name):
            raise InputError(f"The setting {name} does nothing without {needed}. Leave it out.")


def _preprocessing(record: ModelRecord, init: Weights | None, settings: Settings) -> Preprocessing:
    assert settings.channel_order is not None
    assert settings.depth_encoding is not None
    usual = Preprocessing(depth_encoding=record.depth_encoding)
    inherited = replace(init.config.preprocessing, raw=False) if init else usual
    chosen = replace(inherited, channel_order=settings.channel_order, depth_encoding=settings.depth_encoding)
    if record.needs_own_preprocessing and chosen not in (usual, inherited):
        raise InputError(
            f"{record.name} takes {usual}, and the settings ask for {chosen}. "
            "Leave out channel_order and depth_encoding, or the paper's recipe, which is for the paper's models."
        )
    if init and chosen != inherited:
        log.info(f"{init.source} was trained on {inherited}. As the settings say, this run uses {chosen}.")
    elif init and inherited != usual:
        log.info(f"Keeping the preprocessing of {init.source}: {inherited}.")
    return chosen


def _check_crop(crop: Size) -> None:
    if math.prod(crop) > LARGEST_CROP:
        raise InputError(
            f"The crop would be {format_size(crop)}, and a model trains on up to {LARGEST_CROP:,} pixels at once. "
            "Give a smaller size, or a crop such as crop=512x512."
        )
