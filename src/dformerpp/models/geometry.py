"""What attention needs to know about a map's size, as one small matrix per axis."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.bilinear import bilinear_taps
from dformerpp.errors import InputError
from dformerpp.models.layers import as_image, as_tokens
from dformerpp.ops.attention.window import window_inside
from dformerpp.ops.constants import cached_constant
from dformerpp.schema import Size, format_size

# Offsets are measured against the side of the pretraining crop, whatever the reference size is.
PRETRAINING_SIDE = 224


@dataclass(frozen=True)
class Grid:
    """Where a stage's tokens lie: `stride` pixels apart, pooled `pool` to one along each axis."""

    stride: int
    pool: int
    reference_size: Size
    fixed_pool: int = 0
    """Pooled tokens a side, in place of `pool`."""

    def pooled(self, length: int) -> int:
        return self.fixed_pool or length // self.pool


@dataclass(frozen=True)
class Axis:
    pooling: Tensor
    """(pooled, length): adaptive average pooling."""
    offsets: Tensor
    """The distinct query-to-key offsets on the reference map, log-spaced and ascending."""
    lookup: Tensor
    """(length, pooled, offsets): picks each pair's offset and resizes from the reference map to this one."""


@dataclass(frozen=True)
class Geometry:
    rows: Axis
    columns: Axis
    log_keys: Tensor
    """(rows, columns, 1, 1): the log of the number of neighbours and pooled keys that each query sees."""

    @property
    def pooled_tokens(self) -> int:
        return len(self.rows.pooling) * len(self.columns.pooling)

    def pool(self, tokens: Tensor) -> Tensor:
        return _pool(tokens, self.rows.pooling, self.columns.pooling)


def pool_to(tokens: Tensor, side: int) -> Tensor:
    """Adaptive average pooling of a channels-last map."""
    rows, columns = (_pooling_on(tokens.device, length, side).to(tokens.dtype) for length in tokens.shape[1:3])
    return _pool(tokens, rows, columns)


@cached_constant
def _pooling_on(device: torch.device, length: int, pooled: int) -> Tensor:
    return torch.tensor(_pooling(length, pooled).astype(np.float32), device=device)


def _pool(tokens: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    if tokens.is_cpu and not torch.compiler.is_compiling():
        return as_tokens(F.adaptive_avg_pool2d(as_image(tokens), (len(rows), len(columns))))
    # As products, because MPS and several exporters only pool sizes that divide evenly.
    return columns @ (rows @ tokens.flatten(2)).unflatten(2, tokens.shape[2:])


@cached_constant
def geometry(grid: Grid, size: Size, device: torch.device) -> Geometry:
    rows, columns = (
        Axis(*(torch.tensor(part.astype(np.float32), device=device) for part in _axis(grid, length, side)))
        for length, side in zip(size, grid.reference_size, strict=True)
    )
    keys = window_inside(*size, device).sum(0)[0, ..., None] + len(rows.pooling) * len(columns.pooling)
    return Geometry(rows, columns, keys.float().log())


def _axis(grid: Grid, length: int, reference_side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    reference = reference_side // grid.stride
    positions = np.arange(reference)
    centres = _pooling(reference, grid.pooled(reference)) @ positions
    # A bin's centre is a whole or half number; rounding removes the noise that would split equal offsets.
    halves, index = np.unique(np.rint(2 * (positions[:, None] - centres)), return_inverse=True)
    scaled = 4 * halves / (PRETRAINING_SIDE // grid.stride - 1)
    offsets = np.sign(scaled) * np.log2(1 + np.abs(scaled)) / 3

    index = index.reshape(reference, -1)
    pooled = grid.pooled(length)
    lookup = np.zeros((length, pooled, len(offsets)), np.float32)
    queries, keys = np.ogrid[:length, :pooled]
    for query, query_weight in bilinear_taps(reference, length):
        for key, key_weight in bilinear_taps(len(centres), pooled):
            lookup[queries, keys, index[np.ix_(query, key)]] += np.outer(query_weight, key_weight)
    return _pooling(length, pooled), offsets, lookup


def _pooling(length: int, pooled: int) -> np.ndarray:
    bins, positions = np.ogrid[:pooled, :length]
    inside = (positions >= bins * length // pooled) & (positions < -(-(bins + 1) * length // pooled))
    return inside / inside.sum(1, keepdims=True)


def check_reference_size(size: Size, smallest_side: int) -> None:
    """A smaller one would have no pooled token."""
    if min(size) < smallest_side:
        raise InputError(
            f"The crop {format_size(size)} is too small for this model. Use {smallest_side} or more a side."
        )
