"""The one place where a setting gets its value."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from dformerpp.data.augmentation.mirroring import one_sided
from dformerpp.data.frames import fitted, scaled
from dformerpp.descriptions.variant import RELEASED
from dformerpp.devices import has_bf16
from dformerpp.errors import InputError
from dformerpp.inference.runtimes.pytorch.runtime import default_precision
from dformerpp.models.record import ModelRecord
from dformerpp.schema import Size, format_size
from dformerpp.training.data_summary import DataSummary
from dformerpp.training.settings.defaults import CONDITIONS, MANY_CLASSES, MANY_VALIDATION_FRAMES, Rule, default_rules
from dformerpp.training.settings.fields import NO_INIT, OWN_SIZE, Settings, steps_per_epoch
from dformerpp.training.settings.request import Choice, Request
from dformerpp.weights.config import WeightsInfo

Choices = dict[str, Choice]
DEFAULT_ORIGIN = "default"
LARGEST_OWN_CROP = (480, 640)
# The most pixels in one process's part of a batch of photos: the paper's 128 photos on a GPU.
PIXELS_AT_ONCE = {"cuda": 128 * 224**2, "mps": 16 * 224**2, "cpu": 16 * 224**2}


def resolve_settings(
    request: Request, record: ModelRecord, init: WeightsInfo | None, data: DataSummary | None = None
) -> Choices:
    """Every setting's value and origin. Each step below overrides those before it.

    Without `data`, the settings that depend on it are not final. That is enough to refuse most mistakes early.
    """
    asked = request.choices(record.name)
    choices = {name: Choice(field.default, DEFAULT_ORIGIN) for name, field in Settings.model_fields.items()}
    choices |= _from_model(record, init, request.device)

    lengths = []
    for rule in default_rules():
        applies = rule.section in ("all", request.objective, record.defaults)
        if applies and _conditions(choices | asked, request, record, init, data).issuperset(rule.when):
            choices |= _from_rule(rule, choices, data)
            if rule.length:
                lengths.append(Choice(rule.length, _origin(rule)))

    if init:
        choices |= _from_weights(init, record)
    choices |= asked

    # What is left follows from the other settings.
    parts = request.processes * choices["accumulate"].value
    if "batch_size" not in asked and choices["batch_size"].value < parts:
        choices["batch_size"] = Choice(parts, "a sample for each process and accumulation step")
    if data is None:
        return choices
    if "crop" not in asked:
        choices["crop"] = _crop(choices["size"].value, init, data)
    if request.objective == "classify":
        choices |= _batch_of_photos(choices, request, data)
    choices["steps"] = _steps(choices, lengths[-1], data)
    return choices


def as_settings(choices: Mapping[str, Choice]) -> Settings:
    return Settings.parse({name: choice.value for name, choice in choices.items()}, "Settings")


def training_precision(record: ModelRecord, device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if has_bf16(device) else "fp16"
    return default_precision(record, device)


def _from_model(record: ModelRecord, init: WeightsInfo | None, device: torch.device) -> Choices:
    return {name: Choice(getattr(RELEASED, name), DEFAULT_ORIGIN) for name in record.variants} | {
        "model": Choice(record.name, DEFAULT_ORIGIN),
        "init": Choice(init.source, "it knows most of the classes") if init else Choice(NO_INIT, DEFAULT_ORIGIN),
        "depth_encoding": Choice(record.depth_encoding, "the model"),
        "precision": Choice(training_precision(record, device), "the model and the device"),
    }


def _conditions(
    choices: Choices, request: Request, record: ModelRecord, init: WeightsInfo | None, data: DataSummary | None
) -> set[str]:
    """Those of `defaults.CONDITIONS` that hold."""
    classes = data.classes if data else None
    holds = {
        "from_weights": choices["init"].value != NO_INIT,
        "same_classes": init is not None and not init.has_other_classes(classes),
        "many_classes": classes is not None and len(classes.names) >= MANY_CLASSES,
        "one_sided_class": classes is not None and bool(one_sided(classes.names)),
        "many_validation_frames": data is not None and data.val_count >= MANY_VALIDATION_FRAMES,
        "token_cache": can_cache_tokens(record, choices["encoder_lr"].value, request.device),
    }
    return {condition for condition in CONDITIONS if holds[condition]}


def can_cache_tokens(record: ModelRecord, encoder_lr: float, device: torch.device) -> bool:
    return record.encodes_colour_alone and not encoder_lr and device.type == "cpu"


def _origin(rule: Rule) -> str:
    return f"{DEFAULT_ORIGIN} {rule.circumstances()}".rstrip()


def _from_rule(rule: Rule, before: Choices, data: DataSummary | None) -> Choices:
    origin = _origin(rule)
    strength = rule.strength(data.train_count) if data else 1
    if strength == 1:
        return {name: Choice(value, origin) for name, value in rule.values.items()}
    if strength == 0:
        return {}
    faded = {}
    for name, value in rule.values.items():
        between = before[name].value + strength * (value - before[name].value)
        rounded = round(between) if isinstance(value, int) else round(between, 3)
        faded[name] = Choice(
            rounded, f"{strength:.0%} of the way from {before[name].value:g} to {value:g}, the {origin}"
        )
    return faded


def _from_weights(init: WeightsInfo, record: ModelRecord) -> Choices:
    config = init.config
    values: dict[str, Any] = {
        "model": record.name,
        "channel_order": config.preprocessing.channel_order,
        "depth_encoding": config.preprocessing.depth_encoding,
        **config.variant.changes(),
    }
    if config.labels:
        values["size"] = config.size or OWN_SIZE
    else:  # an encoder that was pretrained on one input is fine-tuned on both
        values.pop("inputs", None)
    return {name: Choice(value, f"the weights {init.source}") for name, value in values.items()}


def _crop(size: Size | str, init: WeightsInfo | None, data: DataSummary) -> Choice:
    if data.first_size is None:
        return Choice(size, "the working size")
    if not isinstance(size, str):
        return Choice(fitted(data.first_size, size), "the first frame at the working size")
    largest = init.config.reference_size if init and init.config.labels else LARGEST_OWN_CROP
    crop = min(scaled(data.first_size, 1), fitted(data.first_size, largest))
    return Choice(crop, f"the first frame, within {format_size(largest)}")


def _batch_of_photos(choices: Choices, request: Request, data: DataSummary) -> Choices:
    batch, accumulate = choices["batch_size"], choices["accumulate"]
    if batch.value > data.train_count:
        batch = Choice(data.train_count, "the number of photos")
    if accumulate.origin == DEFAULT_ORIGIN:
        pixels = batch.value / request.processes * math.prod(choices["crop"].value)
        parts = min(math.ceil(pixels / PIXELS_AT_ONCE[request.device.type]), batch.value // request.processes)
        accumulate = Choice(max(1, parts), "what fits the device's memory")
    return {"batch_size": batch, "accumulate": accumulate}


def _steps(choices: Choices, default_length: Choice, data: DataSummary) -> Choice:
    steps, epochs, batch_size = choices["steps"], choices["epochs"], choices["batch_size"].value
    epoch = steps_per_epoch(data.train_count, batch_size)
    if steps.value and epochs.value and steps.value != epoch * epochs.value:
        raise InputError(
            f"The settings give both steps ({steps.value}) and epochs ({epochs.value}), which here would be "
            f"{epoch * epochs.value} steps. Remove the one that you do not mean."
        )
    if steps.value:
        return steps
    if epochs.value:
        return Choice(epoch * epochs.value, f"{epochs.value} epochs of {epoch} steps")
    length, origin = default_length
    return Choice(max(length.epochs * epoch, math.ceil(length.samples / batch_size)), f"{length}, the {origin}")
