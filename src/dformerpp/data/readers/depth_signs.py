"""Signs in a depth map's own numbers that it was not stored as its type suggests."""

import cv2
import numpy as np

from dformerpp.descriptions.preprocessing import FARTHEST_DEPTH

# The largest numbers of uint16 and float16. They keep their meaning when the map is converted to another type.
SATURATED, SATURATED_HALF = 65535, 65504
# A far plane lies so many times beyond all else, and both it and the scene cover at least this share of the pixels.
FAR_PLANE_GAP, SMALLEST_PART = 10, 0.02
# Roughness is measured on so many rows, which must hold so many distinct numbers.
SAMPLED_ROWS, FEWEST_LEVELS = 32, 16
# Another order of the bytes is the true one if it is so many times smoother.
SMOOTHER_BY = 16
# A step between neighbours of at least this is rare on a real surface.
LEAP = 128
# Near is taken to be bright if brightness correlates so much with the row, or if bright things so outweigh dark ones.
BRIGHTER_BELOW, MOSTLY_BRIGHT_THINGS = 0.5, 0.9
# Things are sought in a thumbnail of this (width, height), and are up to so many of its pixels wide.
THUMBNAIL, WIDEST_THING = (64, 48), 33


def far_plane(stored: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Where a sensor or renderer saw nothing and wrote its largest number, or one number far beyond the scene."""
    beyond = (values == SATURATED) | (values >= FARTHEST_DEPTH)
    if stored.dtype.kind == "f":
        beyond |= values == SATURATED_HALF
    elif stored.itemsize > 1:
        beyond |= stored == np.iinfo(stored.dtype).max
    measured = ~beyond & (values > 0)
    plane = values == values.max(where=measured, initial=0)
    if np.count_nonzero(plane) > SMALLEST_PART * values.size:
        others = values[measured & ~plane]
        is_scene = len(others) > SMALLEST_PART * values.size and others.min() < others.max()
        if is_scene and FAR_PLANE_GAP * others.max() < values[plane][0]:
            beyond |= plane
    return beyond


def is_byte_swapped(stored: np.ndarray) -> bool:
    """Surfaces are smooth. With the bytes of 16-bit depth the wrong way round, every millimetre is a leap."""
    if stored.dtype.kind == "f" or stored.itemsize != 2:
        return False
    rows = _some_rows(stored).astype(np.uint16)
    steps = np.abs(np.diff(rows.astype(np.int32)))
    if 2 * np.count_nonzero(steps >= LEAP) < np.count_nonzero(steps):  # the usual case, told quickly
        return False
    # Eight bits in the high byte would also be smoother when swapped, but leave the low byte empty or full.
    has_low_bytes = bool(np.isin(rows & 255, (0, 127, 128, 255), invert=True).any())
    return has_low_bytes and _roughness(rows) > SMOOTHER_BY * _roughness(rows.byteswap())


def is_split_in_bytes(channels: np.ndarray) -> bool:
    """Whether two 8-bit channels are the high and the low byte of one number."""
    if channels.dtype != np.uint8:
        return False
    distinct = {plane.tobytes(): plane for plane in _some_rows(channels).transpose(2, 0, 1)}
    varied = [plane.astype(np.uint16) for plane in distinct.values() if plane.min() < plane.max()]
    if len(varied) != 2:
        return False
    rough = sorted(_roughness(high << 8 | low) for high, low in (varied, varied[::-1]))
    return rough[1] > SMOOTHER_BY * rough[0] and all(set(np.unique(plane).tolist()) != {0, 255} for plane in varied)


def _some_rows(stored: np.ndarray) -> np.ndarray:
    return stored[:: max(1, len(stored) // SAMPLED_ROWS)]


def _roughness(rows: np.ndarray) -> float:
    """The typical step between neighbours that differ, or NaN where a few levels could not tell."""
    if len(np.unique(rows)) < FEWEST_LEVELS:
        return np.nan
    numbers = np.where(rows > 0, rows, np.nan)
    steps = np.abs(np.concatenate([np.diff(numbers, axis=0).ravel(), np.diff(numbers, axis=1).ravel()]))
    return float(np.median(steps[steps > 0])) if (steps > 0).any() else np.nan


def seems_bright_when_near(picture: np.ndarray) -> bool:
    """In most scenes the bottom of the frame is nearer than its top, and things stand out from what surrounds them."""
    small = cv2.resize(np.ascontiguousarray(picture), THUMBNAIL, interpolation=cv2.INTER_NEAREST).astype(np.float32)
    seen = small > 0  # viewers paint holes black
    rows = np.nonzero(seen)[0]
    if not seen.any() or not small[seen].std() or not rows.std():
        return False
    filled = np.pad(np.where(seen, small, np.median(small[seen])), ((0, 0), (WIDEST_THING, WIDEST_THING)), "edge")
    bright, dark = (
        cv2.morphologyEx(filled, operation, np.ones((1, WIDEST_THING), np.uint8)).sum()
        for operation in (cv2.MORPH_TOPHAT, cv2.MORPH_BLACKHAT)
    )
    if bright - dark > MOSTLY_BRIGHT_THINGS * (bright + dark) > 0:
        return True
    return bool(np.corrcoef(rows, small[seen])[0, 1] > BRIGHTER_BELOW)
