"""The weights of a bilinear resize along one axis."""

import numpy as np


def bilinear_taps(source: int, target: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The two (source index, weight) pairs of every target position, without aligned corners."""
    position = ((np.arange(target) + 0.5) * source / target - 0.5).clip(0, source - 1)
    lower = position.astype(np.int64)
    return [(lower, 1 - (position - lower)), (np.minimum(lower + 1, source - 1), position - lower)]
