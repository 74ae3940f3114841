"""Opening image files safely."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from dformerpp.errors import InputError, listing
from dformerpp.files import StrPath

ImageSource = StrPath | np.ndarray | Image.Image

MOST_PIXELS = 64_000_000
IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".pnm"})
LESSER_SUFFIXES = frozenset({".npz", ".pfm"})
"""A frame's file of any other kind goes before these: recorders often write one beside it."""
NUMBER_SUFFIXES = IMAGE_SUFFIXES | {".npy", ".exr"} | LESSER_SUFFIXES
_OTHER_FORMATS = (
    ((".bag", ".db3", ".mcap", ".svo", ".svo2", ".oni", ".rrf"), "a recording", "Save its frames as images"),
    ((".mp4", ".avi", ".mov", ".mkv", ".webm"), "a video", "Save its frames as images"),
    ((".raw", ".bin", ".dat"), "numbers without a shape or type", "Save them with numpy.save"),
    ((".csv", ".tsv", ".mat", ".h5", ".hdf5"), "a table", "Save each frame with numpy.save"),
    ((".txt",), "text, such as YOLO's labels", "Export labels as PNG masks, or as COCO for `dformerpp prepare`"),
    ((".json", ".xml"), "annotations", "Convert LabelMe and COCO files with `dformerpp prepare`"),
    ((".ply", ".pcd"), "a point cloud", "Save the camera's depth image"),
)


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
    if path.suffix and path.suffix.lower() not in NUMBER_SUFFIXES:
        return InputError(f"{path} cannot be read. {format_advice(path.suffix)}")
    return InputError(f"{path} is empty, cut short or not an image. Copy or save it again.")


def format_advice(suffix: str) -> str:
    """For a kind of file that is not read."""
    known = ((f", {what},", fix) for suffixes, what, fix in _OTHER_FORMATS if suffix.lower() in suffixes)
    what, fix = next(known, ("", "Convert it"))
    return (
        f"The format {suffix}{what} is not one that this command takes. {fix}. It reads "
        f"{listing(sorted(IMAGE_SUFFIXES), 20)}, and as depth also {listing(sorted(NUMBER_SUFFIXES - IMAGE_SUFFIXES))}."
    )


def as_array(source: object, name: str) -> np.ndarray:
    array = np.asarray(source)
    if array.dtype.kind not in "uif" or array.ndim not in (2, 3) or (array.ndim == 3 and array.shape[2] > 4):
        raise InputError(
            f"{name} holds {array.dtype} of shape {array.shape}. "
            "Pass numbers of shape (height, width) or (height, width, channels)."
        )
    check_size(array.shape, name)
    return array if array.ndim == 3 else array[..., None]


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Applies an EXIF orientation."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::rows, ::columns])
