"""Depth-guided attention in plain PyTorch: it runs on any device, differentiates and exports."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.ops.attention.bias import SeparableBias
from dformerpp.ops.attention.window import window_inside, window_scores, window_sum
from dformerpp.ops.bands import join
from dformerpp.ops.private_api import softmax_backward

# Attention kernels run fastest when these divide the channels and the number of keys.
CHANNEL_MULTIPLE = 8
KEY_MULTIPLE = 16


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pooled_key: Tensor,
    pooled_value: Tensor,
    window_bias: Tensor,
    window_extra: Tensor,
    position_bias: SeparableBias,
) -> Tensor:
    """See `depth_guided_attention`."""
    dtype, channels, window = value.dtype, value.shape[-1], math.isqrt(window_bias.shape[1])
    query = query.to(dtype)
    outside = ~window_inside(query.shape[1], query.shape[2], query.device, window)
    scores = window_scores(query, key.to(dtype), window) + window_bias.T[:, None, None, None]
    scores = scores.masked_fill(outside, -math.inf)
    window_score = scores.logsumexp(0)

    # The window enters an ordinary attention call as a few stand-in keys, through spare channels. Together
    # they score the window's log-sum-exp, and their values report the share of the softmax that they won.
    stand_ins = KEY_MULTIPLE - pooled_key.shape[1:3].numel() % KEY_MULTIPLE
    spare = 2 + -(channels + 2) % CHANNEL_MULTIPLE
    stand_in_score = (window_score - math.log(stand_ins))[..., None]
    rounded = stand_in_score.to(dtype)  # a second channel carries what 16 bits round away
    filler = query.new_zeros(*query.shape[:-1], spare - 2)
    mixed = biased_attention(
        torch.cat([query, rounded, (stand_in_score - rounded).to(dtype), filler], -1),
        _with_stand_ins(pooled_key.to(dtype), stand_ins, spare),
        _with_stand_ins(pooled_value, stand_ins, spare),
        position_bias,
    )
    pooled, window_share, _ = mixed.split([channels, 1, spare - 1], -1)
    weights = (scores - window_score).exp() * window_share.squeeze(-1) + window_extra
    return window_sum(weights.to(dtype), value) + pooled


def _with_stand_ins(pooled: Tensor, count: int, spare: int) -> Tensor:
    batch, _, _, heads, channels = pooled.shape
    stand_ins = F.pad(pooled.new_ones(batch, count, heads, spare), (channels, 0))
    return torch.cat([F.pad(pooled.flatten(1, 2), (0, spare)), stand_ins], 1)


def biased_attention(query: Tensor, key: Tensor, value: Tensor, bias: SeparableBias) -> Tensor:
    """softmax(query . key + bias) value, for a map of queries and (batch, keys, heads, channels) keys.

    Keys beyond those that `bias` covers get no bias.
    """
    queries = query.to(value.dtype).flatten(1, 2).transpose(1, 2)
    key, value = key.to(value.dtype).transpose(1, 2).contiguous(), value.transpose(1, 2).contiguous()
    mixed, start = [], 0
    for band in bias.bands(key.shape[2], value.dtype):
        rows = queries[:, :, start : start + band.shape[1]]
        start += band.shape[1]
        if query.is_cpu and torch.is_grad_enabled():
            mixed.append(_RecomputedAttention.apply(rows, key, value, band).transpose(1, 2))
        else:
            mixed.append(_attend(rows, key, value, band).transpose(1, 2))
    return join(mixed, 1).unflatten(1, query.shape[1:3])


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, bias[None], scale=1.0)


class _RecomputedAttention(torch.autograd.Function):
    """PyTorch's CPU flash kernel has no gradient for the bias, and its fallback stores every attention map."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value, bias)
        return _attend(query, key, value, bias.detach())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, bias = ctx.saved_tensors
        per_image, bias_grad = [], None
        for query, key, value, grad in zip(queries, keys, values, grads[0], strict=True):
            weights = torch.baddbmm(bias, query, key.mT).softmax(-1)
            score_grad = softmax_backward(grad @ value.mT, weights)
            per_image.append((score_grad @ key, score_grad.mT @ query, weights.mT @ grad))
            bias_grad = score_grad if bias_grad is None else bias_grad.add_(score_grad)
        return *map(torch.stack, zip(*per_image, strict=True)), bias_grad
