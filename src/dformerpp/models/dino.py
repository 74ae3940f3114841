"""Our extension of the paper: its depth-guided blocks on top of a pretrained DINOv2, which normally stays frozen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Self

from dformerpp.models.encoder import Block, Blocks
from dformerpp.models.geometry import Grid, check_reference_size
from dformerpp.models.layers import Conv, Linear, as_tokens, pack_linears, without_autocast
from dformerpp.models.network import SegmentationModel
from dformerpp.models.record import BuildOptions
from dformerpp.models.surfaces import SURFACE_FEATURES, surface_features
from dformerpp.models.upsampling import FACTOR, GuidedUpsampler
from dformerpp.schema import Size

POOL = 4
SCORES_IN_CACHE = 640_000


@dataclass(frozen=True, kw_only=True)
class DinoShape:
    encoder: str
    """timm's name for the vision transformer."""
    token_width: int
    layers: tuple[int, ...]
    """The encoder's layers that give tokens, counted from zero."""
    width: int = 144
    blocks: int = 2
    mlp_ratio: int = 2
    bias_width: int = 64
    guide_width: int = 24


def _create_transformer(name: str, **options: Any) -> Any:
    import timm  # takes seconds, which the paper's models should not pay

    # timm's own initialisation takes up to a second, and pretrained weights nearly always replace it.
    encoder: Any = timm.create_model(name, num_classes=0, weight_init="skip", **options)
    for left_empty in encoder.cls_token, encoder.reg_token, encoder.pos_embed:
        if left_empty is not None:
            nn.init.zeros_(left_empty)
    return encoder


class DinoDFormerPP(SegmentationModel):
    feature_count = 1

    def __init__(self, shape: DinoShape, options: BuildOptions) -> None:
        super().__init__()
        self.shape, self.uses_depth = shape, options.variant.uses_depth
        self.encoder: Any = _create_transformer(shape.encoder, dynamic_img_size=True)
        self.patch: int = self.encoder.patch_embed.patch_size[0]
        check_reference_size(options.reference_size, self.patch * POOL)
        self.head = DinoHead(shape, self.patch, options)

    def _token_grid(self, size: Sequence[int]) -> Size:
        rows, columns = (max(POOL, round(side / self.patch)) for side in size)
        return rows, columns

    def encode(self, rgb: Tensor, depth: Tensor) -> list[Tensor]:
        return [self.encode_colour(rgb)]

    def encode_colour(self, rgb: Tensor) -> Tensor:
        rows, columns = self._token_grid(rgb.shape[2:])
        image = F.interpolate(rgb, (rows * self.patch, columns * self.patch), mode="bilinear")
        layers = self.encoder.forward_intermediates(
            image, list(self.shape.layers), norm=True, output_fmt="NLC", intermediates_only=True
        )
        tokens = torch.cat(layers, -1).unflatten(1, (rows, columns))
        if not rgb.is_meta and torch.is_autocast_enabled(rgb.device.type):
            return tokens.to(torch.get_autocast_dtype(rgb.device.type))  # which halves the token cache
        return tokens

    def decode(self, features: list[Tensor], rgb: Tensor, depth: Tensor) -> Tensor:
        (tokens,) = features
        if not self.uses_depth:  # the same head then sees a flat wall, so only the depth's worth differs
            depth = torch.zeros_like(rgb[:, :1])
        # The head is a small part of the cost. In 16 bits, its rounding would let the depth's unit move labels.
        with without_autocast(tokens):
            return self.head(tokens.float(), rgb.float(), depth.float())

    def feature_maps(self, rgb: Tensor, depth: Tensor) -> dict[str, Tensor]:
        tokens, mixed = self.encode_colour(rgb), list[Tensor]()
        with self.head.mix.register_forward_hook(lambda _module, _inputs, output: mixed.append(output)):
            self.decode([tokens], rgb, depth)
        layers = zip(self.shape.layers, tokens.split(self.shape.token_width, -1), strict=True)
        return {f"layer {layer + 1}": each for layer, each in layers} | {"with depth": mixed[0]}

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

    def prepare_for_export(self, size: Size) -> None:
        """Rebuilds the encoder for one size: other runtimes lack timm's resize of positions, or do it differently."""
        from timm.layers import resample_abs_pos_embed

        encoder, grid = self.encoder, self._token_grid(size)
        prefix_tokens = 0 if encoder.no_embed_class else encoder.num_prefix_tokens
        positions = resample_abs_pos_embed(encoder.pos_embed, list(grid), encoder.patch_embed.grid_size, prefix_tokens)
        with torch.device("meta"):
            fixed = _create_transformer(self.shape.encoder, img_size=[side * self.patch for side in grid])
        fixed.load_state_dict(encoder.state_dict() | {"pos_embed": positions}, assign=True)
        self.encoder = fixed.eval().requires_grad_(False)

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
        joint = layer.qkv(tokens).unflatten(-1, (3, layer.num_heads, -1))
        queries, keys, values = joint.permute(2, 0, 3, 1, 4).flatten(1, 2)  # each (batch x heads, tokens, channels)
        keys = keys - keys.mean(1, keepdim=True)  # the softmax is the same, and smaller scores round less
        rows = max(1, SCORES_IN_CACHE // tokens.shape[1])
        heads = [
            torch.cat([(band @ key).softmax(-1) @ value for band in query.split(rows)])
            for query, key, value in zip(queries * layer.scale, keys.mT.contiguous(), values.contiguous(), strict=True)
        ]
        return layer.proj(torch.stack(heads).unflatten(0, (len(tokens), -1)).transpose(1, 2).flatten(2))


class DinoHead(nn.Module):
    def __init__(self, shape: DinoShape, patch: int, options: BuildOptions) -> None:
        super().__init__()
        width, depth_width = shape.width, shape.width // 2
        self.token_dropout = options.token_dropout
        self.rgb_embedding = Linear(len(shape.layers) * shape.token_width, width)
        self.rgb_norm = nn.LayerNorm(width, eps=1e-6)
        self.depth_stem = nn.Sequential(
            Conv(SURFACE_FEATURES, depth_width // 3, 3, stride=2),
            nn.GELU(),
            Conv(depth_width // 3, depth_width, 3, stride=2),
        )
        self.depth_norm = nn.LayerNorm(depth_width, eps=1e-6)
        self.depth_to_rgb = Linear(depth_width, width)
        self.blocks = Blocks(
            Grid(patch, POOL, options.reference_size),
            [Block(width, shape.mlp_ratio, shape.bias_width, options.drop_path) for _ in range(shape.blocks)],
        )
        for block in self.blocks:  # on so few tokens, loading a fused kernel takes longer than it saves
            block.get_submodule("attention").backend = "plain"  # type: ignore[assignment]
        self.mix = nn.Sequential(
            nn.LayerNorm(width + depth_width, eps=1e-6), Linear(width + depth_width, width), nn.GELU()
        )
        self.classifier = Linear(width, options.num_classes)
        self.upsampler = GuidedUpsampler(width, SURFACE_FEATURES, shape.guide_width)

    def forward(self, tokens: Tensor, rgb: Tensor, depth: Tensor) -> Tensor:
        # The upsampler takes the image at twice the size of its output, and the surfaces at that size.
        size = [2 * FACTOR * side for side in tokens.shape[1:3]]
        image = F.interpolate(
            torch.cat([rgb, depth], 1).contiguous(memory_format=torch.channels_last), size, mode="bilinear"
        )
        surfaces = surface_features(F.avg_pool2d(image[:, 3:], 2)).contiguous(memory_format=torch.channels_last)
        depth_tokens = self.depth_norm(as_tokens(self.depth_stem(surfaces)))
        if self.training:
            tokens = tokens * F.dropout(tokens.new_ones(len(tokens), 1, 1, tokens.shape[-1]), self.token_dropout)
        rgb_tokens = self.rgb_norm(self.rgb_embedding(tokens)) + self.depth_to_rgb(depth_tokens)
        mixed = self.mix(torch.cat(self.blocks(rgb_tokens, depth_tokens), -1))
        return self.upsampler(self.classifier(mixed), mixed, image, surfaces)
