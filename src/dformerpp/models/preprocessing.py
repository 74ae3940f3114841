"""Colour normalisation and depth encoding, as one batched module for training, inference and export.

Nothing here sorts, takes a quantile or has a shape that depends on the data, so it exports.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dformerpp.descriptions.preprocessing import FARTHEST_DEPTH, DepthKind, Preprocessing, unitless_distance

GREY_MEAN, GREY_STD = 0.48, 0.28
# The authors saved NYU's depth through Matplotlib's Greys_r, a polyline through these greys.
NYU_GREY_KNOTS = (0, 37, 82, 115, 150, 189, 217, 240, 255)
SUN_METRES_PER_GREY = 0.032
CLIP_DEVIATIONS = 4.0
# The log of a room's depth has a deviation of about a third.
LOG_DEPTH_GAIN = 3.0
# Keeps the noise on a flat wall from being magnified to full scale: 1% of the distance.
SMALLEST_DEVIATION = 0.01


class Preprocessor(nn.Module):
    def __init__(self, settings: Preprocessing) -> None:
        super().__init__()
        self.settings = settings
        greys = np.interp(np.arange(256), np.linspace(0, 255, len(NYU_GREY_KNOTS)), NYU_GREY_KNOTS)
        self.mean: Tensor
        self.std: Tensor
        self.nyu_greys: Tensor
        self.register_buffer("mean", 255 * torch.tensor(settings.mean)[:, None, None], persistent=False)
        self.register_buffer("std", 255 * torch.tensor(settings.std)[:, None, None], persistent=False)
        self.register_buffer("nyu_greys", torch.from_numpy(np.floor(greys)).float(), persistent=False)

    def forward(self, rgb: Tensor, depth: Tensor, kind: DepthKind = "metric") -> tuple[Tensor, Tensor]:
        """Encodes whole frames: RGB (batch, 3, H, W) from 0 to 255, and float32 depth (batch, 1, H, W)."""
        return self.colour(rgb), self.depth(depth, kind)

    def depth(self, depth: Tensor, kind: DepthKind) -> Tensor:
        # By comparisons, because not every runtime has a test for NaN.
        valid = torch.logical_and(depth > (0 if kind == "metric" else -math.inf), depth < FARTHEST_DEPTH)
        depth = torch.where(valid, depth, 1.0)
        if self.settings.depth_encoding in ("standard", "log"):
            centred, deviation = _centre(log_depth(depth, kind), valid)
            scaled = centred * LOG_DEPTH_GAIN if self.settings.depth_encoding == "log" else centred / deviation
            depth = _fill_holes(scaled, valid)
        else:
            depth = (self._grey(depth, valid, kind) / 255 - GREY_MEAN) / GREY_STD
        return depth

    def colour(self, rgb: Tensor) -> Tensor:
        ordered = rgb.flip(1) if self.settings.channel_order == "bgr" else rgb
        return (ordered.float() - self.mean) / self.std

    def _grey(self, depth: Tensor, valid: Tensor, kind: DepthKind) -> Tensor:
        if kind != "metric":
            return _fill_holes(255 - depth if kind == "inverse" else depth, valid)
        if self.settings.depth_encoding == "sun-grey":
            # Holes stay black, as in the authors' files. The nudge undoes the rounding of millimetres to metres.
            return (depth / SUN_METRES_PER_GREY + 1e-3).floor().clamp(max=255) * valid
        farthest = (depth * valid).amax((2, 3), keepdim=True)
        nearest = torch.where(valid, depth, farthest).amin((2, 3), keepdim=True)
        fraction = _fill_holes((depth - nearest) / (farthest - nearest).clamp_min(1e-12), valid)
        level = (256 * fraction).floor().clamp(0, 255)
        return self.nyu_greys[level.long()] if self.settings.depth_encoding == "nyu-grey" else level


def log_depth(depth: Tensor, kind: DepthKind) -> Tensor:
    if kind == "metric":
        return depth.log()
    if kind == "raw":
        return depth / 255
    stretched = unitless_distance(depth).log()
    return -stretched if kind == "inverse" else stretched


def _centre(values: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Each frame less its mean, with outliers clipped, and its deviation. On log depth, that removes the unit."""
    mask = valid.float()

    def average(image: Tensor) -> Tensor:
        # One axis at a time: short sums stay accurate in runtimes that add in plain order.
        return (image * mask).sum(3, keepdim=True).sum(2, keepdim=True) / count

    count = mask.sum((2, 3), keepdim=True).clamp_min(1.0)
    for _ in range(2):  # the second round's moments no longer see the outliers
        values = values - average(values)
        deviation = average(values.square()).sqrt().clamp_min(SMALLEST_DEVIATION)
        values = torch.minimum(torch.maximum(values, -CLIP_DEVIATIONS * deviation), CLIP_DEVIATIONS * deviation)
    return values, deviation


def _fill_holes(values: Tensor, valid: Tensor) -> Tensor:
    """Fills each hole from the finest level of an image pyramid that has data near it. No data gives zeros."""
    if valid.is_cpu and not torch.compiler.is_compiling() and valid.all():  # on a GPU, asking would make it wait
        return values
    mask = valid.float()
    pyramid = [torch.cat([values * mask, mask], 1)]
    while max(pyramid[-1].shape[2:]) > 1:
        rows, columns = pyramid[-1].shape[2:]
        pyramid.append(F.avg_pool2d(F.pad(pyramid[-1], (0, columns % 2, 0, rows % 2)), 2))
    filled = torch.zeros_like(pyramid[-1][:, :1])
    for level in reversed(pyramid):
        total, weight = level.split(1, 1)
        coarser = F.interpolate(filled, level.shape[2:], mode="bilinear")
        filled = torch.where(weight > 0, total / weight.clamp_min(1e-12), coarser)
    return filled
