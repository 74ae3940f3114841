"""Making clean depth look as cameras deliver it: with other noise, and with holes."""

import cv2
import numpy as np

from dformerpp.data.readers.depth import Depth

MOST_HOLES = 0.3
EDGE_STEP = 0.04
"""A change of this share of the distance between neighbouring pixels is an edge."""


def degraded(depth: Depth, rng: np.random.Generator) -> Depth:
    values = depth.values
    if depth.kind == "metric" and rng.random() < 0.5:
        # Smooths the steps of quantised depth away, but not the edges, then adds a ripple of its own.
        smooth = cv2.blur(values, (int(rng.choice([3, 5, 9])),) * 2)
        values = np.where(np.abs(smooth - values) < 0.02 * values, smooth, values)
        values = values * (1 + np.float32(rng.uniform(0, 0.004)) * _noise(rng, values.shape, int(rng.integers(3, 9))))
    return Depth(np.where(holes(depth.values, rng.uniform(0, MOST_HOLES), rng), np.float32("nan"), values), depth.kind)


def holes(values: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """A mask of about `share` of the pixels, in blobs and along the edges of `values`."""
    half = values[::2, ::2]
    steps = cv2.morphologyEx(np.nan_to_num(half), cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))
    near_edge = cv2.blur((steps > 2 * EDGE_STEP * half).astype(np.float32), (5, 5))
    proneness = 4 * near_edge + _noise(rng, half.shape, max(half.shape) / rng.uniform(6, 24))
    proneness += 0.3 * _noise(rng, half.shape, 3)
    mask = proneness > np.quantile(proneness[::2, ::2], 1 - share)
    return cv2.resize(mask.view(np.uint8), values.shape[::-1], interpolation=cv2.INTER_NEAREST).view(bool)


def _noise(rng: np.random.Generator, shape: tuple[int, ...], grain: float) -> np.ndarray:
    coarse = rng.standard_normal([int(side / grain) + 2 for side in shape], np.float32)
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)
