"""Large intermediate results, a few rows at a time.

On a CPU, a tensor of tens of megabytes comes as fresh pages from the operating system, and touching them
costs more than the arithmetic. Bands are small enough to be recycled and to stay in cache.
"""

import sys
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.bilinear import bilinear_taps

CPU_BAND = 3 << 20
RESIZE_SHARE = 6
ACCELERATOR_BAND = 1 << 27


def band_length(like: Tensor, numbers_each: int) -> int:
    """How many rows or images of `numbers_each` numbers make one band on the device of `like`."""
    if torch.compiler.is_compiling():  # another runtime has its own ideas, and bands would lengthen the graph
        return sys.maxsize
    return max(1, (CPU_BAND if like.is_cpu else ACCELERATOR_BAND) // numbers_each)


def join(bands: list[Tensor], dim: int) -> Tensor:
    """`torch.cat`, without the copy where there is one band."""
    return torch.cat(bands, dim) if len(bands) > 1 else bands[0]


def row_bands(scores: Tensor, size: tuple[int, int]) -> list[slice]:
    """The bands in which to resize (classes, rows, columns) scores to `size`."""
    # On a CPU, a band is blended from few rows and stays in the nearest cache.
    step = band_length(scores, size[1] * len(scores) * (RESIZE_SHARE if scores.is_cpu else 1))
    return [slice(start, min(start + step, size[0])) for start in range(0, size[0], step)]


def resized_rows(scores: Tensor, size: tuple[int, int], band: slice) -> Tensor:
    """Some rows of the bilinear resize of (classes, rows, columns) scores, as (rows, classes, columns).

    In that order, a softmax or a maximum over the classes works on many pixels at once.
    """
    (height, width), (classes, rows, _) = size, scores.shape
    (upper, upper_weight), (lower, lower_weight) = bilinear_taps(rows, height)
    sources = np.arange(upper[band][0], lower[band][-1] + 1)
    blend = (upper[band, None] == sources) * upper_weight[band, None]
    blend += (lower[band, None] == sources) * lower_weight[band, None]
    narrow = scores[:, sources[0] : sources[-1] + 1].transpose(0, 1).contiguous()
    if narrow.is_cpu:
        wide = F.interpolate(narrow, width, mode="linear")
    else:  # CUDA's kernels have a thread for each place in one map, and loop over the maps
        wide = F.interpolate(narrow.view(1, 1, -1, narrow.shape[2]), (len(narrow) * classes, width), mode="bilinear")
        wide = wide.view(-1, classes, width)
    return (torch.from_numpy(blend).to(scores.dtype).to(scores.device) @ wide.flatten(1)).view(-1, classes, width)


def resized_bands(scores: Tensor, size: tuple[int, int]) -> Iterator[Tensor]:
    """The whole resize, from the top."""
    return (resized_rows(scores, size, band) for band in row_bands(scores, size))
