"""Multiply-adds, counted for the layers as the paper defines them and not as we rearrange them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from dformerpp.models.ablated_attention import AblatedAttention
from dformerpp.models.attention import DepthGuidedAttention, FullAttention
from dformerpp.models.dformer import QUERIES, GlobalAwareness
from dformerpp.models.geometry import Geometry
from dformerpp.models.hamburger import TEST_STEPS, HamburgerHead
from dformerpp.models.network import SegmentationModel
from dformerpp.schema import Size


def count_macs(model: SegmentationModel, size: Size) -> tuple[int, int]:
    """All of one frame's, and the part that is attention's products. `model` is on the meta device, and is used up."""
    counts: list[tuple[int, int]] = []

    def count(module: nn.Module, *inputs: Any) -> Tensor:
        """Stands in for the module, and gives an output of its shape."""
        counts.append(_FORMULAS[type(module)](module, *inputs))
        return inputs[1] if isinstance(module, GlobalAwareness) else inputs[0]

    for module in model.modules():
        if type(module) in _FORMULAS:
            module.forward = partial(count, module)
    with FlopCounterMode(display=False) as other_layers, torch.no_grad():
        model.requires_grad_(False).coarse_logits(*torch.empty(1, 4, *size, device="meta").split([3, 1], 1))
    in_layers, in_attention = sum(layers for layers, _ in counts), sum(attention for _, attention in counts)
    return in_layers + in_attention + other_layers.get_total_flops() // 2, in_attention


def _per_token(*modules: nn.Module) -> int:
    return sum(layer.weight.numel() for module in modules for layer in module.modules() if isinstance(layer, nn.Linear))


def _guided(layer: nn.Module, rgb: Tensor, _: Tensor, geometry: Geometry) -> tuple[int, int]:
    """The position bias is left out: it does not depend on the frame."""
    parts = dict(layer.named_children())
    tokens, width = rgb.shape[1:3].numel(), rgb.shape[3]
    cells = layer.get_parameter("window_bias").shape[1] if hasattr(layer, "window_bias") else 0
    pooled = geometry.pooled_tokens if "position_bias" in parts else 0
    layers = tokens * _per_token(*(part for name, part in parts.items() if name.endswith(("query", "pooler"))))
    keys = tokens + pooled if cells else pooled
    layers += keys * _per_token(parts["key_value"])
    learnt_cells = cells if hasattr(layer, "window_tokens") else 0
    return layers, tokens * width * (2 * (cells + pooled) + learnt_cells)


def _full(layer: FullAttention, rgb: Tensor, *_: object) -> tuple[int, int]:
    tokens = rgb.shape[1:3].numel()
    return tokens * _per_token(layer.query_key_value), 2 * tokens**2 * rgb.shape[3]


def _awareness(layer: GlobalAwareness, rgb: Tensor, *_: object) -> tuple[int, int]:
    tokens = rgb.shape[1:3].numel()
    layers = QUERIES**2 * _per_token(layer.query) + tokens * _per_token(layer.key_value)
    return layers, QUERIES**2 * tokens * rgb.shape[3]


def _head(head: HamburgerHead, features: list[Tensor]) -> tuple[int, int]:
    tokens, (rank, width) = features[0].shape[1:3].numel(), head.bases.shape
    with_features, with_gram = tokens * width * rank, (tokens + width) * rank**2
    updates = 2 * TEST_STEPS + 1  # and one product each to start the codes and to rebuild the features
    return tokens * _per_token(head) + (updates + 2) * with_features + updates * with_gram, 0


# Each gives the count of the module's linear layers, and that of its attention.
_FORMULAS: dict[type, Any] = {
    DepthGuidedAttention: _guided,
    AblatedAttention: _guided,
    FullAttention: _full,
    GlobalAwareness: _awareness,
    HamburgerHead: _head,
}
