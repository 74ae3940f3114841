"""The start of a graph whose input is not at the weights' working size: `Frame.resized`, in tensors."""

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from dformerpp.data.frames import colour_interpolation
from dformerpp.data.readers.depth import NEGLIGIBLE_SHARE
from dformerpp.descriptions.preprocessing import FARTHEST_DEPTH
from dformerpp.schema import Size
from dformerpp.weights.exports import Interface


class FrameScaling(nn.Module):
    def __init__(self, interface: Interface) -> None:
        super().__init__()
        sizes = interface.size, interface.working_size
        self.colour = _Resize(*sizes, colour_interpolation(*sizes))
        self.nearest = _Resize(*sizes, cv2.INTER_NEAREST_EXACT)
        self.smooth = _Resize(*sizes, cv2.INTER_LINEAR) if sizes[1][0] > sizes[0][0] else None
        self.rounds_halves_up = sizes[0] == (2 * sizes[1][0], 2 * sizes[1][1])  # as OpenCV does in that one case
        self.least_depth = 0 if interface.depth_kind == "metric" else -FARTHEST_DEPTH

    def forward(self, rgb: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
        """Both as float32, in the layout in which they came."""
        # TensorRT takes uint8 only if the first thing done to it is a cast.
        colour = self.colour(rgb.float())
        colour = (colour + 0.5).floor() if self.rounds_halves_up else colour.round()
        depth = depth[..., None]
        if self.smooth is None:
            return colour, self.nearest(depth)[..., 0]
        valid = torch.logical_and(depth > self.least_depth, depth < FARTHEST_DEPTH)
        near_a_hole = self.smooth(1 - valid.float()) > NEGLIGIBLE_SHARE
        smooth = self.smooth(torch.where(valid, depth, 0.0))
        return colour, torch.where(near_a_hole, self.nearest(depth), smooth)[..., 0]


class _Resize(nn.Sequential):
    """OpenCV's resize of (batch, rows, columns, channels). No runtime has its averaging by area as an operator."""

    def __init__(self, source: Size, target: Size, interpolation: int) -> None:
        super().__init__(*(_AlongAxis(axis, source[axis - 1], target[axis - 1], interpolation) for axis in (1, 2)))


class _AlongAxis(nn.Module):
    def __init__(self, axis: int, source: int, target: int, interpolation: int) -> None:
        super().__init__()
        # Resizing the identity gives OpenCV's own weights. Each row of them has a few that are not zero.
        matrix = cv2.resize(np.eye(source, dtype=np.float32), (source, target), interpolation=interpolation)
        indices = np.argsort(-matrix, 1)[:, : np.count_nonzero(matrix, 1).max()]
        weights = np.take_along_axis(matrix, indices, 1).T.reshape(-1, target, *[1] * (3 - axis))
        self.axis = axis
        self.indices: Tensor
        self.weights: Tensor
        self.register_buffer("indices", torch.tensor(indices.T.copy(), dtype=torch.int32))
        self.register_buffer("weights", torch.tensor(weights.copy()))

    def forward(self, image: Tensor) -> Tensor:
        total = image.index_select(self.axis, self.indices[0]) * self.weights[0]
        for tap in range(1, len(self.indices)):
            total = total + image.index_select(self.axis, self.indices[tap]) * self.weights[tap]
        return total
