"""Reading files of numbers, such as depth and labels, without losing a bit of them."""

import math
import zipfile
from pathlib import Path
from typing import IO

import cv2
import numpy as np

from dformerpp.data.readers.images import MOST_PIXELS, check_size, damaged, opened
from dformerpp.errors import InputError, listing
from dformerpp.extras import library


def decode_numbers(path: Path) -> np.ndarray:
    """The numbers in a file, in their own type. Colour channels are in RGB order."""
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        return _decode_numpy(path)
    if suffix == ".exr":
        return _decode_exr(path)
    if suffix in (".tif", ".tiff"):
        return _decode_tiff(path)
    with opened(path) as image:
        image.verify()
    # Pillow would cut a three-channel 16-bit PNG to 8 bits.
    try:
        stored = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error as error:
        raise damaged(path) from error
    if stored is None:
        raise damaged(path)
    return stored[..., [2, 1, 0, 3][: stored.shape[2]]] if stored.ndim == 3 and stored.shape[2] > 2 else stored


def _decode_numpy(path: Path) -> np.ndarray:
    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return _read_array(file, path)
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            chosen = names if len(names) == 1 else [name for name in names if name.lower() == "depth.npy"]
            if len(chosen) != 1:
                arrays = listing(name.removesuffix(".npy") for name in names)
                raise InputError(f"{path} holds the arrays {arrays}. Save depth alone, or name its array `depth`.")
            with archive.open(chosen[0]) as member:
                return _read_array(member, path)
    except (InputError, PermissionError):
        raise
    except Exception as error:  # a damaged header or archive fails in many ways
        raise damaged(path) from error


def _read_array(file: IO[bytes], path: Path) -> np.ndarray:
    """Its header is judged first, because NumPy allocates whatever that asks for."""
    npy = np.lib.format
    shape, _, dtype = (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)
    if len(shape) > 1:
        check_size(shape, path)
    if math.prod(shape) > 4 * MOST_PIXELS or dtype.itemsize > 16:
        raise InputError(f"{path} holds {dtype} of shape {shape}, which is no single frame. Save one frame a file.")
    file.seek(0)
    return npy.read_array(file)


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
        if "imagecodecs" in str(error):  # the light install lacks it
            library("imagecodecs")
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
