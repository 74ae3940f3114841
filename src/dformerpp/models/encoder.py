"""The DFormer++ encoder: a colour stream and a narrower depth stream that share every attention layer."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dformerpp.models.attention import DepthGuidedAttention, FullAttention
from dformerpp.models.geometry import Geometry, Grid, geometry
from dformerpp.models.layers import Embedding, FeedForward, Linear, Size, as_tokens
from dformerpp.models.position import FrozenPositionBias, PositionBias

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
        self.project = Linear(attention_width, width)
        self.mlp = FeedForward(width, mlp_ratio)
        self.drop_path = drop_path

    def forward(self, tokens: Tensor, attended: Tensor) -> Tensor:
        tokens = self._add(tokens, self.project(attended))
        return self._add(tokens, self.mlp(tokens))

    def _add(self, tokens: Tensor, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_path):
            return tokens + branch
        return torch.addcmul(tokens, branch, F.dropout(branch.new_ones(len(branch), 1, 1, 1), self.drop_path))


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
    ) -> None:
        super().__init__()
        depth_width = width // 2
        self.rgb_norm = nn.LayerNorm(width, eps=1e-6)
        self.depth_norm = nn.LayerNorm(depth_width, eps=1e-6)
        self.attention = (FullAttention if full_attention else DepthGuidedAttention)(width, depth_width, bias_width)
        self.rgb_update = Update(width, width, mlp_ratio, drop_path)
        self.depth_update = Update(width, depth_width, mlp_ratio, drop_path) if updates_depth else None

    def forward(self, rgb: Tensor, depth: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor]:
        attended = self.attention(self.rgb_norm(rgb), self.depth_norm(depth), geometry)
        if self.depth_update is not None:
            depth = self.depth_update(depth, attended)
        return self.rgb_update(rgb, attended), depth


class Blocks(nn.ModuleList):
    """Blocks that follow each other on one map."""

    def __init__(self, grid: Grid, blocks: list[Block]) -> None:
        super().__init__(blocks)
        self.grid = grid
        self.recompute = False

    def forward(self, rgb: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
        layout = geometry(self.grid, (rgb.shape[1], rgb.shape[2]), rgb.device)
        for block in self:
            if self.recompute and torch.is_grad_enabled():
                rgb, depth = checkpoint(block, rgb, depth, layout, use_reentrant=False)
            else:
                rgb, depth = block(rgb, depth, layout)
        return rgb, depth

    def freeze(self, peers: list[FrozenPositionBias]) -> None:
        """Replaces each block's bias MLP by its table, which is the same at every input size."""
        layout = geometry(self.grid, (self.grid.pool, self.grid.pool), next(self.parameters()).device)
        for module in list(self.modules()):
            if isinstance(bias := getattr(module, "position_bias", None), PositionBias):
                module.position_bias = FrozenPositionBias(bias(layout).table, peers)


class Stage(nn.Module):
    def __init__(self, shape: EncoderShape, index: int, reference_size: Size, drop_paths: list[float]) -> None:
        super().__init__()
        width, last = shape.widths[index], index == len(STRIDES) - 1
        inputs = (shape.widths[index - 1], shape.widths[index - 1] // 2) if index else (3, 1)
        kernel, stride = (3, 2) if index else (7, 4)
        self.rgb_embedding = Embedding(inputs[0], width, kernel, stride)
        self.depth_embedding = Embedding(inputs[1], width // 2, kernel, stride)
        blocks = [
            Block(
                width,
                shape.mlp_ratios[index],
                shape.bias_width,
                drop_path,
                full_attention=last,
                updates_depth=not last or number < len(drop_paths) - 1,
            )
            for number, drop_path in enumerate(drop_paths)
        ]
        self.blocks = Blocks(Grid(STRIDES[index], POOLED_STRIDE // STRIDES[index], reference_size), blocks)
        self.rgb_norm = nn.LayerNorm(width, eps=1e-6)
        self.depth_norm = nn.Identity() if last else nn.LayerNorm(width // 2, eps=1e-6)

    def forward(self, rgb: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
        rgb, depth = self.blocks(self.rgb_embedding(rgb), self.depth_embedding(depth))
        return self.rgb_norm(rgb), self.depth_norm(depth)


class Encoder(nn.Module):
    """Maps normalised (rgb, depth) images to channels-last colour features at strides 4, 8, 16 and 32."""

    def __init__(self, shape: EncoderShape, reference_size: Size, drop_path: float = 0.0) -> None:
        super().__init__()
        rates = torch.linspace(0, drop_path, sum(shape.blocks)).split(shape.blocks)
        self.widths = shape.widths
        self.stages = nn.ModuleList(
            Stage(shape, index, reference_size, stage_rates.tolist()) for index, stage_rates in enumerate(rates)
        )

    def forward(self, rgb: Tensor, depth: Tensor) -> list[Tensor]:
        rgb, depth = as_tokens(rgb).contiguous(), as_tokens(depth).contiguous()
        features = []
        for stage in self.stages:
            rgb, depth = stage(rgb, depth)
            features.append(rgb)
        return features
