"""Depth-guided attention in the forms that the paper compares it with. Written plainly, and not for speed."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dformerpp.descriptions.variant import Variant
from dformerpp.models.attention import HEAD_WIDTH, Pooler, Sharpener, normal_parameter, split_heads
from dformerpp.models.geometry import Geometry
from dformerpp.models.layers import JointLinear, Linear
from dformerpp.models.position import PositionBias
from dformerpp.ops import biased_attention, depth_guided_attention
from dformerpp.ops.attention.queries import sharpen, unit, window_extra
from dformerpp.ops.attention.window import window_inside, window_scores, window_sum


class AblatedAttention(nn.Module):
    """It has the released layer's parameters under their names, less those that its variant has no use for."""

    def __init__(self, rgb_width: int, depth_width: int, bias_width: int, variant: Variant) -> None:
        """With a `depth_width` of zero, depth has no part in it."""
        super().__init__()
        heads, cells, self.variant = rgb_width // HEAD_WIDTH, variant.window**2, variant
        self.has_window, self.has_pool = variant.attention != "global", variant.attention != "local"
        self.follows_paper_text = variant.softmax == "separate"
        self.streams = {"rgb": rgb_width} | ({"depth": depth_width} if depth_width else {})
        for stream, width in self.streams.items():
            self.add_module(f"{stream}_query", Linear(width, rgb_width))
            if not self.follows_paper_text:
                self.add_module(f"{stream}_sharpener", Sharpener(heads))
            if self.has_pool:
                self.add_module(f"{stream}_pooler", Pooler(width))
        self.key_value = JointLinear(rgb_width, depth_width, 2 * rgb_width)
        if self.has_window:
            self.window_bias = normal_parameter(heads, cells, std=0.0004)
        if self.has_window and not self.follows_paper_text:
            self.window_tokens = normal_parameter(heads, HEAD_WIDTH, cells, std=0.02)
            self.window_offset = nn.Parameter(torch.zeros(heads, cells))
        if self.has_pool:
            self.position_bias: nn.Module = PositionBias(heads, bias_width)

    def forward(self, rgb: Tensor, depth: Tensor, geometry: Geometry) -> Tensor:
        inside = window_inside(rgb.shape[1], rgb.shape[2], rgb.device, self.variant.window)
        neighbours = inside.sum(0)[0, ..., None]
        keys_seen = neighbours if self.has_window else torch.zeros_like(neighbours)
        if self.has_pool:
            keys_seen = keys_seen + geometry.pooled_tokens
        inputs = dict(zip(self.streams, (rgb, depth), strict=False))
        queries = [split_heads(self._part(stream, "query")(tokens)) for stream, tokens in inputs.items()]
        if self.follows_paper_text:
            query, extra = torch.stack(queries).sum(0) / math.sqrt(HEAD_WIDTH), None
        else:
            sharpened = [
                sharpen(query, self._part(stream, "sharpener")(), keys_seen.log())
                for stream, query in zip(self.streams, queries, strict=True)
            ]
            query = torch.stack(sharpened).sum(0)
            extra = window_extra(queries[0], self.window_tokens, self.window_offset) if self.has_window else None

        if self.has_window:
            key, value = self._keys_and_values(list(inputs.values()))
        if self.has_pool:
            pooled_streams = [self._part(stream, "pooler")(tokens, geometry) for stream, tokens in inputs.items()]
            pooled = self._keys_and_values(pooled_streams)
            bias = self.position_bias(geometry)
            if extra is not None:
                return depth_guided_attention(query, key, value, *pooled, self.window_bias, extra, bias).flatten(-2)
            distant = biased_attention(query, pooled[0].flatten(1, 2), pooled[1].flatten(1, 2), bias)
            if not self.has_window:
                return distant.flatten(-2)
        scores = window_scores(query.to(key.dtype), key, self.variant.window) + self.window_bias.T[:, None, None, None]
        weights = F.softmax(scores.masked_fill(~inside, -math.inf), 0)
        near = window_sum((weights if extra is None else weights + extra).to(value.dtype), value)
        return (near + distant if self.has_pool else near).flatten(-2)

    def _part(self, stream: str, name: str) -> nn.Module:
        return self.get_submodule(f"{stream}_{name}")

    def _keys_and_values(self, streams: list[Tensor]) -> tuple[Tensor, Tensor]:
        key, value = split_heads(self.key_value(streams)[0]).chunk(2, -2)
        return key if self.follows_paper_text else unit(key), value
