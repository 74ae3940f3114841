"""`guided_query` and `key_and_value` for the CPU, each in one pass. A vector holds the channels of one head."""

import math
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dformerpp.ops.kernels.numba.lanes import add_to, combine, dots, load, load_tile, store, total
from dformerpp.ops.kernels.numba.launching import inlined, kernel, launch
from dformerpp.ops.kernels.operands import CELLS, CHANNELS, SHORTEST


@inlined
def _unit(vector: Any) -> Any:
    """The vector at unit length, and the inverse of its length."""
    inverse = np.float32(1) / max(np.float32(math.sqrt(total(vector * vector))), np.float32(SHORTEST))
    return vector * inverse, inverse


@inlined
def _before_unit(gradient: Any, unit: Any, inverse: float) -> Any:
    return (gradient - unit * total(gradient * unit)) * inverse


@kernel
def _query_forward(start: int, stop: int, operands: Any, sizes: Any, results: Any) -> None:
    """Each unit of work is one row of one image."""
    rgb, depth, rgb_temperature, depth_temperature, shift, tokens, offset, log_keys = operands
    (rows, columns, heads), (query, extra) = sizes, results
    for pixel in range(start * columns, stop * columns):
        scale = log_keys[pixel % (rows * columns)]
        for head in range(heads):
            token = pixel * heads + head
            first, _ = _unit(load(rgb, token * CHANNELS, CHANNELS))
            second, _ = _unit(load(depth, token * CHANNELS, CHANNELS))
            mixed = first * rgb_temperature[head] + second * depth_temperature[head]
            store(query, token * CHANNELS, (mixed + load(shift, head * CHANNELS, CHANNELS)) * scale)
            products = dots(load_tile(tokens, head * CELLS * CHANNELS, CELLS, CHANNELS), first)
            store(extra, token * CELLS, products + load(offset, head * CELLS, CELLS))


@kernel
def _query_backward(start: int, stop: int, operands: Any, sizes: Any, results: Any) -> None:
    """Each unit of work is one row of one image, and has its own sums for the parameters."""
    rgb, depth, rgb_temperature, depth_temperature, _, tokens, _, log_keys, d_query, d_extra = operands
    rows, columns, heads = sizes
    d_rgb, d_depth, d_rgb_temperature, d_depth_temperature, d_shift, d_tokens, d_offset = results
    for pixel in range(start * columns, stop * columns):
        scale, first_sum = log_keys[pixel % (rows * columns)], pixel // columns * heads
        for head in range(heads):
            token, sums = pixel * heads + head, first_sum + head
            first, first_inverse = _unit(load(rgb, token * CHANNELS, CHANNELS))
            second, second_inverse = _unit(load(depth, token * CHANNELS, CHANNELS))
            d_mixed = load(d_query, token * CHANNELS, CHANNELS) * scale
            from_extra = combine(load_tile(tokens, head * CELLS * CHANNELS, CELLS, CHANNELS), d_extra, token * CELLS)
            d_first, d_second = d_mixed * rgb_temperature[head] + from_extra, d_mixed * depth_temperature[head]
            store(d_rgb, token * CHANNELS, _before_unit(d_first, first, first_inverse))
            store(d_depth, token * CHANNELS, _before_unit(d_second, second, second_inverse))
            add_to(d_rgb_temperature, sums * CHANNELS, d_mixed * first)
            add_to(d_depth_temperature, sums * CHANNELS, d_mixed * second)
            add_to(d_shift, sums * CHANNELS, d_mixed)
            add_to(d_offset, sums * CELLS, load(d_extra, token * CELLS, CELLS))
            for cell in range(CELLS):
                add_to(d_tokens, (sums * CELLS + cell) * CHANNELS, first * d_extra[np.uintp(token * CELLS + cell)])


@kernel
def _key_forward(start: int, stop: int, operands: Any, sizes: Any, results: Any) -> None:
    """Each unit of work is one place on the map."""
    (joint,), (heads,), (key, value, inverses) = operands, sizes, results
    for pixel in range(start, stop):
        for token in range(pixel * heads, (pixel + 1) * heads):
            at = (token + pixel * heads) * CHANNELS
            unit, inverses[token] = _unit(load(joint, at, CHANNELS))
            store(key, token * CHANNELS, unit)
            store(value, token * CHANNELS, load(joint, at + heads * CHANNELS, CHANNELS))


@kernel
def _key_backward(start: int, stop: int, operands: Any, sizes: Any, results: Any) -> None:
    (key, inverses, d_key, d_value), (heads,), (d_joint,) = operands, sizes, results
    for pixel in range(start, stop):
        for token in range(pixel * heads, (pixel + 1) * heads):
            at, unit = (token + pixel * heads) * CHANNELS, load(key, token * CHANNELS, CHANNELS)
            store(d_joint, at, _before_unit(load(d_key, token * CHANNELS, CHANNELS), unit, inverses[token]))
            store(d_joint, at + heads * CHANNELS, load(d_value, token * CHANNELS, CHANNELS))


@partial(kernel, parallel=True)
def _query_forward_in_parts(parts: int, units: int, operands: Any, sizes: Any, results: Any) -> None:
    for part in numba.prange(parts):
        _query_forward(part * units // parts, (part + 1) * units // parts, operands, sizes, results)


@partial(kernel, parallel=True)
def _query_backward_in_parts(parts: int, units: int, operands: Any, sizes: Any, results: Any) -> None:
    for part in numba.prange(parts):
        _query_backward(part * units // parts, (part + 1) * units // parts, operands, sizes, results)


@partial(kernel, parallel=True)
def _key_forward_in_parts(parts: int, units: int, operands: Any, sizes: Any, results: Any) -> None:
    for part in numba.prange(parts):
        _key_forward(part * units // parts, (part + 1) * units // parts, operands, sizes, results)


@partial(kernel, parallel=True)
def _key_backward_in_parts(parts: int, units: int, operands: Any, sizes: Any, results: Any) -> None:
    for part in numba.prange(parts):
        _key_backward(part * units // parts, (part + 1) * units // parts, operands, sizes, results)


class GuidedQuery(torch.autograd.Function):
    """query = (unit(rgb) x its temperature + unit(depth) x its temperature + shift) x log_keys."""

    @staticmethod
    def forward(ctx: Any, *operands: Tensor) -> tuple[Tensor, Tensor]:
        rgb = operands[0]
        batch, rows, columns, heads, _ = rgb.shape
        results = torch.empty_like(rgb), rgb.new_empty(batch, rows, columns, heads, CELLS)
        launch(_query_forward, _query_forward_in_parts, batch * rows, operands, (rows, columns, heads), results)
        ctx.save_for_backward(*operands)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rgb, depth, _, _, shift, tokens, offset, _ = saved = ctx.saved_tensors
        batch, rows, columns, heads, _ = rgb.shape
        maps = torch.empty_like(rgb), torch.empty_like(depth)
        by_row = [rgb.new_zeros(batch * rows, *like.shape) for like in (shift, shift, shift, tokens, offset)]
        operands, sizes = (*saved, *(each.contiguous() for each in grads)), (rows, columns, heads)
        launch(_query_backward, _query_backward_in_parts, batch * rows, operands, sizes, (*maps, *by_row))
        sums = [each.sum(0) for each in by_row]
        return *maps, *(each.sum(1, keepdim=True) for each in sums[:2]), *sums[2:], None


class KeyAndValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joint: Tensor) -> tuple[Tensor, Tensor]:
        places, heads = joint.shape[:3], joint.shape[3] // 2
        key, value = (joint.new_empty(*places, heads, CHANNELS) for _ in range(2))
        inverses = joint.new_empty(*places, heads)
        launch(_key_forward, _key_forward_in_parts, places.numel(), [joint], (heads,), (key, value, inverses))
        ctx.save_for_backward(key, inverses)
        return key, value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        key, inverses = ctx.saved_tensors
        places, heads = key.shape[:3], key.shape[3]
        operands, d_joint = (
            (key, inverses, *(each.contiguous() for each in grads)),
            key.new_empty(*places, 2 * heads, CHANNELS),
        )
        launch(_key_backward, _key_backward_in_parts, places.numel(), operands, (heads,), [d_joint])
        return d_joint
