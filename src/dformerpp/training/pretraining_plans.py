"""The plans of the two ways to pretrain."""

import math
from typing import Any

import torch
from torch import Tensor

from dformerpp.data.dataset import Dataset
from dformerpp.data.photos import PhotoFolders
from dformerpp.devices import seed_random_numbers
from dformerpp.errors import InputError
from dformerpp.models.pretraining import ClassifierHead, PretrainingModel, TokenHead
from dformerpp.models.sizes import DINO_MODELS
from dformerpp.models.streams import RGBDEncoder
from dformerpp.training.frame_choice import choose_frames
from dformerpp.training.optimizers import freeze
from dformerpp.training.plan import Plan, checked_crop, choose_sizes, choose_steps
from dformerpp.training.start import Start
from dformerpp.training.teachers import encoder_teacher
from dformerpp.weights.format import Config, Provenance

# The most pixels in one process's part of a batch: the paper's 128 photos on a GPU.
PIXELS_AT_ONCE = {"cuda": 128 * 224**2, "mps": 16 * 224**2, "cpu": 16 * 224**2}


def create_pretraining_model(plan: Plan) -> PretrainingModel:
    segmenter = plan.config.create_model(plan.settings.drop_path)
    segmenter.recompute_activations(plan.settings.checkpoint_activations)
    if plan.settings.compile:
        segmenter.compile_blocks()
    encoder = segmenter.encoder
    assert isinstance(encoder, RGBDEncoder)
    if not plan.settings.encoder_lr:
        freeze([encoder])
    head = ClassifierHead if plan.objective == "classify" else TokenHead
    return PretrainingModel(encoder, head(encoder.widths, plan.outputs))


def plan_classification(
    photos: PhotoFolders, start: Start, device: torch.device, processes: int
) -> tuple[Plan, dict[str, Tensor]]:
    settings, frames = start.settings, len(photos.train)
    if not isinstance(settings.size, tuple):
        raise InputError("Photos are resized to one size for classifying. Give one, such as size=224x224.")
    config = _config(start, checked_crop(settings.crop or settings.size), settings.size)
    batch_size = min(settings.batch_size, frames)
    chosen: dict[str, Any] = {"batch_size": batch_size, "keep": settings.keep or "best"}
    if "accumulate" not in settings.model_fields_set:
        pixels = batch_size / processes * math.prod(config.reference_size)
        chosen["accumulate"] = max(1, min(math.ceil(pixels / PIXELS_AT_ONCE[device.type]), batch_size // processes))
    chosen["steps"] = choose_steps(settings.model_copy(update=chosen), start.model, frames, cached=False)
    plan = Plan(
        objective="classify",
        settings=start.resolved(config, device, **chosen),
        config=config,
        provenance=start.init.provenance if start.init else Provenance(),
        train=(),  # a million names would be stored with every checkpoint
        val=(),
        photos=(frames, len(photos.val)),
        data_digest=photos.digest(),
        outputs=len(photos.classes),
    )
    return plan, _first_tensors(plan, start)


def plan_distillation(dataset: Dataset, start: Start, device: torch.device) -> tuple[Plan, dict[str, Tensor]]:
    teacher = encoder_teacher(str(start.settings.teacher))
    if start.variant.inputs != "rgb":
        dataset.require_depth()
    frames = choose_frames(dataset, start.settings.holdout, [start.init])
    train, val = frames.train, frames.val
    size, crop = choose_sizes(start, dataset.read(train[0]).size)
    config = _config(start, crop, size, raw=dataset.depth_unit == "raw")
    steps = choose_steps(start.settings, start.model, len(train), cached=False)
    plan = Plan(
        objective="distill",
        settings=start.resolved(config, device, steps=steps, keep=start.settings.keep or "last"),
        config=config,
        provenance=frames.provenance,
        train=train,
        val=val,
        data_digest=dataset.digest([*train, *val]),
        outputs=DINO_MODELS[teacher.config.model].token_width,
    )
    return plan, _first_tensors(plan, start)


def _config(start: Start, crop: tuple[int, int], size: tuple[int, int] | None, *, raw: bool = False) -> Config:
    if start.model in DINO_MODELS:
        raise InputError(f"{start.model} has a pretrained encoder already. Pretrain a model such as dformerpp-tiny.")
    if start.variant.decoder != "rgb":
        raise InputError("Pretraining has no decoder. Set `decoder` when you fine-tune.")
    preprocessing = start.preprocessing(raw=raw)
    return Config(
        model=start.model,
        variant=start.variant,
        reference_size=crop,
        size=size,
        preprocessing=preprocessing,
        labels=None,
    )


def _first_tensors(plan: Plan, start: Start) -> dict[str, Tensor]:
    seed_random_numbers(plan.settings.seed)
    model = create_pretraining_model(plan)
    start.initialise(model, fresh=("head.",))
    return model.state_dict()
