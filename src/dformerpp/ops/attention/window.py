"""Products between each token and its neighbours in a square window, without unfolding them.

Maps are (batch, rows, columns, heads, channels). Per-neighbour numbers are (cells, batch, rows, columns,
heads), in row-major order of the window. Neighbours outside the map count as zero.

The gradients are written out because autograd would allocate a zeroed map for each of the views.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.ops.constants import cached_constant


def channel_sum(tokens: Tensor) -> Tensor:
    """`tokens.sum(-1)`. In an export it is a product, because runtimes are slow at so short a sum."""
    if not torch.compiler.is_exporting():
        return tokens.sum(-1)
    heads, channels = tokens.shape[-2:]
    by_head = torch.tensor(np.eye(heads).repeat(channels, 0), dtype=tokens.dtype, device=tokens.device)
    return tokens.flatten(-2) @ by_head


def _bordered(tokens: Tensor, window: int) -> Tensor:
    return F.pad(tokens, (0, 0, 0, 0, *[window // 2] * 4))


def _shifts(bordered: Tensor, window: int) -> list[Tensor]:
    rows, columns = bordered.shape[1] - window + 1, bordered.shape[2] - window + 1
    strips = [bordered[:, y : y + rows] for y in range(window)]
    return [strip[:, :, x : x + columns] for strip in strips for x in range(window)]


def _neighbours(tokens: Tensor, window: int) -> list[Tensor]:
    return _shifts(_bordered(tokens, window), window)


def _dot(centres: Tensor, tokens: Tensor, window: int) -> Tensor:
    return torch.stack([channel_sum(centres * shift) for shift in _neighbours(tokens, window)])


def _gather(weights: Tensor, tokens: Tensor) -> Tensor:
    first, *others = _neighbours(tokens, math.isqrt(len(weights)))
    total = first * weights[0, ..., None]
    for weight, shift in zip(weights[1:], others, strict=True):
        total.addcmul_(shift, weight[..., None])
    return total


def _scatter(weights: Tensor, centres: Tensor) -> Tensor:
    (batch, rows, columns, *rest), window = centres.shape, math.isqrt(len(weights))
    shifts = _shifts(centres.new_zeros(batch, rows + window - 1, columns + window - 1, *rest), window)
    for weight, shift in zip(weights, shifts, strict=True):
        shift.addcmul_(centres, weight[..., None])
    return shifts[len(shifts) // 2]


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, window: int) -> Tensor:
        ctx.save_for_backward(query, key)
        return _dot(query, key, window)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        query, key = ctx.saved_tensors
        return _gather(grads[0], key), _scatter(grads[0], query), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(weights, value)
        return _gather(weights, value)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        weights, value = ctx.saved_tensors
        return _dot(grads[0], value, math.isqrt(len(weights))), _scatter(weights, grads[0])


def window_scores(query: Tensor, key: Tensor, window: int = 3) -> Tensor:
    """Each query's dot product with its neighbouring keys."""
    return _Scores.apply(query, key, window)


def window_sum(weights: Tensor, value: Tensor) -> Tensor:
    """The weighted sum of each token's neighbouring values."""
    return _Sum.apply(weights, value)


@cached_constant
def window_inside(rows: int, columns: int, device: torch.device, window: int = 3) -> Tensor:
    """Which neighbours lie inside the map: booleans of shape (cells, 1, rows, columns, 1)."""
    if device.type == "cpu" or torch.compiler.is_exporting():  # through NumPy, so that an export holds a constant
        return torch.from_numpy(_inside(np.arange, rows, columns, window)).to(device)
    # A compiled block builds it in every call, and a CUDA graph cannot capture a copy from the host.
    return _inside(partial(torch.arange, device=device), rows, columns, window)


def _inside(arange: Callable[[int], Any], rows: int, columns: int, window: int) -> Any:
    down, right = (arange(side) + arange(window)[:, None] - window // 2 for side in (rows, columns))
    inside = ((down >= 0) & (down < rows))[:, None, :, None] & ((right >= 0) & (right < columns))[:, None]
    return inside.reshape(-1, 1, rows, columns, 1)
