"""Opening image files safely, and reading colour."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from dformerpp.errors import InputError, unknown
from dformerpp.files import StrPath

ImageSource = StrPath | np.ndarray | Image.Image
Size = tuple[int, int]

MOST_PIXELS = 64_000_000
IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".pnm"})
NUMBER_SUFFIXES = IMAGE_SUFFIXES | {".npy", ".exr"}


def name_of(source: ImageSource, role: str) -> str:
    """What to call `source` in a message."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"the {role} array"


def check_size(size: tuple[int, ...], name: object) -> None:
    if not 0 < size[0] * size[1] <= MOST_PIXELS:
        raise InputError(
            f"{name} is {size[0]}x{size[1]} pixels. A frame needs from 1 to {MOST_PIXELS:,}. Resize or crop it."
        )


def existing_file(source: StrPath) -> Path:
    path = Path(source)
    if not path.is_file():
        raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")
    return path


@contextmanager
def opened(source: StrPath | Image.Image) -> Iterator[Image.Image]:
    """The image, with its size checked before it is decoded. Decoding faults in the block are named too."""
    if isinstance(source, Image.Image):
        check_size(source.size[::-1], "the image")
        yield source
        return
    path = existing_file(source)
    try:
        with Image.open(path) as image:
            check_size(image.size[::-1], path)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{path} has over {MOST_PIXELS:,} pixels. Resize or crop it.") from None
    except PermissionError:
        raise InputError(f"{path} may not be read. Check its permissions.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise damaged(path) from error


def damaged(path: Path) -> InputError:
    return InputError(f"{path} is empty, cut short or not an image. Copy or save it again.")


def as_array(source: object, name: str) -> np.ndarray:
    array = np.asarray(source)
    if array.dtype.kind not in "uif" or array.ndim not in (2, 3) or (array.ndim == 3 and array.shape[2] > 4):
        raise InputError(
            f"{name} holds {array.dtype} of shape {array.shape}. "
            "Pass numbers of shape (height, width) or (height, width, channels)."
        )
    check_size(array.shape, name)
    return array if array.ndim == 3 else array[..., None]


def read_colour(source: ImageSource, channel_order: str = "rgb") -> tuple[np.ndarray, int]:
    """uint8 or uint16 pixels as stored, (H, W, 3) in RGB order or (H, W, 1), and the EXIF orientation.

    `channel_order` describes arrays. Files and PIL images know their own.
    """
    if channel_order not in ("rgb", "bgr"):
        raise InputError(unknown("channel order", channel_order, ["rgb", "bgr"]))
    name, orientation = name_of(source, "colour"), 1
    if isinstance(source, str | os.PathLike | Image.Image):
        with opened(source) as image:
            orientation = int(image.getexif().get(ExifTags.Base.Orientation) or 1)
            deep = image.mode.startswith(("I", "F"))
            pixels = np.asarray(image if deep or image.mode == "RGB" else image.convert("RGBA"))
            if image.format == "TIFF":  # the one format that Pillow turns upright as it decodes
                pixels = upright(pixels, {6: 8, 8: 6}.get(orientation, orientation))
        source, channel_order = pixels.astype(np.uint16) if pixels.dtype.kind in "iu" and deep else pixels, "rgb"
    pixels = as_array(source, name)
    if pixels.dtype.kind != "u" or pixels.itemsize > 2:
        raise InputError(
            f"{name} holds {pixels.dtype}, but colour must be uint8 (0 to 255) or uint16. "
            "Convert it, or swap the arguments if this is the depth."
        )
    pixels = pixels[..., : 3 if pixels.shape[2] >= 3 else 1]
    return pixels[..., ::-1] if channel_order == "bgr" else pixels, orientation


def as_rgb8(pixels: np.ndarray) -> np.ndarray:
    """A contiguous uint8 (H, W, 3) copy of what `read_colour` gives."""
    if pixels.itemsize == 2:
        pixels = pixels >> 8
    return np.array(np.broadcast_to(pixels, (*pixels.shape[:2], 3)), np.uint8, order="C")


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Applies an EXIF orientation."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::rows, ::columns])
