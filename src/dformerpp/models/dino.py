"""Our extension of the paper: its depth-guided blocks on top of a pretrained DINOv2, which normally stays frozen."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Self

from dformerpp.models.encoder import Block, Blocks
from dformerpp.models.geometry import Grid
from dformerpp.models.layers import Conv, Linear, Size, as_tokens, pack_linears, without_autocast
from dformerpp.models.network import SegmentationModel
from dformerpp.models.surfaces import SURFACE_FEATURES, surface_features
from dformerpp.models.upsampling import FACTOR, GuidedUpsampler

PATCH = 14
POOL = 4
SMALLEST_REFERENCE = PATCH * POOL
LAYERS = (5, 8, 11)
SCORES_IN_CACHE = 640_000


@dataclass(frozen=True, kw_only=True)
class DinoShape:
    encoder: str
    """timm's name for the architecture."""
    token_width: int
    width: int
    blocks: int
    mlp_ratio: int = 2
    bias_width: int = 64
    guide_width: int = 24


def token_grid(image: Tensor) -> Size:
    rows, columns = (max(POOL, round(side / PATCH)) for side in image.shape[2:])
    return rows, columns


class DinoDFormerPP(SegmentationModel):
    def __init__(self, shape: DinoShape, num_classes: int, reference_size: Size, drop_path: float) -> None:
        import timm  # takes seconds, which the paper's models should not pay

        super().__init__()
        # timm's own initialisation takes up to a second, and pretrained weights nearly always replace it.
        encoder: Any = timm.create_model(shape.encoder, dynamic_img_size=True, weight_init="skip")
        for left_empty in encoder.cls_token, encoder.pos_embed:
            nn.init.zeros_(left_empty)
        self.encoder: Any = encoder
        self.head = DinoHead(shape, len(LAYERS) * shape.token_width, num_classes, reference_size, drop_path)

    def tokens(self, rgb: Tensor) -> Tensor:
        """(batch, rows, columns, channels) features of the colour alone, so they can be cached."""
        rows, columns = token_grid(rgb)
        image = F.interpolate(rgb, (rows * PATCH, columns * PATCH), mode="bilinear")
        layers = self.encoder.forward_intermediates(
            image, list(LAYERS), norm=True, output_fmt="NLC", intermediates_only=True
        )
        tokens = torch.cat(layers, -1).unflatten(1, (rows, columns))
        device = rgb.device.type
        halved = not rgb.is_meta and torch.is_autocast_enabled(device)
        return tokens.to(torch.get_autocast_dtype(device)) if halved else tokens

    def decode(self, tokens: Tensor, rgb: Tensor, depth: Tensor) -> Tensor:
        """Coarse logits. `rgb` only sharpens their edges."""
        # The head is a small part of the cost. In 16 bits, its rounding would let the depth's unit move labels.
        with without_autocast(tokens):
            return self.head(tokens.float(), rgb.float(), depth.float())

    def coarse_logits(self, rgb: Tensor, depth: Tensor) -> Tensor:
        return self.decode(self.tokens(rgb), rgb, depth)

    def freeze(self, autocast_to: torch.dtype = torch.float32) -> Self:
        for module in self.encoder.modules():
            if isinstance(module, nn.Linear):
                module.to(autocast_to)  # autocast would otherwise convert the weights on every call
        if autocast_to == torch.bfloat16:
            self.encoder.patch_embed.proj = InFloat32(self.encoder.patch_embed.proj)
            for block in self.encoder.blocks:
                block.attn = Bf16Attention(block.attn)
        return super().freeze()

    def pack(self, dtype: torch.dtype) -> None:
        pack_linears(self.encoder, dtype, nn.Linear)

    def fix_size(self, size: Size) -> None:
        """For export: resizes the position embedding once. Other runtimes lack timm's resize, or do it differently."""
        blank = torch.zeros(1, *token_grid(torch.empty(0, 0, *size)), self.encoder.embed_dim)
        self.encoder.register_buffer("positions", self.encoder._pos_embed(blank).detach())
        self.encoder._pos_embed = lambda patches: F.pad(patches.flatten(1, 2), (0, 0, 1, 0)) + self.encoder.positions

    def recompute_activations(self, enabled: bool = True) -> None:
        super().recompute_activations(enabled)
        self.encoder.set_grad_checkpointing(enabled)

    def blocks_to_compile(self) -> list[nn.Module]:
        return [*self.encoder.blocks, *super().blocks_to_compile()]


class InFloat32(nn.Module):
    """Keeps the patch embedding out of autocast. Rounding the pixels would cause a quarter of bf16's whole error."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, image: Tensor) -> Tensor:
        with without_autocast(image):
            return self.layer(image)


class Bf16Attention(nn.Module):
    """timm's attention layer, twice as fast on a CPU: there, PyTorch's flash kernel gains nothing from bf16."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, tokens: Tensor, **options: Any) -> Tensor:
        layer = self.attention
        if not tokens.is_cpu:
            return layer(tokens, **options)
        queries, keys, values = (
            layer.qkv(tokens).unflatten(-1, (3, layer.num_heads, -1)).permute(2, 0, 3, 1, 4).flatten(1, 2)
        )
        keys = keys - keys.mean(1, keepdim=True)  # the softmax is the same, and smaller scores round less
        rows = max(1, SCORES_IN_CACHE // tokens.shape[1])
        heads = [
            torch.cat([(band @ key).softmax(-1) @ value for band in query.split(rows)])
            for query, key, value in zip(queries * layer.scale, keys.mT.contiguous(), values.contiguous(), strict=True)
        ]
        return layer.proj(torch.stack(heads).unflatten(0, (len(tokens), -1)).transpose(1, 2).flatten(2))


class DinoHead(nn.Module):
    def __init__(
        self, shape: DinoShape, token_width: int, num_classes: int, reference_size: Size, drop_path: float
    ) -> None:
        super().__init__()
        width, depth_width = shape.width, shape.width // 2
        self.token_dropout = 0.0
        self.rgb_embedding = Linear(token_width, width)
        self.rgb_norm = nn.LayerNorm(width, eps=1e-6)
        self.depth_stem = nn.Sequential(
            Conv(SURFACE_FEATURES, depth_width // 3, 3, stride=2),
            nn.GELU(),
            Conv(depth_width // 3, depth_width, 3, stride=2),
        )
        self.depth_norm = nn.LayerNorm(depth_width, eps=1e-6)
        self.depth_to_rgb = Linear(depth_width, width)
        self.blocks = Blocks(
            Grid(PATCH, POOL, reference_size),
            [Block(width, shape.mlp_ratio, shape.bias_width, drop_path) for _ in range(shape.blocks)],
        )
        for block in self.blocks:  # so few tokens would not repay the loading of a kernel
            block.get_submodule("attention").backend = "plain"  # type: ignore[assignment]
        self.mix = nn.Sequential(
            nn.LayerNorm(width + depth_width, eps=1e-6), Linear(width + depth_width, width), nn.GELU()
        )
        self.classifier = Linear(width, num_classes)
        self.upsampler = GuidedUpsampler(width, SURFACE_FEATURES, shape.guide_width)

    def forward(self, tokens: Tensor, rgb: Tensor, depth: Tensor) -> Tensor:
        size = [2 * FACTOR * side for side in tokens.shape[1:3]]
        image = F.interpolate(
            torch.cat([rgb, depth], 1).contiguous(memory_format=torch.channels_last), size, mode="bilinear"
        )
        surfaces = surface_features(F.avg_pool2d(image[:, 3:], 2)).contiguous(memory_format=torch.channels_last)
        shape = self.depth_norm(as_tokens(self.depth_stem(surfaces)))
        if self.training:
            tokens = tokens * F.dropout(tokens.new_ones(len(tokens), 1, 1, tokens.shape[-1]), self.token_dropout)
        colour = self.rgb_norm(self.rgb_embedding(tokens)) + self.depth_to_rgb(shape)
        mixed = self.mix(torch.cat(self.blocks(colour, shape), -1))
        return self.upsampler(self.classifier(mixed), mixed, image, surfaces)
