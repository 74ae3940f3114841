"""Tensor operations that the models are built from. Nothing here holds parameters."""

from dformerpp.ops.attention.bias import SeparableBias
from dformerpp.ops.attention.dispatch import depth_guided_attention
from dformerpp.ops.attention.plain import biased_attention
from dformerpp.ops.bands import resized_bands
from dformerpp.ops.convolution import depthwise_gelu
from dformerpp.ops.linear import linear, packed, product
from dformerpp.ops.loss import resized_cross_entropy

__all__ = [
    "SeparableBias",
    "biased_attention",
    "depth_guided_attention",
    "depthwise_gelu",
    "linear",
    "packed",
    "product",
    "resized_bands",
    "resized_cross_entropy",
]
