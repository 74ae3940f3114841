"""Reading depth, in whatever type and unit it was saved, into one form."""

import math
import os
from dataclasses import dataclass
from typing import Annotated, cast

import cv2
import numpy as np
from PIL import Image
from pydantic import BeforeValidator

from dformerpp.data.readers.decoding import decode_numbers
from dformerpp.data.readers.depth_signs import far_plane, is_byte_swapped, is_split_in_bytes, seems_bright_when_near
from dformerpp.data.readers.images import ImageSource, as_array, existing_file, name_of
from dformerpp.descriptions.preprocessing import FARTHEST_DEPTH, DepthKind
from dformerpp.errors import InputError
from dformerpp.schema import Schema, Size

DepthUnit = str | float
METRES_PER_STEP = {"mm": 0.001, "cm": 0.01, "m": 1.0}
UNITLESS = ("relative", "inverse", "raw")
# Millimetres, with their 16 bits rotated left by three.
SUN_UNIT = "sunrgbd"
NEGLIGIBLE_SHARE = 1e-6
EIGHT_BITS = (
    "The depth has only 8 bits in {files}, and is read as small where near. If the camera gives 16, they were cut on "
    "saving: save them all. If near is bright, give --depth-unit inverse, or that depth_unit in dataset.yaml. "
    "Otherwise give relative."
)
BYTE_SWAPPED = (
    "The two bytes of each number are swapped in {files}, so they are swapped back. "
    "Correct the byte order in the program that saves them."
)


@dataclass(frozen=True)
class Depth:
    """float32 (H, W) with NaN in the holes: metres if `kind` is metric, else from 0 to 255."""

    values: np.ndarray
    kind: DepthKind
    stored_type: str = "float32"
    source: str = ""
    remarks: tuple[str, ...] = ()
    """What the user should know about how it was read. `{files}` in each stands for its `source`."""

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
        holes = np.isnan(self.values)
        smooth, share_of_holes = (
            cv2.resize(each, size[::-1], interpolation=cv2.INTER_LINEAR)
            for each in (np.where(holes, np.float32(0), self.values), holes.astype(np.float32))
        )
        return Depth(np.where(share_of_holes > NEGLIGIBLE_SHARE, nearest, smooth), self.kind)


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


def default_unit(stored_type: str) -> DepthUnit:
    """Floats are metres, 8-bit images are relative and wider integers are millimetres."""
    return parse_unit({"float": "m", "8-bit": "relative", "integer": "mm"}[_family(stored_type)])


def _family(stored_type: str) -> str:
    if stored_type.startswith("float"):
        return "float"
    return "8-bit" if stored_type.endswith("int8") else "integer"


def kind_of(unit: DepthUnit) -> DepthKind:
    return cast(DepthKind, unit) if unit in UNITLESS else "metric"


UnitField = Annotated[DepthUnit, BeforeValidator(parse_unit)]


class DepthStorage(Schema):
    """How the depth that some weights were trained on was stored. They read other depth so, unless told otherwise."""

    unit: UnitField
    types: tuple[str, ...] = ()
    """NumPy's names for the files' types of number, where they are known."""

    def describes(self, stored_type: str) -> bool:
        """Another sort of number means another source, such as metres for weights that learnt on millimetres."""
        return self.unit == "inverse" or not self.types or _family(stored_type) in map(_family, self.types)


def interpret(
    stored: np.ndarray, unit: DepthUnit | None, name: str = "The depth", trained_on: DepthStorage | None = None
) -> Depth:
    """Without a `unit`, it is that of `trained_on`, or else that which is usual for the type."""
    stored_type, remarks = stored.dtype.name, []
    if unit is None and trained_on and trained_on.describes(stored_type):
        unit = trained_on.unit
    elif unit is None:
        unit = default_unit(stored_type)
        if unit == "relative" and trained_on and seems_bright_when_near(stored):
            raise InputError(
                f"{name} has only 8 bits, and looks like a viewer's picture in which near is bright. Save the "
                "camera's 16 bits, or give the depth unit: --depth-unit inverse if near is bright, else relative."
            )
        if unit == "relative":
            remarks.append(EIGHT_BITS)
    unit = parse_unit(unit)
    if unit not in UNITLESS and is_byte_swapped(stored):
        stored = stored.astype(np.uint16).byteswap()
        remarks.append(BYTE_SWAPPED)
    if unit == SUN_UNIT:
        if stored_type != "uint16":
            raise InputError(f"{name} holds {stored_type}, but {SUN_UNIT} depth is uint16. Give its true unit.")
        stored, unit = stored >> 3 | stored << 13, METRES_PER_STEP["mm"]
    with np.errstate(over="ignore"):
        values = stored.astype(np.float32)
    if not isinstance(unit, str):
        values[~np.isfinite(values) | (values <= 0) | far_plane(stored, values)] = np.nan
        return Depth(values * np.float32(unit), "metric", stored_type, name, tuple(remarks))
    valid = np.isfinite(values)
    if unit == "relative" and stored.dtype.kind == "f":
        valid &= values < FARTHEST_DEPTH
    values[~valid] = np.nan
    if stored.dtype != np.uint8 and valid.any():
        low, high = np.percentile(values[valid], [0.1, 99.9]).astype(np.float32)  # outliers do not set the range
        values = (values.clip(low, high) - low) * np.float32(255 / (high - low) if high > low else 0)
    return Depth(values, kind_of(unit), stored_type, name, tuple(remarks))


def read_depth(source: ImageSource) -> np.ndarray:
    """The stored numbers, (H, W), in their own type."""
    name = name_of(source, "depth")
    if isinstance(source, str | os.PathLike):
        source = decode_numbers(existing_file(source))
    elif isinstance(source, Image.Image) and source.mode == "P":
        source = source.convert("RGB")
    stored = as_array(source, name)
    if stored.shape[2] > 1 and is_split_in_bytes(stored):
        raise InputError(
            f"{name} seems to hold 16-bit depth split over two 8-bit channels. "
            "Join them, as 256 x the high byte + the low byte, and save that as a 16-bit PNG."
        )
    if stored.shape[2] >= 3 and not all(np.array_equal(stored[..., 0], stored[..., n], True) for n in (1, 2)):
        raise InputError(
            f"{name} is a colour picture, not depth. If colour and depth are swapped, put colour first. "
            "If it is a colour-mapped view of depth, save the sensor's own values, say as a 16-bit PNG."
        )
    if stored.shape[2] == 2 and not isinstance(source, Image.Image):
        raise InputError(f"{name} has two channels. Pass only the one that holds depth.")
    return stored[..., 0]
