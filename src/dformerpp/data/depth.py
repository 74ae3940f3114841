"""Reading depth, in whatever type and unit it was saved, into one form."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import cv2
import numpy as np
from PIL import Image

from dformerpp.data.images import (
    IMAGE_SUFFIXES,
    ImageSource,
    Size,
    as_array,
    check_size,
    damaged,
    existing_file,
    name_of,
    opened,
)
from dformerpp.errors import InputError
from dformerpp.models.preprocessing import DepthKind

DepthUnit = str | float
DEPTH_SUFFIXES = IMAGE_SUFFIXES | {".npy", ".exr"}
METRES_PER_STEP = {"mm": 0.001, "cm": 0.01, "m": 1.0}
UNITLESS = ("relative", "inverse", "raw")
SATURATED = 65535


@dataclass(frozen=True)
class Depth:
    """float32 (H, W) with NaN in the holes: metres if `kind` is metric, else from 0 to 255."""

    values: np.ndarray
    kind: DepthKind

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
    """Metres per step, or the name of a kind that has no unit."""
    text = str(unit).strip().lower()
    if text in UNITLESS:
        return text
    try:
        metres = METRES_PER_STEP.get(text) or float(text)
    except ValueError:
        metres = math.nan
    if not 0 < metres < math.inf:
        raise InputError(
            f"the depth unit must be {', '.join([*METRES_PER_STEP, *UNITLESS])}, "
            f"or the metres per step such as 0.0002, and {unit!r} is none of them"
        )
    return metres


def interpret(stored: np.ndarray, unit: DepthUnit | None) -> Depth:
    """Without a unit, floats are metres, 8-bit images are relative and wider integers are millimetres."""
    if unit is None:
        unit = "m" if stored.dtype.kind == "f" else "relative" if stored.itemsize == 1 else "mm"
    unit = parse_unit(unit)
    with np.errstate(over="ignore"):
        values = stored.astype(np.float32)
    if not isinstance(unit, str):
        values[~np.isfinite(values) | (values <= 0) | (values == SATURATED)] = np.nan
        return Depth(values * np.float32(unit), "metric")
    valid = np.isfinite(values)
    values[~valid] = np.nan
    if stored.dtype != np.uint8 and valid.any():
        low, high = np.percentile(values[valid], [0.1, 99.9]).astype(np.float32)  # outliers do not set the range
        values = (values.clip(low, high) - low) * np.float32(255 / (high - low) if high > low else 0)
    return Depth(values, cast(DepthKind, unit))


def read_depth(source: ImageSource) -> np.ndarray:
    """The stored numbers, (H, W), in their own type."""
    name = name_of(source, "depth")
    if isinstance(source, str | os.PathLike):
        source = _decode(existing_file(source))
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


def _decode(path: Path) -> np.ndarray:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        try:
            return np.asarray(np.lib.format.open_memmap(path, "r"))
        except (ValueError, EOFError) as error:
            raise damaged(path) from error
    if suffix == ".exr":
        return _decode_exr(path)
    try:
        with opened(path) as image:
            image.verify()
    except InputError as error:
        if not (suffix in (".tif", ".tiff") and isinstance(error.__cause__, Image.UnidentifiedImageError)):
            raise  # Pillow does not know every kind of TIFF, but OpenCV may
    # Pillow would cut a three-channel 16-bit PNG to 8 bits.
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    try:
        stored = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error as error:
        raise damaged(path) from error
    if stored is None:
        raise damaged(path)
    return stored


def _decode_exr(path: Path) -> np.ndarray:
    try:
        import OpenEXR
    except ImportError:
        raise InputError(f"Reading {path} needs OpenEXR. Install it with: pip install openexr") from None
    try:
        low, high = OpenEXR.File(str(path), header_only=True).header()["dataWindow"]
        check_size((int(high[1] - low[1]) + 1, int(high[0] - low[0]) + 1), path)
        channels = OpenEXR.File(str(path)).channels()
    except InputError:
        raise
    except (RuntimeError, ValueError) as error:
        raise damaged(path) from error
    if len(channels) > 1 and "Z" not in channels:
        raise InputError(f"{path} has the channels {', '.join(channels)}. Save depth alone, or name its channel Z.")
    return np.asarray(channels.get("Z", next(iter(channels.values()))).pixels)
