"""The ways in which a model may differ from its released form. Weights record theirs."""

from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin

from dformerpp.errors import InputError, unknown

LARGEST_WINDOW, LARGEST_POOL = 15, 64


@dataclass(frozen=True, kw_only=True)
class Variant:
    """docs/models.md explains each."""

    inputs: Literal["rgbd", "rgb", "depth"] = "rgbd"
    decoder: Literal["rgb", "fused", "both"] = "rgb"
    fusion: Literal["dense", "sparse"] = "dense"
    depth_width: float = 0.5
    """As a share of the colour stream's."""
    window: int = 3
    attention: Literal["both", "local", "global"] = "both"
    softmax: Literal["joint", "separate"] = "joint"
    pool: int = 0
    """Pooled tokens a side, at any input size. 0 is one for every 32 pixels."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if get_origin(field.type) is Literal and (value := getattr(self, field.name)) not in get_args(field.type):
                raise InputError(unknown(field.name, str(value), get_args(field.type)))
        if not 0.1 <= self.depth_width <= 2:
            raise InputError(f"depth_width is {self.depth_width}. Give a share of the colour width, from 0.1 to 2.")
        if self.window not in range(1, LARGEST_WINDOW + 1, 2):
            raise InputError(f"window is {self.window}. Use an odd number from 1 to {LARGEST_WINDOW}.")
        if self.pool not in range(LARGEST_POOL + 1):
            raise InputError(f"pool is {self.pool}. Use 1 to {LARGEST_POOL} tokens a side, or 0 for the released rule.")

    def changes(self) -> dict[str, Any]:
        """What is not as released."""
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}

    def depth_channels(self, width: int) -> int:
        return round(width * self.depth_width)

    @property
    def has_released_attention(self) -> bool:
        return self.changes().keys().isdisjoint({"window", "attention", "softmax"})

    @property
    def uses_depth(self) -> bool:
        return self.inputs != "rgb"

    @property
    def depth_stem_channels(self) -> int:
        return 1 if self.uses_depth else 3


RELEASED = Variant()
