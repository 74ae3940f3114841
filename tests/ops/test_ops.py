"""The fast operations against literal ones, in float64, outputs and gradients alike."""

import math
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dformerpp.ops import SeparableBias, bands, depth_guided_attention, linear, resized_bands, resized_cross_entropy
from support import relative_error

sides = st.integers(1, 7)
band_sizes = st.sampled_from([1, 500, bands.CPU_BAND])


def assert_same_with_gradients(ours, expected, inputs, **tolerance):
    torch.testing.assert_close(ours, expected, **tolerance)
    direction = torch.randn_like(expected)
    gradients = [torch.autograd.grad(output, inputs, direction) for output in (ours, expected)]
    torch.testing.assert_close(*gradients, **tolerance)


def attention_inputs(batch, rows, columns, heads, pooled, channels=24, dtype=torch.float64):
    torch.manual_seed(0)
    shapes = [
        *[(batch, rows, columns, heads, channels)] * 3,
        *[(batch, *pooled, heads, channels)] * 2,
        (heads, 9),
        (9, batch, rows, columns, heads),
        (heads, 5, 4),
    ]
    lookups = torch.rand(rows, pooled[0], 5, dtype=dtype), torch.rand(columns, pooled[1], 4, dtype=dtype)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes], lookups


def literal_attention(query, key, value, pooled_key, pooled_value, window_bias, extra, table, rows, columns):
    bias = torch.einsum("yki,hij,xlj->yxhkl", rows, table, columns).flatten(3)
    height, width = query.shape[1:3]
    output = torch.zeros_like(query)
    for y in range(height):
        for x in range(width):
            cells = [(n, y + n // 3 - 1, x + n % 3 - 1) for n in range(9)]
            n, ys, xs = map(list, zip(*(c for c in cells if 0 <= c[1] < height and 0 <= c[2] < width), strict=True))
            keys = torch.cat([key[:, ys, xs], pooled_key.flatten(1, 2)], 1)
            values = torch.cat([value[:, ys, xs], pooled_value.flatten(1, 2)], 1)
            scores = torch.einsum("bhc,bkhc->bhk", query[:, y, x], keys) + torch.cat([window_bias[:, n], bias[y, x]], 1)
            weights = scores.softmax(-1) + F.pad(extra[n, :, y, x].permute(1, 2, 0), (0, bias.shape[-1]))
            output[:, y, x] = torch.einsum("bhk,bkhc->bhc", weights, values)
    return output


@given(
    st.integers(1, 2), sides, sides, st.integers(1, 3), st.tuples(sides, sides), st.sampled_from([6, 24]), band_sizes
)
def test_attention_matches_a_loop_over_tokens(batch, rows, columns, heads, pooled, channels, band):
    inputs, lookups = attention_inputs(batch, rows, columns, heads, pooled, channels)
    with patch.object(bands, "CPU_BAND", band):
        ours = depth_guided_attention(*inputs[:-1], SeparableBias(inputs[-1], *lookups))
    assert_same_with_gradients(ours, literal_attention(*inputs, *lookups), inputs)


def test_attention_differentiates_on_the_route_that_gpus_take():
    from dformerpp.ops.attention import plain

    inputs, lookups = attention_inputs(2, 4, 5, 2, (4, 4))
    with patch.object(plain._RecomputedAttention, "apply", plain._attend):
        ours = depth_guided_attention(*inputs[:-1], SeparableBias(inputs[-1], *lookups))
    assert_same_with_gradients(ours, literal_attention(*inputs, *lookups), inputs)


@pytest.mark.parametrize("offset", [-200, 200])
def test_attention_survives_a_window_that_wins_or_loses_outright(offset):
    inputs, lookups = attention_inputs(1, 3, 3, 1, (2, 2), dtype=torch.float32)
    inputs[5] = inputs[5] + offset
    ours = depth_guided_attention(*inputs[:-1], SeparableBias(inputs[-1], *lookups))
    assert relative_error(ours, literal_attention(*inputs, *lookups)) < 1e-5


@given(sides, sides, st.integers(1, 30), st.integers(1, 30), band_sizes)
def test_bands_make_up_a_bilinear_resize(rows, columns, height, width, band):
    torch.manual_seed(0)
    scores = torch.randn(3, rows, columns, dtype=torch.float64)
    with patch.object(bands, "CPU_BAND", band):
        ours = torch.cat(list(resized_bands(scores, (height, width)))).transpose(0, 1)
    torch.testing.assert_close(ours, F.interpolate(scores[None], (height, width), mode="bilinear")[0])


@given(sides, sides, st.integers(4, 30), band_sizes)
def test_loss_matches_cross_entropy_of_resized_logits(rows, columns, side, band):
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 5, rows, columns, requires_grad=True), torch.randint(-1, 5, (2, side, side + 3))
    with patch.object(bands, "CPU_BAND", band):
        ours = resized_cross_entropy(logits, labels.short(), -1)
    resized = F.interpolate(logits, labels.shape[1:], mode="bilinear")
    expected = F.cross_entropy(resized, labels, ignore_index=-1, reduction="sum")
    assert_same_with_gradients(ours, expected, [logits], rtol=1e-4, atol=1e-4)


def test_loss_of_ignored_pixels_is_zero():
    logits = torch.randn(1, 3, 2, 2, requires_grad=True)
    loss = resized_cross_entropy(logits, torch.full((1, 8, 8), -1), -1)
    assert loss == 0
    assert not torch.autograd.grad(loss, logits)[0].any()


@given(st.integers(1, 2), sides, sides)
def test_linear_matches_pytorch_also_on_slices(batch, rows, columns):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(batch, rows, columns, 9), (5, 9), (5,)]]

    def through(layer):
        return layer(inputs[0][..., 2:], inputs[1][:, :7], inputs[2])

    assert_same_with_gradients(through(linear), through(F.linear), inputs, rtol=1e-4, atol=1e-4)


def test_kept_bands_follow_the_type_asked_for():
    bias = SeparableBias(torch.randn(2, 3, 3), torch.rand(4, 2, 3), torch.rand(4, 2, 3), keep=True)
    first = next(bias.bands(4, torch.float32))
    assert next(bias.bands(4, torch.float32)) is first
    assert next(bias.bands(4, torch.bfloat16)).dtype == torch.bfloat16
    assert bias.nbytes == math.prod(first.shape) * 4
