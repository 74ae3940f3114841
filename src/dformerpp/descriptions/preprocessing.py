"""How weights want their input, and the kinds of depth that there are."""

from dataclasses import dataclass
from typing import Any, Literal

ChannelOrder = Literal["rgb", "bgr"]
DepthEncoding = Literal["standard", "log", "nyu-grey", "sun-grey", "linear-grey"]
DepthKind = Literal["metric", "relative", "inverse", "raw"]
"""Metric depth is in metres. The other kinds run from 0 to 255. In all of them, NaN marks a hole."""
# Depth without a unit is taken to span this ratio from nearest to farthest, about that of a room.
UNITLESS_DEPTH_RATIO = 5.0
# In any unit, a number from here on is a renderer's mark for the sky.
FARTHEST_DEPTH = 1e8


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How a set of weights wants its input."""

    channel_order: ChannelOrder = "rgb"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    """`mean` and `std` apply by position, after the channels are put in order."""
    depth_encoding: DepthEncoding = "standard"
    raw: bool = False
    """Whether the second input is not depth but, say, a thermal image."""

    def __str__(self) -> str:
        return f"{self.channel_order.upper()} and {self.depth_encoding} depth"


def unitless_distance(depth: Any) -> Any:
    """An array or tensor of `relative` depth, from 0 to 255, as distances in which the nearest is 1."""
    return 1 + (UNITLESS_DEPTH_RATIO - 1) / 255 * depth
