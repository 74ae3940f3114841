"""The two attention layers: depth-guided in stages 1 to 3, and full in stage 4."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dformerpp.models.geometry import Geometry
from dformerpp.models.layers import JointLinear, Linear, float32_on_cpu
from dformerpp.models.position import PositionBias
from dformerpp.ops import biased_attention, depth_guided_attention
from dformerpp.ops.attention.queries import Sharpening, guided_query, key_and_value, sharpen, unit

HEAD_WIDTH = 24
INITIAL_TEMPERATURE = 0.24


def split_heads(tokens: Tensor) -> Tensor:
    return tokens.unflatten(-1, (-1, HEAD_WIDTH))


def normal_parameter(*shape: int, std: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * std)


class Sharpener(nn.Module):
    """The parameters of `sharpen`."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.embedding = normal_parameter(heads, HEAD_WIDTH, std=0.02)
        self.temperature = nn.Parameter(torch.full((heads, 1), math.log(math.expm1(1 / INITIAL_TEMPERATURE))))

    def forward(self) -> Sharpening:
        return Sharpening(self.embedding, F.softplus(self.temperature))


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
        queries = [split_heads(float32_on_cpu(each)) for each in (self.rgb_query(rgb), self.depth_query(depth))]
        sharpenings = self.rgb_sharpener(), self.depth_sharpener()
        query, extra = guided_query(
            queries, sharpenings, geometry.log_keys, self.window_tokens, self.window_offset, self.backend
        )
        pooled = self.rgb_pooler(rgb, geometry), self.depth_pooler(depth, geometry)
        near, far = (
            key_and_value(split_heads(float32_on_cpu(joint)), self.backend)
            for joint in self.key_value((rgb, depth), pooled)
        )
        bias = self.position_bias(geometry)
        return depth_guided_attention(query, *near, *far, self.window_bias, extra, bias, self.backend).flatten(-2)


class FullAttention(nn.Module):
    def __init__(self, rgb_width: int, depth_width: int, bias_width: int) -> None:
        super().__init__()
        heads = rgb_width // HEAD_WIDTH
        self.query_key_value = JointLinear(rgb_width, depth_width, 3 * rgb_width)
        self.rgb_sharpener = Sharpener(heads)
        self.position_bias: nn.Module = PositionBias(heads, bias_width)

    def forward(self, rgb: Tensor, depth: Tensor, geometry: Geometry) -> Tensor:
        query, key, value = split_heads(self.query_key_value((rgb, depth))[0]).chunk(3, -2)
        query = sharpen(query, self.rgb_sharpener(), math.log(rgb.shape[1] * rgb.shape[2]))
        key, value = unit(key).flatten(1, 2), value.flatten(1, 2)
        return biased_attention(query, key, value, self.position_bias(geometry)).flatten(-2)
