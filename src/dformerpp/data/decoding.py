"""Reading files of numbers, such as depth and labels, without losing a bit of them."""

import math
from pathlib import Path

import cv2
import numpy as np

from dformerpp.data.images import check_size, damaged, opened
from dformerpp.errors import InputError
from dformerpp.extras import library


def decode_numbers(path: Path) -> np.ndarray:
    """The numbers in a file, in their own type. Colour channels are in no particular order."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        try:
            return np.asarray(np.lib.format.open_memmap(path, "r"))
        except (ValueError, EOFError) as error:
            raise damaged(path) from error
    if suffix == ".exr":
        return _decode_exr(path)
    if suffix in (".tif", ".tiff"):
        return _decode_tiff(path)
    with opened(path) as image:
        image.verify()
    # Pillow would cut a three-channel 16-bit PNG to 8 bits.
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    try:
        stored = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error as error:
        raise damaged(path) from error
    if stored is None:
        raise damaged(path)
    return stored


def _decode_tiff(path: Path) -> np.ndarray:
    import tifffile  # neither Pillow nor OpenCV reads every type of number

    try:
        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            check_size(
                (page.imagelength * page.imagedepth, page.imagewidth * math.ceil(page.samplesperpixel / 4)), path
            )
            stored = page.asarray(maxworkers=1)
            if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
                return np.asarray(page.colormap.T[stored] >> 8, np.uint8)
            return np.moveaxis(stored, 0, -1) if page.axes == "SYX" else stored
    except (InputError, PermissionError):
        raise
    except Exception as error:  # each codec fails in its own way
        raise damaged(path) from error


def _decode_exr(path: Path) -> np.ndarray:
    OpenEXR = library("OpenEXR")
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
