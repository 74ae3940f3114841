"""Depth-guided attention for CUDA, forward and backward: the window and the pooled keys in one online softmax.

A program takes `QUERIES` tokens of one head of one image. `Operands` gives the arrays' shapes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dformerpp.ops.kernels.operands import Operands

CHANNELS, PADDED_CHANNELS, CELLS = tl.constexpr(24), tl.constexpr(32), tl.constexpr(9)
QUERIES, KEYS = tl.constexpr(64), tl.constexpr(32)
NEVER = tl.constexpr(-1e30)


@triton.jit
def _channels(tokens, live):
    """The offsets of some tokens' channels, and which of them exist."""
    channel = tl.arange(0, PADDED_CHANNELS)[None, :]
    return tokens[:, None] * CHANNELS + channel, live[:, None] & (channel < CHANNELS)


@triton.jit
def _read(array, tokens, live):
    offsets, exist = _channels(tokens, live)
    return tl.load(array + offsets, exist, 0.0)


@triton.jit
def _add(array, tokens, live, amounts):
    offsets, exist = _channels(tokens, live)
    tl.atomic_add(array + offsets, amounts, exist, sem="relaxed")


@triton.jit
def _queries(rows, columns, heads):
    """This program's image and head, and its tokens with their rows and columns."""
    tiles = tl.cdiv(rows * columns, QUERIES)
    unit, place = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * QUERIES + tl.arange(0, QUERIES)
    image, head = unit // heads, unit % heads
    return image, head, (image * rows * columns + place) * heads + head, place // columns, place % columns


@triton.jit
def _neighbours(cell, tokens, y, x, rows, columns, heads):
    down, right = cell // 3 - 1, cell % 3 - 1
    inside = (y < rows) & (y + down >= 0) & (y + down < rows) & (x + right >= 0) & (x + right < columns)
    return tokens + (down * columns + right) * heads, inside


@triton.jit
def _tap(tap, tap_rows, tap_weights, head, y, x, numbers, pairs, key_rows, key_columns, offsets, padded, TAPS):
    """Where one term of each pair's bias lies in `by_column`, and its weight."""
    at = (y[:, None] * key_rows + (numbers // key_columns)[None, :]) * TAPS + tap
    row = head * offsets + tl.load(tap_rows + at, pairs, 0)
    places = (row * key_columns + (numbers % key_columns)[None, :]) * padded + x[:, None]
    return places, tl.load(tap_weights + at, pairs, 0.0)


@triton.jit
def _pooled_scores(
    queries, keys, by_column, tap_rows, tap_weights, head, y, x, numbers, pairs,
    key_rows, key_columns, offsets, padded, TAPS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
    for tap in tl.static_range(TAPS):
        places, weights = _tap(
            tap, tap_rows, tap_weights, head, y, x, numbers, pairs, key_rows, key_columns, offsets, padded, TAPS
        )
        scores += weights * tl.load(by_column + places, pairs, 0.0)
    return tl.where(pairs, scores, NEVER)


@triton.jit
def forward_kernel(
    query, key, value, pooled_key, pooled_value, window_bias, extra, by_column, tap_rows, tap_weights,
    output, log_sums,
    rows, columns, heads, key_rows, key_columns, offsets, padded, TAPS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    image, head, tokens, y, x = _queries(rows, columns, heads)
    live, count = y < rows, key_rows * key_columns
    queries = _read(query, tokens, live)
    highest, weight_sum = tl.full([QUERIES], NEVER, tl.float32), tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, PADDED_CHANNELS], tl.float32)
    after_softmax = tl.zeros([QUERIES, PADDED_CHANNELS], tl.float32)

    for start in range(0, count, KEYS):
        numbers = start + tl.arange(0, KEYS)
        pooled, real = (image * heads + head) * count + numbers, numbers < count
        scores = _pooled_scores(
            queries, _read(pooled_key, pooled, real), by_column, tap_rows, tap_weights, head, y, x, numbers,
            live[:, None] & real[None, :], key_rows, key_columns, offsets, padded, TAPS, PRECISION,
        )  # fmt: skip
        raised = tl.maximum(highest, tl.max(scores, 1))
        fade, weights = tl.exp(highest - raised), tl.exp(scores - raised[:, None])
        values = _read(pooled_value, pooled, real)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(values.dtype), values, input_precision=PRECISION)
        highest, weight_sum = raised, weight_sum * fade + tl.sum(weights, 1)

    for cell in range(CELLS):
        near, inside = _neighbours(cell, tokens, y, x, rows, columns, heads)
        score = tl.sum(queries.to(tl.float32) * _read(key, near, inside), 1) + tl.load(
            window_bias + head * CELLS + cell
        )
        score = tl.where(inside, score, NEVER)
        raised = tl.maximum(highest, score)
        fade, weight = tl.exp(highest - raised), tl.exp(score - raised)
        nearby = _read(value, near, inside).to(tl.float32)
        mixed = mixed * fade[:, None] + weight[:, None] * nearby
        after_softmax += tl.load(extra + tokens * CELLS + cell, live, 0.0)[:, None] * nearby
        highest, weight_sum = raised, weight_sum * fade + weight

    places, exist = _channels(tokens, live)
    tl.store(output + places, mixed / weight_sum[:, None] + after_softmax, exist)
    tl.store(log_sums + tokens, highest + tl.log(weight_sum), live)


@triton.jit
def backward_kernel(
    query, key, value, pooled_key, pooled_value, window_bias, extra, by_column, tap_rows, tap_weights,
    output, log_sums, d_output, d_query, d_key, d_value, d_pooled_key, d_pooled_value, d_window, d_extra, d_bias,
    rows, columns, heads, key_rows, key_columns, offsets, padded, TAPS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    image, head, tokens, y, x = _queries(rows, columns, heads)
    live, count = y < rows, key_rows * key_columns
    queries, d_outputs = _read(query, tokens, live), _read(d_output, tokens, live)
    log_sum = tl.load(log_sums + tokens, live, 0.0)

    # The softmax's mean of the weights' gradients: that of the output, less what was added after the softmax.
    mean = tl.sum(d_outputs * _read(output, tokens, live), 1)
    for cell in range(CELLS):
        near, inside = _neighbours(cell, tokens, y, x, rows, columns, heads)
        mean -= tl.load(extra + tokens * CELLS + cell, live, 0.0) * tl.sum(d_outputs * _read(value, near, inside), 1)

    d_queries = tl.zeros([QUERIES, PADDED_CHANNELS], tl.float32)
    for cell in range(CELLS):
        near, inside = _neighbours(cell, tokens, y, x, rows, columns, heads)
        nearby, at = _read(key, near, inside).to(tl.float32), tokens * CELLS + cell
        score = tl.sum(queries * nearby, 1) + tl.load(window_bias + head * CELLS + cell)
        weight = tl.exp(tl.where(inside, score, NEVER) - log_sum)
        d_weight = tl.sum(d_outputs * _read(value, near, inside), 1)
        d_score = weight * (d_weight - mean)
        tl.store(d_extra + at, d_weight, live)
        tl.store(d_window + at, d_score, live)
        _add(d_value, near, inside, (weight + tl.load(extra + at, live, 0.0))[:, None] * d_outputs)
        _add(d_key, near, inside, d_score[:, None] * queries)
        d_queries += d_score[:, None] * nearby

    rounded = d_outputs.to(queries.dtype)
    for start in range(0, count, KEYS):
        numbers = start + tl.arange(0, KEYS)
        pooled, real = (image * heads + head) * count + numbers, numbers < count
        keys, pairs = _read(pooled_key, pooled, real), live[:, None] & real[None, :]
        scores = _pooled_scores(
            queries, keys, by_column, tap_rows, tap_weights, head, y, x, numbers, pairs,
            key_rows, key_columns, offsets, padded, TAPS, PRECISION,
        )  # fmt: skip
        weights = tl.exp(scores - log_sum[:, None])
        d_weights = tl.dot(rounded, tl.trans(_read(pooled_value, pooled, real)), input_precision=PRECISION)
        d_scores = weights * (d_weights - mean[:, None])
        factors = d_scores.to(keys.dtype)
        d_queries += tl.dot(factors, keys, input_precision=PRECISION)
        _add(d_pooled_key, pooled, real, tl.dot(tl.trans(factors), queries, input_precision=PRECISION))
        _add(d_pooled_value, pooled, real, tl.dot(tl.trans(weights.to(keys.dtype)), rounded, input_precision=PRECISION))
        own_bias = d_bias + image * heads * offsets * key_columns * padded
        for tap in tl.static_range(TAPS):
            where, shares = _tap(
                tap, tap_rows, tap_weights, head, y, x, numbers, pairs, key_rows, key_columns, offsets, padded, TAPS
            )
            tl.atomic_add(own_bias + where, shares * d_scores, pairs & (shares != 0), sem="relaxed")

    places, exist = _channels(tokens, live)
    tl.store(d_query + places, d_queries, exist)


def _launch(kernel: Any, operands: Operands, *results: Tensor) -> None:
    batch, rows, columns, heads, key_rows, key_columns, offsets, taps, padded = operands.sizes()
    programs = batch * heads * triton.cdiv(rows * columns, QUERIES.value)
    precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    with torch.cuda.device_of(operands.query):
        kernel[(programs,)](
            *operands, *results, rows, columns, heads, key_rows, key_columns, offsets, padded, taps, precision
        )


def forward(operands: Operands, output: Tensor, log_sums: Tensor) -> None:
    _launch(forward_kernel, operands, output, log_sums)


def backward(operands: Operands, *results: Tensor) -> None:
    _launch(backward_kernel, operands, *results)
