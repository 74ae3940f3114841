"""An encoder and a head as one segmentation model."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Self

from dformerpp.errors import InputError
from dformerpp.models.encoder import POOLED_STRIDE, Blocks
from dformerpp.models.hamburger import HamburgerHead
from dformerpp.models.layers import BlockList, JointLinear, pack_linears
from dformerpp.models.position import FrozenPositionBias
from dformerpp.models.streams import HEAD_STAGES, RGBDEncoder
from dformerpp.schema import Size

# Below this many pixels a side, the first stage has no pooled token.
SMALLEST_SIDE = 29
MOST_COMPILED_VERSIONS = 128


class SegmentationModel(nn.Module, ABC):
    """The calls that every model answers. Training, inference and export use no others."""

    encoder: nn.Module
    feature_count: int
    """How many maps `encode` gives."""

    def forward(self, rgb: Tensor, depth: Tensor) -> Tensor:
        """Logits (batch, classes, H, W) for normalised colour (batch, 3, H, W) and depth (batch, 1, H, W)."""
        return F.interpolate(self.coarse_logits(rgb, depth), rgb.shape[2:], mode="bilinear")

    def coarse_logits(self, rgb: Tensor, depth: Tensor) -> Tensor:
        """The logits before their bilinear resize to the input's size."""
        return self.decode(self.encode(rgb, depth), rgb, depth)

    @abstractmethod
    def encode(self, rgb: Tensor, depth: Tensor) -> list[Tensor]:
        """The encoder's channels-last maps that the head takes. Nearly all of the cost lies here."""

    @abstractmethod
    def decode(self, features: list[Tensor], rgb: Tensor, depth: Tensor) -> Tensor:
        """Coarse logits from those maps. A head may also look at the frame itself."""

    def encode_colour(self, rgb: Tensor) -> Tensor:
        """The one map of `encode`, for a model whose record says `encodes_colour_alone`."""
        raise NotImplementedError("This model's encoder needs depth too.")

    @abstractmethod
    def feature_maps(self, rgb: Tensor, depth: Tensor) -> dict[str, Tensor]:
        """Channels-last maps from inside the model, by caption, for people to look at."""

    def recompute_activations(self, enabled: bool = True) -> None:
        """Trades time for memory in training: blocks run again in the backward pass."""
        lists = [module for module in self.modules() if isinstance(module, BlockList)]
        if enabled and not lists:  # running a foreign encoder twice would update its BatchNorm statistics twice
            raise InputError("checkpoint_activations is for dformerpp's own encoders. Raise `accumulate` instead.")
        for blocks in lists:
            blocks.recompute = enabled

    def depth_stream(self) -> list[nn.Module]:
        """The parts with `depth` in their names, but for those inside the colour stream or another library's layer."""
        return list(_depth_parts(self))

    def freeze(self, autocast_to: torch.dtype = torch.float32) -> Self:
        """Makes this model faster at inference, for good: afterwards it can be neither trained nor saved.

        With `autocast_to`, it may only be called under autocast to that type.
        """
        self.eval().requires_grad_(False)
        biases: list[FrozenPositionBias] = []
        for module in list(self.modules()):
            if isinstance(module, Blocks):
                module.freeze(biases)
            elif isinstance(module, JointLinear):
                module.freeze()
        return self

    def pack(self, dtype: torch.dtype) -> None:
        """After `freeze`, on its final device: lays the weights out for running in this process."""

    def prepare_for_export(self, size: Size) -> None:
        """After `freeze`: does now, for inputs of `size` alone, what other runtimes could not do."""

    def compile_blocks(self, **options: Any) -> None:
        """Blocks of one shape share their compiled code, so this takes far less time than compiling the whole."""
        # Every stage, precision and mode is another version of one function, of which PyTorch would keep eight.
        torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, MOST_COMPILED_VERSIONS)
        for block in self.blocks_to_compile():
            block.compile(dynamic=False, **options)

    def blocks_to_compile(self) -> list[nn.Module]:
        """An encoder that is not made of our blocks is compiled whole."""
        blocks = [block for module in self.modules() if isinstance(module, BlockList) for block in module]
        return blocks or [self.encoder]


def _depth_parts(module: nn.Module) -> Iterator[nn.Module]:
    for name, child in module.named_children():
        if re.search("depth(?!_?wise)", name, re.IGNORECASE):
            yield child
        elif not name.startswith("rgb") and not type(child).__module__.startswith(("timm.", "torchvision.")):
            yield from _depth_parts(child)


class DFormerPP(SegmentationModel):
    """An encoder of colour and depth under the Hamburger head."""

    def __init__(self, encoder: RGBDEncoder, head: HamburgerHead) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head
        self.feature_count = len(head.input_widths)

    def pack(self, dtype: torch.dtype) -> None:
        pack_linears(self.encoder, dtype)

    def encode(self, rgb: Tensor, depth: Tensor) -> list[Tensor]:
        if min(rgb.shape[2:]) < SMALLEST_SIDE:
            size = [max(side, POOLED_STRIDE) for side in rgb.shape[2:]]
            rgb, depth = F.interpolate(torch.cat([rgb, depth], 1), size, mode="bilinear").split([3, 1], 1)
        return self.encoder(rgb, depth)[-HEAD_STAGES:]

    def decode(self, features: list[Tensor], rgb: Tensor, depth: Tensor) -> Tensor:
        return self.head(features)

    def feature_maps(self, rgb: Tensor, depth: Tensor) -> dict[str, Tensor]:
        return {f"stage {number}": each for number, each in enumerate(self.encoder(rgb, depth), 1)}
