"""The two attention layers: depth-guided in stages 1 to 3, and full in stage 4."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dformerpp.models.geometry import Geometry
from dformerpp.models.layers import JointLinear, Linear
from dformerpp.models.position import PositionBias
from dformerpp.ops import biased_attention, depth_guided_attention, linear

HEAD_WIDTH = 24
INITIAL_TEMPERATURE = 0.24


def split_heads(tokens: Tensor) -> Tensor:
    return tokens.unflatten(-1, (-1, HEAD_WIDTH))


def _inverse_length(vectors: Tensor) -> Tensor:
    # The authors' floor of 1e-12 is zero in fp16.
    floor = max(1e-12, torch.finfo(vectors.dtype).tiny)
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp_min(floor).reciprocal()


def unit(vectors: Tensor) -> Tensor:
    return vectors * _inverse_length(vectors)


def _widened(tokens: Tensor) -> Tensor:
    """A CPU has 16-bit products, and no other 16-bit arithmetic."""
    return tokens.float() if tokens.is_cpu and tokens.dtype == torch.bfloat16 else tokens


def normal_parameter(*shape: int, std: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * std)


class Sharpener(nn.Module):
    """Turns queries into (unit query + embedding) x temperature x log(number of keys)."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.embedding = normal_parameter(heads, HEAD_WIDTH, std=0.02)
        self.temperature = nn.Parameter(torch.full((heads, 1), math.log(math.expm1(1 / INITIAL_TEMPERATURE))))

    def forward(self, query: Tensor, log_keys: Tensor | float, start: Tensor | None = None) -> Tensor:
        """Adds to `start`. Each token's factors are gathered first, so the channels are passed over only twice."""
        query = query.float() if query.dtype == torch.float16 else query  # a short query's factor would overflow
        scale = F.softplus(self.temperature) * log_keys
        embedding, factor = self.embedding.to(query.dtype), (scale * _inverse_length(query)).to(query.dtype)
        scale = scale.to(query.dtype)
        return torch.addcmul(embedding * scale if start is None else start.addcmul(embedding, scale), query, factor)


def window_extra(query: Tensor, tokens: Tensor, offset: Tensor) -> Tensor:
    """unit(query) . tokens + offset for each head, as (cells, batch, rows, columns, heads)."""
    # One product for all heads: its zeros cost less than gathering each head's channels would.
    heads = len(tokens)
    by_head = torch.eye(heads, device=tokens.device)[:, None, :, None] * tokens.mT[:, :, None]
    products = linear(query.flatten(-2), by_head.flatten(2).flatten(0, 1)).unflatten(-1, (heads, -1))
    return torch.addcmul(offset, products, _inverse_length(query)).movedim(-1, 0)


class Pooler(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = Linear(width, width, std=math.sqrt(2 / width))  # starts as the 1x1 convolution that it is
        self.norm = nn.LayerNorm(width, eps=1e-5)

    def forward(self, tokens: Tensor, geometry: Geometry) -> Tensor:
        return self.norm(geometry.pool(F.gelu(self.mix(tokens))))


class DepthGuidedAttention(nn.Module):
    backend: str | None = None

    def __init__(self, rgb_width: int, depth_width: int, bias_width: int) -> None:
        super().__init__()
        heads = rgb_width // HEAD_WIDTH
        self.rgb_query = Linear(rgb_width, rgb_width)
        self.depth_query = Linear(depth_width, rgb_width)
        self.rgb_sharpener = Sharpener(heads)
        self.depth_sharpener = Sharpener(heads)
        self.rgb_pooler = Pooler(rgb_width)
        self.depth_pooler = Pooler(depth_width)
        self.key_value = JointLinear(rgb_width, depth_width, 2 * rgb_width)
        self.window_bias = normal_parameter(heads, 9, std=0.0004)
        self.window_tokens = normal_parameter(heads, HEAD_WIDTH, 9, std=0.02)
        self.window_offset = nn.Parameter(torch.zeros(heads, 9))
        self.position_bias: nn.Module = PositionBias(heads, bias_width)

    def forward(self, rgb: Tensor, depth: Tensor, geometry: Geometry) -> Tensor:
        rgb_query, depth_query = (
            split_heads(_widened(each)) for each in (self.rgb_query(rgb), self.depth_query(depth))
        )
        query = self.depth_sharpener(depth_query, geometry.log_keys, self.rgb_sharpener(rgb_query, geometry.log_keys))
        pooled = self.rgb_pooler(rgb, geometry), self.depth_pooler(depth, geometry)
        (key, value), (pooled_key, pooled_value) = (
            split_heads(_widened(joint)).chunk(2, -2) for joint in self.key_value((rgb, depth), pooled)
        )
        return depth_guided_attention(
            query,
            unit(key),
            value,
            unit(pooled_key),
            pooled_value,
            self.window_bias,
            window_extra(rgb_query, self.window_tokens, self.window_offset),
            self.position_bias(geometry),
            self.backend,
        ).flatten(-2)


class FullAttention(nn.Module):
    def __init__(self, rgb_width: int, depth_width: int, bias_width: int) -> None:
        super().__init__()
        heads = rgb_width // HEAD_WIDTH
        self.query_key_value = JointLinear(rgb_width, depth_width, 3 * rgb_width)
        self.rgb_sharpener = Sharpener(heads)
        self.position_bias: nn.Module = PositionBias(heads, bias_width)

    def forward(self, rgb: Tensor, depth: Tensor, geometry: Geometry) -> Tensor:
        query, key, value = split_heads(self.query_key_value((rgb, depth))[0]).chunk(3, -2)
        query = self.rgb_sharpener(query, math.log(rgb.shape[1] * rgb.shape[2]))
        key, value = unit(key).flatten(1, 2), value.flatten(1, 2)
        return biased_attention(query, key, value, self.position_bias(geometry)).flatten(-2)
