"""`model_costs`: parameters and multiply-adds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dformerpp.models import create_model, list_models
from dformerpp.models.macs import count_macs
from dformerpp.models.registry import find_record
from dformerpp.schema import Schema, Size, SizeField
from dformerpp.training.settings.fields import Settings


@dataclass(frozen=True)
class Cost:
    model: str
    parameters: int
    macs: int
    """Of one frame: linear layers, convolutions, attention and the head's factorisation."""
    attention_macs: int
    """The part of `macs` that is the products of queries, keys and values in the paper's blocks."""


class _Request(Schema):
    size: SizeField


def model_costs(
    models: Sequence[str] | None = None,
    size: str | Size = (480, 640),
    classes: int = 40,
    *,
    settings: Mapping[str, Any] | None = None,
) -> list[Cost]:
    """The cost of each model, by default of all that have the variant. `settings` give one, such as `{"pool": 7}`."""
    frame, typed = _Request.parse({"size": size}, "Settings").size, Settings.parse(settings or {}, "Settings")
    variant = typed.variant()
    names = models or [name for name in list_models() if not find_record(name).lacks(variant)]
    return [cost_of(name, frame, classes, **variant.changes()) for name in names]


def cost_of(name: str, size: Size, classes: int, **variant: Any) -> Cost:
    with torch.device("meta"):
        model = create_model(name, classes, **variant).to("meta").eval()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return Cost(name, parameters, *count_macs(model, size))
