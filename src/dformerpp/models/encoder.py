"""The DFormer++ encoder: a colour stream and a narrower depth stream that share every attention layer."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dformerpp.descriptions.variant import RELEASED, Variant
from dformerpp.models.ablated_attention import AblatedAttention
from dformerpp.models.attention import DepthGuidedAttention, FullAttention
from dformerpp.models.geometry import Geometry, Grid, geometry
from dformerpp.models.layers import BlockList, Embedding, FeedForward, Linear, add_branch, as_tokens
from dformerpp.models.position import FrozenPositionBias, PositionBias
from dformerpp.models.streams import RGBDEncoder
from dformerpp.schema import Size

STRIDES = (4, 8, 16, 32)
POOLED_STRIDE = 32


@dataclass(frozen=True, kw_only=True)
class EncoderShape:
    widths: tuple[int, int, int, int]
    blocks: tuple[int, int, int, int]
    mlp_ratios: tuple[int, int, int, int] = (8, 8, 4, 4)
    bias_width: int = 512


class Update(nn.Module):
    """One stream's two residual branches: the attention's result, then its own MLP."""

    def __init__(self, attention_width: int, width: int, mlp_ratio: int, drop_path: float) -> None:
        super().__init__()
        self.project = Linear(attention_width, width) if attention_width else None
        self.mlp = FeedForward(width, mlp_ratio)
        self.drop_path = drop_path

    def forward(self, tokens: Tensor, attended: Tensor) -> Tensor:
        drop_path = self.drop_path if self.training else 0
        if self.project is not None:
            tokens = add_branch(tokens, self.project(attended), drop_path)
        return add_branch(tokens, self.mlp(tokens), drop_path)


class Block(nn.Module):
    def __init__(
        self,
        width: int,
        mlp_ratio: int,
        bias_width: int,
        drop_path: float,
        *,
        full_attention: bool = False,
        updates_depth: bool = True,
        fuses: bool = True,
        variant: Variant = RELEASED,
    ) -> None:
        """Without `fuses`, the streams do not meet: colour attends alone, and depth has only its MLP."""
        super().__init__()
        depth_width = variant.depth_channels(width)
        widths = width, depth_width if fuses else 0, bias_width
        self.rgb_norm = nn.LayerNorm(width, eps=1e-6)
        self.depth_norm = nn.LayerNorm(depth_width, eps=1e-6) if fuses else nn.Identity()
        self.attention: nn.Module
        if full_attention:
            self.attention = FullAttention(*widths)
        elif fuses and variant.has_released_attention:
            self.attention = DepthGuidedAttention(*widths)
        else:
            self.attention = AblatedAttention(*widths, variant)
        self.rgb_update = Update(width, width, mlp_ratio, drop_path)
        attended_width = width if fuses else 0
        self.depth_update = Update(attended_width, depth_width, mlp_ratio, drop_path) if updates_depth else None

    def forward(self, rgb: Tensor, depth: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor]:
        attended = self.attention(self.rgb_norm(rgb), self.depth_norm(depth), geometry)
        if self.depth_update is not None:
            depth = self.depth_update(depth, attended)
        return self.rgb_update(rgb, attended), depth


class Blocks(BlockList):
    """Blocks that follow each other on one map."""

    def __init__(self, grid: Grid, blocks: list[Block]) -> None:
        super().__init__(blocks)
        self.grid = grid

    def forward(self, rgb: Tensor, depth: Tensor, *context: object) -> tuple[Tensor, Tensor]:
        return super().forward(rgb, depth, geometry(self.grid, (rgb.shape[1], rgb.shape[2]), rgb.device))

    def freeze(self, peers: list[FrozenPositionBias]) -> None:
        """Replaces each block's bias MLP by its table, which is the same at every input size."""
        layout = geometry(self.grid, (self.grid.pool, self.grid.pool), next(self.parameters()).device)
        for module in list(self.modules()):
            if isinstance(bias := getattr(module, "position_bias", None), PositionBias):
                module.position_bias = FrozenPositionBias(bias(layout).table, peers)


class Stage(nn.Module):
    def __init__(
        self, shape: EncoderShape, index: int, reference_size: Size, drop_paths: list[float], variant: Variant
    ) -> None:
        super().__init__()
        width = shape.widths[index]
        depth_width = variant.depth_channels(width)
        last = index == len(STRIDES) - 1
        depth_ends = last and variant.decoder == "rgb"  # nothing reads the depth stream after this stage
        if index == 0:
            self.rgb_embedding = Embedding(3, width, kernel=7, stride=4)
            self.depth_embedding = Embedding(variant.depth_stem_channels, depth_width, kernel=7, stride=4)
        else:
            before = shape.widths[index - 1]
            self.rgb_embedding = Embedding(before, width, kernel=3, stride=2)
            self.depth_embedding = Embedding(variant.depth_channels(before), depth_width, kernel=3, stride=2)
        blocks = [
            Block(
                width,
                shape.mlp_ratios[index],
                shape.bias_width,
                drop_path,
                full_attention=last,
                updates_depth=not depth_ends or number < len(drop_paths),
                fuses=variant.fusion == "dense" or number == len(drop_paths),
                variant=variant,
            )
            for number, drop_path in enumerate(drop_paths, 1)
        ]
        grid = Grid(STRIDES[index], POOLED_STRIDE // STRIDES[index], reference_size, 0 if last else variant.pool)
        self.blocks = Blocks(grid, blocks)
        self.rgb_norm = nn.LayerNorm(width, eps=1e-6)
        self.depth_norm = nn.Identity() if depth_ends else nn.LayerNorm(depth_width, eps=1e-6)
        self.fuse = Linear(width + depth_width, width) if index and variant.decoder == "fused" else None

    def forward(self, rgb: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
        rgb, depth = self.blocks(self.rgb_embedding(rgb), self.depth_embedding(depth))
        return self.rgb_norm(rgb), self.depth_norm(depth)


class Encoder(RGBDEncoder):
    """Maps normalised (rgb, depth) images to channels-last colour features at strides 4, 8, 16 and 32."""

    def __init__(
        self, shape: EncoderShape, reference_size: Size, drop_path: float = 0.0, variant: Variant = RELEASED
    ) -> None:
        super().__init__(variant)
        rates = torch.linspace(0, drop_path, sum(shape.blocks), device="cpu").split(shape.blocks)
        self.widths = shape.widths
        if variant.decoder == "both":
            self.widths = tuple(width + variant.depth_channels(width) for width in shape.widths)
        self.stages = nn.ModuleList(
            Stage(shape, index, reference_size, each.tolist(), variant) for index, each in enumerate(rates)
        )

    def features(self, rgb: Tensor, depth: Tensor) -> list[Tensor]:
        rgb, depth, features = as_tokens(rgb).contiguous(), as_tokens(depth).contiguous(), []
        for stage in self.stages:
            rgb, depth = stage(rgb, depth)
            if isinstance(stage.fuse, nn.Module):
                features.append(rgb + stage.fuse(torch.cat([rgb, depth], -1)))
            else:
                features.append(torch.cat([rgb, depth], -1) if self.variant.decoder == "both" else rgb)
        return features
