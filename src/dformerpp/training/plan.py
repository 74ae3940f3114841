"""Everything that is decided before a run starts."""

from typing import Any

import torch
from typing_extensions import Self

from dformerpp.models.registry import find_record
from dformerpp.schema import Schema, format_size
from dformerpp.training.settings.fields import NO_INIT, ObjectiveName, Settings
from dformerpp.training.settings.resolve import can_cache_tokens
from dformerpp.weights.config import Config, Provenance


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
        record = find_record(self.config.model)
        return can_cache_tokens(record, self.settings.encoder_lr, device) and bool(self.settings.views)

    def with_config(self, **changes: Any) -> Self:
        return self.model_copy(update={"config": self.config.model_copy(update=changes)})

    def describe(self) -> str:
        settings = self.settings
        fresh = "on the pretrained encoder" if find_record(self.config.model).pretrained_encoder else "from scratch"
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
