"""Depth-guided attention for the CPU, forward and backward, in one pass over each.

Sixteen queries of a row share a vector, so the pooled keys need no sum across lanes. The window has few keys, and
there a vector holds one token's channels. Every array is flat; `Operands` gives their shapes.
"""

import math
from functools import partial
from typing import Any

import numba
import numpy as np
from torch import Tensor

from dformerpp.ops.kernels.numba.lanes import (
    LANES,
    add_outer,
    add_to,
    combine,
    dots,
    exp,
    full,
    load,
    load_spaced,
    load_tile,
    maximum,
    store,
    store_tile,
    total,
    transposed,
)
from dformerpp.ops.kernels.numba.launching import aligned, kernel, launch
from dformerpp.ops.kernels.operands import CELLS, CHANNELS, Operands

TILE, REST = LANES * CHANNELS, CHANNELS - LANES
NEVER = -1e30  # the score of a cell outside the map


@kernel
def _score(operands: Any, sizes: Any, image: int, head: int, y: int, x: int, scores: Any) -> None:
    """Fills `scores` with a vector for each cell of the window, then for each pooled key."""
    query, key, _, pooled_key, _, window_bias, _, by_column, tap_rows, tap_weights = operands
    _, rows, columns, heads, key_rows, key_columns, offsets, taps, padded = sizes
    here, step = (((image * rows + y) * columns + x) * heads + head) * CHANNELS, heads * CHANNELS
    by_token = load_spaced(query, here, step, 0, columns - x - 1, CHANNELS)
    for cell in range(CELLS):
        down, right = cell // 3 - 1, cell % 3 - 1
        first, last = -x - right, columns - 1 - x - right  # the lanes whose neighbour lies in the map
        if not 0 <= y + down < rows:
            store(scores, cell * LANES, full(NEVER, LANES))
            continue
        neighbours = load_spaced(key, here + (down * columns + right) * step, step, first, last, CHANNELS)
        store(scores, cell * LANES, dots(by_token, neighbours) + window_bias[np.uintp(head * CELLS + cell)])
        for lane in first - 1, last + 1:
            if 0 <= lane < LANES:
                scores[np.uintp(cell * LANES + lane)] = NEVER

    queries = transposed(by_token)
    for key_row in range(key_rows):
        first_key, first_tap = key_row * key_columns, (y * key_rows + key_row) * taps
        keys_at = ((image * heads + head) * key_rows * key_columns + first_key) * CHANNELS
        for tap in range(first_tap, first_tap + taps):
            at, weight = (head * offsets + tap_rows[tap]) * key_columns * padded + x, tap_weights[tap]
            if tap == first_tap:  # the products hide the wait for the bias
                for column in range(key_columns):
                    bias = load(by_column, at + column * padded, LANES) * weight
                    product = combine(queries, pooled_key, keys_at + column * CHANNELS)
                    store(scores, (CELLS + first_key + column) * LANES, product + bias)
            elif weight:
                for column in range(key_columns):
                    bias = load(by_column, at + column * padded, LANES) * weight
                    add_to(scores, (CELLS + first_key + column) * LANES, bias)


@kernel
def _forward(start: int, stop: int, operands: Any, sizes: Any, results: Any) -> None:
    """Each unit of work is one row of one head of one image."""
    _, _, value, _, pooled_value, _, extra, _, _, _ = operands
    _, rows, columns, heads, key_rows, key_columns, _, _, _ = sizes
    output, log_sums = results
    keys = key_rows * key_columns
    scores, scratch = aligned((CELLS + keys) * LANES), aligned(TILE)
    zeros, sums = np.zeros(TILE, np.float32), np.empty(2 * LANES, np.float32)
    for unit in range(start, stop):
        image, y, head = unit // heads // rows, unit // heads % rows, unit % heads
        for x in range(0, columns, LANES):
            _score(operands, sizes, image, head, y, x, scores)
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
            store_tile(scratch, 0, transposed(mixed))
            store(sums, 0, weight_sum)
            store(sums, LANES, highest)

            for lane in range(min(LANES, columns - x)):
                token, share = ((image * rows + y) * columns + x + lane) * heads + head, np.float32(1) / sums[lane]
                result = load(scratch, lane * CHANNELS, CHANNELS) * share
                for cell in range(CELLS):
                    down, right = cell // 3 - 1, cell % 3 - 1
                    if 0 <= y + down < rows and 0 <= x + lane + right < columns:
                        weight = scores[np.uintp(cell * LANES + lane)] * share + extra[np.uintp(token * CELLS + cell)]
                        there = (token + (down * columns + right) * heads) * CHANNELS
                        result = result + load(value, there, CHANNELS) * weight
                store(output, token * CHANNELS, result)
                log_sums[token] = math.log(sums[lane]) + sums[LANES + lane]


@kernel
def _backward(start: int, stop: int, operands: Any, sizes: Any, results: Any) -> None:
    """Each unit of work is one head of one image, so no two add to the same gradient."""
    query, key, value, pooled_key, pooled_value, _, extra, by_column, tap_rows, tap_weights = operands
    _, rows, columns, heads, key_rows, key_columns, offsets, taps, padded = sizes
    output, log_sums, d_output, d_query, d_key, d_value, d_pooled_key, d_pooled_value, d_window, d_extra, d_bias = (
        results
    )
    keys = key_rows * key_columns
    weights, d_scores = aligned((CELLS + keys) * LANES), aligned(keys * LANES)
    scratch, zeros = aligned(TILE), np.zeros(TILE, np.float32)
    per_lane = np.empty(LANES, np.float32)
    for unit in range(start, stop):
        image, head, first_key = unit // heads, unit % heads, unit * keys * CHANNELS
        for y in range(rows):
            for x in range(0, columns, LANES):
                first, live = ((image * rows + y) * columns + x) * heads + head, min(LANES, columns - x)
                _score(operands, sizes, image, head, y, x, weights)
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
                            there = (token + (down * columns + right) * heads) * CHANNELS
                            weight = weights[cell * LANES + lane]
                            d_window[at] = d_score = weight * (d_extra[at] - mean)
                            add_to(d_value, there, d_here * (weight + extra[at]))
                            add_to(d_key, there, here * d_score)
                            d_own = d_own + load(key, there, CHANNELS) * d_score
                    store(d_query, token * CHANNELS, d_own)

                # The pooled keys.
                d_outputs = transposed(load_spaced(d_output, first * CHANNELS, heads * CHANNELS, 0, live - 1, CHANNELS))
                for number in range(keys):
                    d_weights = combine(d_outputs, pooled_value, first_key + number * CHANNELS)
                    d_weights = d_weights - load(per_lane, 0, LANES)
                    store(d_scores, number * LANES, d_weights * load(weights, (CELLS + number) * LANES, LANES))
                d_queries = load_tile(zeros, 0, CHANNELS, LANES)
                for number in range(keys):
                    d_score_lanes = load(d_scores, number * LANES, LANES)
                    d_queries = add_outer(d_queries, d_score_lanes, pooled_key, first_key + number * CHANNELS)
                store_tile(scratch, 0, transposed(d_queries))
                for lane in range(live):
                    add_to(d_query, (first + lane * heads) * CHANNELS, load(scratch, lane * CHANNELS, CHANNELS))
                _add_products(query, first, heads, live, d_scores, 0, keys, d_pooled_key, first_key, scratch)
                _add_products(d_output, first, heads, live, weights, CELLS, keys, d_pooled_value, first_key, scratch)
                for key_row in range(key_rows):
                    for tap in range((y * key_rows + key_row) * taps, (y * key_rows + key_row + 1) * taps):
                        place = image * len(by_column) + (head * offsets + tap_rows[tap]) * key_columns * padded + x
                        for key_column in range(key_columns if tap_weights[tap] else 0):
                            d_score_lanes = load(d_scores, (key_row * key_columns + key_column) * LANES, LANES)
                            add_to(d_bias, place + key_column * padded, d_score_lanes * tap_weights[tap])


@kernel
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


@partial(kernel, parallel=True)
def _forward_in_parts(parts: int, units: int, operands: Any, sizes: Any, results: Any) -> None:
    for part in numba.prange(parts):
        _forward(part * units // parts, (part + 1) * units // parts, operands, sizes, results)


@partial(kernel, parallel=True)
def _backward_in_parts(parts: int, units: int, operands: Any, sizes: Any, results: Any) -> None:
    for part in numba.prange(parts):
        _backward(part * units // parts, (part + 1) * units // parts, operands, sizes, results)


def forward(operands: Operands, output: Tensor, log_sums: Tensor) -> None:
    batch, rows, _, heads, _ = output.shape
    launch(_forward, _forward_in_parts, batch * heads * rows, operands, operands.sizes(), (output, log_sums))


def backward(operands: Operands, *results: Tensor) -> None:
    batch, _, _, heads, _ = operands.query.shape
    launch(_backward, _backward_in_parts, batch * heads, operands, operands.sizes(), results)
