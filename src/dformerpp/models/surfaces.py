"""What depth says about each surface: which way it faces, and how high it lies.

A network could learn this from millions of frames. With hundreds, it has to be told.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.models.preprocessing import LOG_DEPTH_GAIN

SURFACE_FEATURES = 8
# In units of the longer side: a field of view of 63 degrees, as most depth cameras roughly have.
FOCAL_LENGTH = 0.82


def surface_features(depth: Tensor) -> Tensor:
    """From (batch, 1, H, W) depth in the `log` encoding: depth, the normal, its tilt, two heights and the row."""
    rows, columns = depth.shape[2:]
    focal = FOCAL_LENGTH * max(rows, columns)
    down = (torch.arange(rows, device=depth.device)[:, None] - (rows - 1) / 2) / focal
    right = (torch.arange(columns, device=depth.device) - (columns - 1) / 2) / focal
    log_depth = depth / LOG_DEPTH_GAIN

    smooth = F.avg_pool2d(F.pad(log_depth, (2, 2, 2, 2), mode="replicate"), 3, stride=1)
    slope_right = (smooth[..., 1:-1, 2:] - smooth[..., 1:-1, :-2]) * (focal / 2)
    slope_down = (smooth[..., 2:, 1:-1] - smooth[..., :-2, 1:-1]) * (focal / 2)
    normals = _unit(torch.cat([slope_right, slope_down, -1 - right * slope_right - down * slope_down], 1))

    distance = log_depth.exp()
    up = _up(normals)
    height = (torch.cat([right * distance, down * distance, distance], 1) * up).sum(1, keepdim=True)
    lowest = (height * (-20 * height).flatten(2).softmax(-1).view_as(height)).sum((2, 3), keepdim=True)
    tilt = (normals * up).sum(1, keepdim=True)
    return torch.cat([depth, normals, tilt, 3 * height, 3 * (height - lowest) - 1, 3 * down.expand_as(depth)], 1)


def _unit(vectors: Tensor) -> Tensor:
    return vectors * vectors.square().sum(1, keepdim=True).rsqrt()


def _up(normals: Tensor) -> Tensor:
    """The direction that level surfaces face and upright ones do not. Without either, the camera's own up."""
    normals = normals[..., 1::3, 1::3]
    up = F.pad(normals.new_full((1, 1, 1, 1), -1.0), (0, 0, 0, 0, 1, 1))  # (0, -1, 0), without a copy from the host
    for _ in range(4):
        tilt = (normals * up).sum(1, keepdim=True)
        level, upright = tilt**8, (1 - tilt.square()) ** 8
        pull = level * (tilt * normals - tilt.square() * up) - upright * tilt * normals
        up = _unit(up + pull.mean((2, 3), keepdim=True) / ((level + upright).mean((2, 3), keepdim=True) + 0.02))
    return up
