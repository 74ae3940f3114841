"""Depth-guided attention for the CPU, forward and backward, in one pass over each.

Sixteen queries of a row share a vector, so the pooled keys need no sum across lanes. The window has few keys, and
there a vector holds one token's channels. Every array is flat; `Operands` gives their shapes.
"""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from dformerpp.ops.lanes import (
    add_outer,
    add_to,
    combine,
    exp,
    full,
    load,
    load_tile,
    maximum,
    store,
    store_tile,
    total,
)
from dformerpp.ops.operands import Operands

LANES, CHANNELS, CELLS = 16, 24, 9
TILE, REST = LANES * CHANNELS, CHANNELS - LANES
NEVER = -1e30  # the score of a cell outside the map

_inlined = numba.njit(inline="always")
_one_launch_at_a_time = threading.Lock()  # not all of Numba's thread pools take two


def _kernel(function: Callable[..., None], **options: bool) -> Any:
    """Numba's cache watches this file alone: after a change to lanes.py, touch this one."""
    compile_with = partial(numba.njit, function, nogil=True, error_model="numpy", **options)
    try:
        return compile_with(cache=True)
    except RuntimeError:  # no folder may be written to
        return compile_with()


@_inlined
def _transposed(tokens: Any, first: int, step: int, live: int, scratch: Any) -> Any:
    """The channels of `live` tokens as a tile with a lane for each token."""
    for channel in range(CHANNELS):
        store(scratch, channel * LANES, full(0, LANES))
    for lane in range(live):
        for channel in range(CHANNELS):
            scratch[np.uintp(channel * LANES + lane)] = tokens[np.uintp(first + lane * step + channel)]
    return load_tile(scratch, 0, CHANNELS, LANES)


@_inlined
def _column(scratch: Any, lane: int) -> Any:
    """One token's channels out of a stored tile."""
    for channel in range(CHANNELS):
        scratch[np.uintp(TILE + channel)] = scratch[np.uintp(channel * LANES + lane)]
    return load(scratch, TILE, CHANNELS)


@_kernel
def _score(operands: Any, sizes: Any, image: int, head: int, y: int, x: int, scores: Any, scratch: Any) -> None:
    """Fills `scores` with a vector for each cell of the window, then for each pooled key."""
    query, key, _, pooled_key, _, window_bias, _, by_column, tap_rows, tap_weights = operands
    _, rows, columns, heads, key_rows, key_columns, offsets, taps, padded = sizes
    token, live = ((image * rows + y) * columns + x) * heads + head, min(LANES, columns - x)
    for cell in range(CELLS):
        store(scores, cell * LANES, full(NEVER, LANES))
        down, right = cell // 3 - 1, cell % 3 - 1
        if 0 <= y + down < rows:
            for lane in range(max(0, -x - right), min(live, columns - x - right)):
                here = (token + lane * heads) * CHANNELS
                there = here + (down * columns + right) * heads * CHANNELS
                product = total(load(query, here, CHANNELS) * load(key, there, CHANNELS))
                scores[np.uintp(cell * LANES + lane)] = product + window_bias[np.uintp(head * CELLS + cell)]

    queries = _transposed(query, token * CHANNELS, heads * CHANNELS, live, scratch)
    keys = key_rows * key_columns
    for number in range(keys):
        at = ((image * heads + head) * keys + number) * CHANNELS
        store(scores, (CELLS + number) * LANES, combine(queries, pooled_key, at))
    for key_row in range(key_rows):
        for tap in range((y * key_rows + key_row) * taps, (y * key_rows + key_row + 1) * taps):
            at, weight = (head * offsets + tap_rows[tap]) * key_columns * padded + x, tap_weights[tap]
            for key_column in range(key_columns if weight else 0):
                bias = load(by_column, at + key_column * padded, LANES) * weight
                add_to(scores, (CELLS + key_row * key_columns + key_column) * LANES, bias)


@_kernel
def _forward(start: int, stop: int, operands: Any, sizes: Any, results: Any) -> None:
    """Each unit of work is one row of one head of one image."""
    _, _, value, _, pooled_value, _, extra, _, _, _ = operands
    _, rows, columns, heads, key_rows, key_columns, _, _, _ = sizes
    output, log_sums = results
    keys = key_rows * key_columns
    scores, scratch = np.empty((CELLS + keys) * LANES, np.float32), np.empty(TILE + CHANNELS, np.float32)
    zeros, sums = np.zeros(TILE, np.float32), np.empty(2 * LANES, np.float32)
    for unit in range(start, stop):
        image, head, y = unit // rows // heads, unit // rows % heads, unit % rows
        for x in range(0, columns, LANES):
            _score(operands, sizes, image, head, y, x, scores, scratch)
            highest, weight_sum = full(NEVER, LANES), full(0, LANES)
            for number in range(CELLS + keys):
                highest = maximum(highest, load(scores, number * LANES, LANES))
            for number in range(CELLS + keys):
                weights = exp(load(scores, number * LANES, LANES) - highest)
                store(scores, number * LANES, weights)
                weight_sum = weight_sum + weights
            mixed = load_tile(zeros, 0, CHANNELS, LANES)
            for number in range(keys):
                at = ((image * heads + head) * keys + number) * CHANNELS
                mixed = add_outer(mixed, load(scores, (CELLS + number) * LANES, LANES), pooled_value, at)
            store_tile(scratch, 0, mixed)
            store(sums, 0, weight_sum)
            store(sums, LANES, highest)

            for lane in range(min(LANES, columns - x)):
                token, share = ((image * rows + y) * columns + x + lane) * heads + head, np.float32(1) / sums[lane]
                result = _column(scratch, lane) * share
                for cell in range(CELLS):
                    down, right = cell // 3 - 1, cell % 3 - 1
                    if 0 <= y + down < rows and 0 <= x + lane + right < columns:
                        weight = scores[np.uintp(cell * LANES + lane)] * share + extra[np.uintp(token * CELLS + cell)]
                        there = (token + (down * columns + right) * heads) * CHANNELS
                        result = result + load(value, there, CHANNELS) * weight
                store(output, token * CHANNELS, result)
                log_sums[token] = math.log(sums[lane]) + sums[LANES + lane]


@_kernel
def _backward(start: int, stop: int, operands: Any, sizes: Any, results: Any) -> None:
    """Each unit of work is one head of one image, so no two add to the same gradient."""
    query, key, value, pooled_key, pooled_value, _, extra, by_column, tap_rows, tap_weights = operands
    _, rows, columns, heads, key_rows, key_columns, offsets, taps, padded = sizes
    output, log_sums, d_output, d_query, d_key, d_value, d_pooled_key, d_pooled_value, d_window, d_extra, d_bias = (
        results
    )
    keys = key_rows * key_columns
    weights, d_scores = np.empty((CELLS + keys) * LANES, np.float32), np.empty(keys * LANES, np.float32)
    scratch, zeros = np.empty(TILE + CHANNELS, np.float32), np.zeros(TILE, np.float32)
    per_lane = np.empty(LANES, np.float32)
    for unit in range(start, stop):
        image, head, first_key = unit // heads, unit % heads, unit * keys * CHANNELS
        for y in range(rows):
            for x in range(0, columns, LANES):
                first, live = ((image * rows + y) * columns + x) * heads + head, min(LANES, columns - x)
                _score(operands, sizes, image, head, y, x, weights, scratch)
                for lane in range(LANES):
                    per_lane[lane] = log_sums[first + lane * heads] if lane < live else -NEVER
                for number in range(CELLS + keys):
                    store(weights, number * LANES, exp(load(weights, number * LANES, LANES) - load(per_lane, 0, LANES)))

                # The window. `per_lane` becomes the softmax's mean of the weights' gradients.
                store(per_lane, 0, full(0, LANES))
                for lane in range(live):
                    token = first + lane * heads
                    here, d_here = load(query, token * CHANNELS, CHANNELS), load(d_output, token * CHANNELS, CHANNELS)
                    mean = total(d_here * load(output, token * CHANNELS, CHANNELS))
                    for cell in range(CELLS):
                        down, right, at = cell // 3 - 1, cell % 3 - 1, np.uintp(token * CELLS + cell)
                        if 0 <= y + down < rows and 0 <= x + lane + right < columns:
                            there = (token + (down * columns + right) * heads) * CHANNELS
                            d_extra[at] = total(d_here * load(value, there, CHANNELS))
                            mean -= extra[at] * d_extra[at]
                    per_lane[lane], d_own = mean, full(0, CHANNELS)
                    for cell in range(CELLS):
                        down, right, at = cell // 3 - 1, cell % 3 - 1, np.uintp(token * CELLS + cell)
                        if 0 <= y + down < rows and 0 <= x + lane + right < columns:
                            there, weight = (
                                (token + (down * columns + right) * heads) * CHANNELS,
                                weights[cell * LANES + lane],
                            )
                            d_window[at] = d_score = weight * (d_extra[at] - mean)
                            add_to(d_value, there, d_here * (weight + extra[at]))
                            add_to(d_key, there, here * d_score)
                            d_own = d_own + load(key, there, CHANNELS) * d_score
                    store(d_query, token * CHANNELS, d_own)

                # The pooled keys.
                d_outputs = _transposed(d_output, first * CHANNELS, heads * CHANNELS, live, scratch)
                for number in range(keys):
                    d_weights = combine(d_outputs, pooled_value, first_key + number * CHANNELS) - load(
                        per_lane, 0, LANES
                    )
                    store(d_scores, number * LANES, d_weights * load(weights, (CELLS + number) * LANES, LANES))
                d_queries = load_tile(zeros, 0, CHANNELS, LANES)
                for number in range(keys):
                    d_score_lanes = load(d_scores, number * LANES, LANES)
                    d_queries = add_outer(d_queries, d_score_lanes, pooled_key, first_key + number * CHANNELS)
                store_tile(scratch, 0, d_queries)
                for lane in range(live):
                    add_to(d_query, (first + lane * heads) * CHANNELS, _column(scratch, lane))
                _add_products(query, first, heads, live, d_scores, 0, keys, d_pooled_key, first_key, scratch)
                _add_products(d_output, first, heads, live, weights, CELLS, keys, d_pooled_value, first_key, scratch)
                for key_row in range(key_rows):
                    for tap in range((y * key_rows + key_row) * taps, (y * key_rows + key_row + 1) * taps):
                        place = image * len(by_column) + (head * offsets + tap_rows[tap]) * key_columns * padded + x
                        for key_column in range(key_columns if tap_weights[tap] else 0):
                            d_score_lanes = load(d_scores, (key_row * key_columns + key_column) * LANES, LANES)
                            add_to(d_bias, place + key_column * padded, d_score_lanes * tap_weights[tap])


@_kernel
def _add_products(
    tokens: Any, first: int, heads: int, live: int, factors: Any, skip: int, keys: int, sums: Any, at: int, scratch: Any
) -> None:
    """Adds to each key's channels in `sums` those of the `live` tokens, times that key's vector of `factors`."""
    for lane in range(LANES):  # in two parts, each of which fits a register
        channels = (first + min(lane, live - 1) * heads) * CHANNELS
        store(scratch, lane * LANES, load(tokens, channels, LANES) * (lane < live))
        store(scratch, LANES * LANES + lane * REST, load(tokens, channels + LANES, REST) * (lane < live))
    wide = load_tile(scratch, 0, LANES, LANES)
    for number in range(keys):
        add_to(sums, at + number * CHANNELS, combine(wide, factors, (skip + number) * LANES))
    narrow = load_tile(scratch, LANES * LANES, LANES, REST)
    for number in range(keys):
        add_to(sums, at + number * CHANNELS + LANES, combine(narrow, factors, (skip + number) * LANES))


@partial(_kernel, parallel=True)
def _forward_in_parts(parts: int, units: int, operands: Any, sizes: Any, results: Any) -> None:
    for part in numba.prange(parts):
        _forward(part * units // parts, (part + 1) * units // parts, operands, sizes, results)


@partial(_kernel, parallel=True)
def _backward_in_parts(parts: int, units: int, operands: Any, sizes: Any, results: Any) -> None:
    for part in numba.prange(parts):
        _backward(part * units // parts, (part + 1) * units // parts, operands, sizes, results)


def _launch(
    kernel: Callable[..., None], in_parts: Callable[..., None], units: int, operands: Operands, *results: Tensor
) -> None:
    inputs, outputs = (tuple(each.detach().view(-1).numpy() for each in group) for group in (operands, results))
    threads = torch.get_num_threads()
    if threads == 1:
        kernel(0, units, inputs, operands.sizes(), outputs)
        return
    with _one_launch_at_a_time:
        numba.set_num_threads(parts := min(threads, numba.config.NUMBA_NUM_THREADS))
        in_parts(parts, units, inputs, operands.sizes(), outputs)
    if torch.get_num_threads() != threads:  # Numba's first launch resets the count that both libraries share
        torch.set_num_threads(threads)


def forward(operands: Operands, output: Tensor, log_sums: Tensor) -> None:
    batch, rows, _, heads, _ = output.shape
    _launch(_forward, _forward_in_parts, batch * heads * rows, operands, output, log_sums)


def backward(operands: Operands, *results: Tensor) -> None:
    batch, _, _, heads, _ = operands.query.shape
    _launch(_backward, _backward_in_parts, batch * heads, operands, *results)
