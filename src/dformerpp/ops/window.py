"""Products between each token and its 3x3 neighbours, without unfolding them.

Maps are (batch, rows, columns, heads, channels). Per-neighbour numbers are (9, batch, rows, columns, heads),
in row-major order of the window. Neighbours outside the map count as zero.

The gradients are written out because autograd would allocate a zeroed map for each of the nine views.
"""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _bordered(tokens: Tensor) -> Tensor:
    return F.pad(tokens, (0, 0, 0, 0, 1, 1, 1, 1))


def _shifts(bordered: Tensor) -> list[Tensor]:
    rows, columns = bordered.shape[1] - 2, bordered.shape[2] - 2
    return [bordered[:, y : y + rows, x : x + columns] for y, x in product(range(3), repeat=2)]


def _dot(centres: Tensor, tokens: Tensor) -> Tensor:
    return torch.stack([(centres * shift).sum(-1) for shift in _shifts(_bordered(tokens))])


def _gather(weights: Tensor, tokens: Tensor) -> Tensor:
    first, *others = _shifts(_bordered(tokens))
    total = first * weights[0, ..., None]
    for weight, shift in zip(weights[1:], others, strict=True):
        total.addcmul_(shift, weight[..., None])
    return total


def _scatter(weights: Tensor, centres: Tensor) -> Tensor:
    batch, rows, columns, *rest = centres.shape
    total = centres.new_zeros(batch, rows + 2, columns + 2, *rest)
    for weight, shift in zip(weights, _shifts(total), strict=True):
        shift.addcmul_(centres, weight[..., None])
    return total[:, 1:-1, 1:-1]


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor) -> Tensor:
        ctx.save_for_backward(query, key)
        return _dot(query, key)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        query, key = ctx.saved_tensors
        return _gather(grads[0], key), _scatter(grads[0], query)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(weights, value)
        return _gather(weights, value)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        weights, value = ctx.saved_tensors
        return _dot(grads[0], value), _scatter(weights, grads[0])


def window_scores(query: Tensor, key: Tensor) -> Tensor:
    """Each query's dot product with its nine neighbouring keys."""
    return _Scores.apply(query, key)


def window_sum(weights: Tensor, value: Tensor) -> Tensor:
    """The weighted sum of each token's nine neighbouring values."""
    return _Sum.apply(weights, value)


def window_inside(rows: int, columns: int, device: torch.device) -> Tensor:
    """Which neighbours lie inside the map: booleans of shape (9, 1, rows, columns, 1)."""
    return torch.stack(_shifts(_bordered(torch.ones(1, rows, columns, 1, 1, device=device))))[..., 0] > 0
