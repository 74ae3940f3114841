"""DFormer, the conference model: three branches to a block, where DFormer++ has one attention."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dformerpp.descriptions.variant import Variant
from dformerpp.models.geometry import pool_to
from dformerpp.models.layers import BlockList, FeedForward, Linear, add_branch, as_image, as_tokens
from dformerpp.models.streams import RGBDEncoder

HEADS, MLP_RATIOS = (1, 2, 4, 8), (8, 8, 4, 4)
KERNEL, QUERIES = 7, 7
INITIAL_SCALE, INITIAL_DEVIATION = 1e-6, 0.02


@dataclass(frozen=True, kw_only=True)
class DFormerShape:
    widths: tuple[int, int, int, int]
    blocks: tuple[int, int, int, int]


class Gate(nn.Module):
    """A wide depthwise convolution and a linear layer, whose result multiplies the colour's values."""

    def __init__(self, rgb_width: int, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, KERNEL, padding=KERNEL // 2, groups=width)
        self.mix = Linear(width, width)
        self.values = Linear(rgb_width, width)

    def forward(self, rgb: Tensor, guide: Tensor) -> Tensor:
        return self.values(rgb) * self.mix(as_tokens(self.conv(as_image(guide))))


class GlobalAwareness(nn.Module):
    """A few queries, pooled from both streams, attend to every colour token."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.query = Linear(width + width // 2, width // 2)
        self.key_value = Linear(width, width)
        self.heads = heads

    def forward(self, rgb: Tensor, depth: Tensor, guide: Tensor) -> Tensor:
        query = self.query(torch.cat([pool_to(stream, QUERIES) for stream in (rgb, depth)], -1))
        by_head = (
            part.flatten(1, 2).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (query, *self.key_value(guide).chunk(2, -1))
        )
        mixed = F.scaled_dot_product_attention(*by_head).transpose(1, 2).reshape(query.shape)
        return as_tokens(F.interpolate(as_image(mixed), rgb.shape[1:3], mode="bilinear"))


class ScaledUpdate(nn.Module):
    def __init__(self, mixed_width: int, width: int, mlp_ratio: int, drop_path: float) -> None:
        super().__init__()
        self.project = Linear(mixed_width, width)
        self.mlp = FeedForward(width, mlp_ratio, normalise_twice=False)
        self.project_scale = nn.Parameter(torch.full((width,), INITIAL_SCALE))
        self.mlp_scale = nn.Parameter(torch.full((width,), INITIAL_SCALE))
        self.drop_path = drop_path

    def forward(self, tokens: Tensor, mixed: Tensor) -> Tensor:
        drop_path = self.drop_path if self.training else 0
        tokens = add_branch(tokens, self.project_scale * self.project(mixed), drop_path)
        return add_branch(tokens, self.mlp_scale * self.mlp(tokens), drop_path)


class DFormerBlock(nn.Module):
    def __init__(self, width: int, stage: int, drop_path: float, *, updates_depth: bool) -> None:
        super().__init__()
        half = width // 2
        mixed_width, ratio = width + half * (2 if stage else 1), MLP_RATIOS[stage]
        self.rgb_norm = nn.LayerNorm(width, eps=1e-6)
        self.depth_norm = nn.LayerNorm(half, eps=1e-6)
        self.rgb_guide = Linear(width, width)
        self.depth_guide = Linear(half, half)
        self.rgb_gate = Gate(width, width)
        self.depth_gate = Gate(width, half)
        self.awareness = GlobalAwareness(width, HEADS[stage]) if stage else None
        self.rgb_update = ScaledUpdate(mixed_width, width, ratio, drop_path)
        self.depth_update = ScaledUpdate(mixed_width, half, ratio, drop_path) if updates_depth else None

    def forward(self, rgb: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
        normed_rgb, normed_depth = self.rgb_norm(rgb), self.depth_norm(depth)
        guide = F.gelu(self.rgb_guide(normed_rgb))
        context = [self.awareness(normed_rgb, normed_depth, guide)] if self.awareness else []
        rgb_gated = self.rgb_gate(normed_rgb, guide)
        depth_gated = self.depth_gate(normed_rgb, self.depth_guide(normed_depth))
        mixed = torch.cat([rgb_gated, *context, depth_gated], -1)
        return self.rgb_update(rgb, mixed), self.depth_update(depth, mixed) if self.depth_update else depth


def _embedding(inputs: int, outputs: int, *, stem: bool) -> nn.Sequential:
    if not stem:
        return nn.Sequential(nn.BatchNorm2d(inputs), nn.Conv2d(inputs, outputs, 3, 2, 1))
    half = outputs // 2
    first = nn.Conv2d(inputs, half, 3, 2, 1), nn.BatchNorm2d(half), nn.GELU()
    return nn.Sequential(*first, nn.Conv2d(half, outputs, 3, 2, 1), nn.BatchNorm2d(outputs))


class DFormerStage(nn.Module):
    def __init__(self, shape: DFormerShape, index: int, drop_paths: list[float], depth_inputs: int) -> None:
        super().__init__()
        width, last = shape.widths[index], index == len(HEADS) - 1
        inputs = (shape.widths[index - 1], shape.widths[index - 1] // 2) if index else (3, depth_inputs)
        self.rgb_embedding = _embedding(inputs[0], width, stem=not index)
        self.depth_embedding = _embedding(inputs[1], width // 2, stem=not index)
        self.blocks = BlockList(
            DFormerBlock(width, index, drop_path, updates_depth=not last or number < len(drop_paths))
            for number, drop_path in enumerate(drop_paths, 1)
        )

    def forward(self, rgb: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
        embedded = self.rgb_embedding(as_image(rgb)), self.depth_embedding(as_image(depth))
        return self.blocks(*(as_tokens(image).contiguous() for image in embedded))


class DFormerEncoder(RGBDEncoder):
    def __init__(self, shape: DFormerShape, drop_path: float, variant: Variant) -> None:
        super().__init__(variant)
        self.widths = shape.widths
        rates = torch.linspace(0, drop_path, sum(shape.blocks), device="cpu").split(shape.blocks)
        self.stages = nn.ModuleList(
            DFormerStage(shape, index, each.tolist(), variant.depth_stem_channels) for index, each in enumerate(rates)
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d) and module.bias is not None:
                nn.init.normal_(module.weight, std=INITIAL_DEVIATION)
                nn.init.zeros_(module.bias)

    def features(self, rgb: Tensor, depth: Tensor) -> list[Tensor]:
        rgb, depth, features = as_tokens(rgb).contiguous(), as_tokens(depth).contiguous(), []
        for stage in self.stages:
            rgb, depth = stage(rgb, depth)
            features.append(rgb)
        return features
