"""Reading depth, in whatever type and unit it was saved, into one form."""

import math
import os
from dataclasses import dataclass
from typing import cast

import cv2
import numpy as np
from PIL import Image

from dformerpp.data.decoding import decode_numbers
from dformerpp.data.images import ImageSource, Size, as_array, existing_file, name_of
from dformerpp.errors import InputError
from dformerpp.models.preprocessing import DepthKind

DepthUnit = str | float
METRES_PER_STEP = {"mm": 0.001, "cm": 0.01, "m": 1.0}
UNITLESS = ("relative", "inverse", "raw")
# Millimetres, with their 16 bits rotated left by three.
SUN_UNIT = "sunrgbd"
SATURATED = 65535


@dataclass(frozen=True)
class Depth:
    """float32 (H, W) with NaN in the holes: metres if `kind` is metric, else from 0 to 255."""

    values: np.ndarray
    kind: DepthKind
    stored_type: str = "float32"

    def is_blank(self) -> bool:
        """Whether it is all holes or one value, and so says nothing about the scene."""
        return not np.fmin.reduce(self.values, None) < np.fmax.reduce(self.values, None)

    def resized(self, size: Size) -> "Depth":
        """Holes stay holes, and are never blended into the surfaces around them."""
        if size == self.values.shape:
            return self
        nearest = cv2.resize(self.values, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        if size[0] <= len(self.values):
            return Depth(nearest, self.kind)
        smooth = cv2.resize(self.values, size[::-1], interpolation=cv2.INTER_LINEAR)
        return Depth(np.where(np.isnan(smooth), nearest, smooth), self.kind)


def parse_unit(unit: DepthUnit) -> DepthUnit:
    """Metres per step, or the name of a kind or an encoding."""
    text = str(unit).strip().lower()
    if text in (*UNITLESS, SUN_UNIT):
        return text
    try:
        metres = METRES_PER_STEP.get(text) or float(text)
    except ValueError:
        metres = math.nan
    if not 0 < metres < math.inf:
        raise InputError(
            f"the depth unit must be {', '.join([*METRES_PER_STEP, *UNITLESS, SUN_UNIT])}, "
            f"or the metres per step such as 0.0002, and {unit!r} is none of them"
        )
    return metres


def interpret(stored: np.ndarray, unit: DepthUnit | None, name: str = "The depth") -> Depth:
    """Without a unit, floats are metres, 8-bit images are relative and wider integers are millimetres."""
    if unit is None:
        unit = "m" if stored.dtype.kind == "f" else "relative" if stored.itemsize == 1 else "mm"
    unit, stored_type = parse_unit(unit), stored.dtype.name
    if unit == SUN_UNIT:
        if stored_type != "uint16":
            raise InputError(f"{name} holds {stored_type}, but {SUN_UNIT} depth is uint16. Give its true unit.")
        stored, unit = stored >> 3 | stored << 13, METRES_PER_STEP["mm"]
    with np.errstate(over="ignore"):
        values = stored.astype(np.float32)
    if not isinstance(unit, str):
        values[~np.isfinite(values) | (values <= 0) | (values == SATURATED)] = np.nan
        return Depth(values * np.float32(unit), "metric", stored_type)
    valid = np.isfinite(values)
    values[~valid] = np.nan
    if stored.dtype != np.uint8 and valid.any():
        low, high = np.percentile(values[valid], [0.1, 99.9]).astype(np.float32)  # outliers do not set the range
        values = (values.clip(low, high) - low) * np.float32(255 / (high - low) if high > low else 0)
    return Depth(values, cast(DepthKind, unit), stored_type)


def read_depth(source: ImageSource) -> np.ndarray:
    """The stored numbers, (H, W), in their own type."""
    name = name_of(source, "depth")
    if isinstance(source, str | os.PathLike):
        source = decode_numbers(existing_file(source))
    elif isinstance(source, Image.Image) and source.mode == "P":
        source = source.convert("RGB")
    stored = as_array(source, name)
    if stored.shape[2] >= 3 and not all(np.array_equal(stored[..., 0], stored[..., n], True) for n in (1, 2)):
        raise InputError(
            f"{name} is a colour picture, not depth. If colour and depth are swapped, put colour first. "
            "If it is a colour-mapped view of depth, save the sensor's own values, say as a 16-bit PNG."
        )
    if stored.shape[2] == 2 and not isinstance(source, Image.Image):
        raise InputError(f"{name} has two channels. Pass only the one that holds depth.")
    return stored[..., 0]
