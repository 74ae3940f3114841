"""Reading colour, of any mode and bit depth, as 8-bit RGB."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from dformerpp.data.readers.decoding import decode_numbers
from dformerpp.data.readers.images import ImageSource, as_array, name_of, opened, upright
from dformerpp.errors import InputError, unknown
from dformerpp.files import StrPath

SENSOR_BITS = (8, 10, 12, 14, 16)
MAY_HOLD_16_BITS = ("PNG", "TIFF", "PPM")
HIGH_BYTE_OF_14_BITS = 64


def read_colour(source: ImageSource, channel_order: str = "rgb") -> tuple[np.ndarray, int]:
    """uint8 or uint16 pixels as stored, (H, W, 3) in RGB order or (H, W, 1), and the EXIF orientation.

    `channel_order` describes arrays. Files and PIL images know their own.
    """
    if channel_order not in ("rgb", "bgr"):
        raise InputError(unknown("channel order", channel_order, ["rgb", "bgr"]))
    name, orientation = name_of(source, "colour"), 1
    if isinstance(source, str | os.PathLike | Image.Image):
        source, orientation = _decode(source)
        channel_order = "rgb"
    pixels = as_array(source, name)
    if pixels.dtype.kind != "u" or pixels.itemsize > 2:
        raise InputError(
            f"{name} holds {pixels.dtype}, but colour must be uint8 (0 to 255) or uint16. "
            "Convert it, or swap the arguments if this is the depth."
        )
    pixels = pixels[..., : 3 if pixels.shape[2] >= 3 else 1]
    return pixels[..., ::-1] if channel_order == "bgr" else pixels, orientation


def _decode(source: StrPath | Image.Image) -> tuple[np.ndarray, int]:
    """The pixels as stored, and the EXIF orientation."""
    with opened(source) as image:
        orientation = int(image.getexif().get(ExifTags.Base.Orientation) or 1)
        has_wide_numbers = image.mode.startswith(("I", "F"))
        pixels = np.asarray(image if has_wide_numbers or image.mode == "RGB" else image.convert("RGBA"))
        if image.format == "TIFF":  # Pillow turns this one format upright as it decodes, so it is turned back
            pixels = upright(pixels, {6: 8, 8: 6}.get(orientation, orientation))
    if has_wide_numbers:
        return pixels.astype(np.uint16) if pixels.dtype.kind in "iu" else pixels, orientation
    may_lack_low_bytes = image.format in MAY_HOLD_16_BITS and pixels[..., :3].max() <= HIGH_BYTE_OF_14_BITS
    if may_lack_low_bytes and not isinstance(source, Image.Image):
        pixels = _with_low_bytes(Path(source), pixels)
    return pixels, orientation


def as_rgb8(pixels: np.ndarray) -> np.ndarray:
    """A contiguous uint8 (H, W, 3) copy of what `read_colour` gives."""
    if pixels.itemsize == 2:
        pixels = pixels >> (8 - _unused_bits(pixels))
    return np.array(np.broadcast_to(pixels, (*pixels.shape[:2], 3)), np.uint8, order="C")


def read_upright(source: ImageSource, channel_order: str = "rgb") -> np.ndarray:
    pixels, orientation = read_colour(source, channel_order)
    return upright(as_rgb8(pixels), orientation)


def _unused_bits(pixels: np.ndarray) -> int:
    """How many high bits a sensor of under 16 bits has left empty. A dark 16-bit picture loses nothing by them."""
    brightest = int(pixels.max())
    if brightest % 257 == 0 and not (pixels % 257).any():  # eight bits, spread over the whole range
        return 0
    return 16 - next(bits for bits in SENSOR_BITS if brightest < 1 << bits)


def _with_low_bytes(path: Path, pixels: np.ndarray) -> np.ndarray:
    """Of three 16-bit channels Pillow keeps the high bytes, in which a 10-bit picture is all but black."""
    with suppress(InputError):
        stored = decode_numbers(path)
        if stored.dtype == np.uint16 and stored.shape[:2] == pixels.shape[:2]:
            return stored
    return pixels
