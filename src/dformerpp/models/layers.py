"""Small layers on channels-last token maps, (batch, rows, columns, channels)."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dformerpp.ops import depthwise_gelu, linear, packed
from dformerpp.ops.bands import band_length, join

# For a hidden layer of up to so many numbers an image, a CPU gains nothing from bands or from recomputing it.
SMALL_HIDDEN_LAYER = 1_000_000


def as_image(tokens: Tensor) -> Tensor:
    """A view with channels first, as convolutions want. The memory stays channels-last."""
    return tokens.permute(0, 3, 1, 2)


def as_tokens(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1)


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    if like.is_meta or not torch.is_autocast_enabled(like.device.type):
        return nullcontext()
    return torch.autocast(like.device.type, enabled=False)


def float32_on_cpu(tokens: Tensor) -> Tensor:
    """A CPU is quick in bf16 only at matrix products, so what lies between them is done in float32."""
    return tokens.float() if tokens.is_cpu and tokens.dtype == torch.bfloat16 else tokens


def add_branch(tokens: Tensor, branch: Tensor, drop_path: float) -> Tensor:
    """A residual connection that each image skips with the probability `drop_path`."""
    if not drop_path:
        return tokens + branch
    return torch.addcmul(tokens, branch, F.dropout(branch.new_ones(len(branch), 1, 1, 1), drop_path))


def sum_at_finest(images: Sequence[Tensor]) -> Tensor:
    """The sum of images, each resized to the size of the first."""
    total = images[0]
    for image in images[1:]:
        total = total + F.interpolate(image, total.shape[2:], mode="bilinear")
    return total


class BlockList(nn.ModuleList):
    """Blocks that each take and give the two streams."""

    recompute = False

    def forward(self, rgb: Tensor, depth: Tensor, *context: object) -> tuple[Tensor, Tensor]:
        for block in self:
            if self.recompute and torch.is_grad_enabled():
                rgb, depth = checkpoint(block, rgb, depth, *context, use_reentrant=False)
            else:
                rgb, depth = block(rgb, depth, *context)
        return rgb, depth


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = True, std: float = 0.02) -> None:
        self.std = std
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        # The authors truncate at +-2, which no draw at these deviations reaches.
        nn.init.normal_(self.weight, std=self.std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, tokens: Tensor) -> Tensor:
        return linear(tokens, self.weight, self.bias)


class FrozenLinear(nn.Module):
    """A linear layer with its weights made ready once. It can be neither moved, saved nor exported."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.out_features = len(weight)
        self.weight, self.bias = packed(weight.detach().to(dtype)), None if bias is None else bias.detach().to(dtype)

    def forward(self, tokens: Tensor) -> Tensor:
        return linear(tokens, self.weight, self.bias)


class Conv(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, kernel: int, *, stride: int = 1, groups: int = 1) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding=kernel // 2, groups=groups)

    def reset_parameters(self) -> None:
        fan_out = math.prod(self.kernel_size) * self.out_channels // self.groups
        nn.init.normal_(self.weight, std=math.sqrt(2 / fan_out))
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class JointLinear(nn.Module):
    """The sum of a linear layer on each stream, as one product on their concatenation."""

    def __init__(self, rgb_width: int, depth_width: int, outputs: int) -> None:
        super().__init__()
        self.rgb = Linear(rgb_width, outputs)
        self.depth = Linear(depth_width, outputs) if depth_width else None
        self.takes_depth = bool(depth_width)

    def forward(self, *streams: Sequence[Tensor]) -> list[Tensor]:
        """One output for each (rgb, depth) pair."""
        weight, bias = self._joined()
        return [linear(torch.cat(list(pair), -1) if self.takes_depth else pair[0], weight, bias) for pair in streams]

    def _joined(self) -> tuple[Tensor, Tensor]:
        if self.depth is None:
            return self.rgb.weight, self.rgb.bias
        return torch.cat([self.rgb.weight, self.depth.weight], 1), self.rgb.bias + self.depth.bias

    def freeze(self) -> None:
        """Joins the weights for good, in the first layer."""
        self.rgb.weight, self.rgb.bias = (nn.Parameter(each, requires_grad=False) for each in self._joined())
        self.depth = None


def pack_linears(module: nn.Module, dtype: torch.dtype, kind: type[nn.Linear] = Linear) -> None:
    """Replaces linear layers under `module`, which is on its final device, by frozen ones.

    By default only our own: another library's model may read a layer's weight, and never call the layer.
    """
    for name, child in list(module.named_children()):
        if isinstance(child, kind):
            setattr(module, name, FrozenLinear(child.weight, child.bias, dtype))
        else:
            pack_linears(child, dtype, kind)


class Embedding(nn.Module):
    """The strided convolution that opens a stage."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, kernel, stride=stride)
        self.norm = nn.LayerNorm(outputs, eps=1e-5)

    def forward(self, tokens: Tensor) -> Tensor:
        # This starts the residual stream, whose sums would round in 16 bits. On a GPU, autocast keeps it in float32.
        return self.norm(float32_on_cpu(as_tokens(self.conv(as_image(tokens)))))


class FeedForward(nn.Module):
    """An MLP with a residual depthwise convolution. DFormer++ normalises its input twice."""

    def __init__(self, width: int, ratio: int, *, normalise_twice: bool = True) -> None:
        super().__init__()
        hidden = width * ratio
        self.outer_norm = nn.LayerNorm(width, eps=1e-6) if normalise_twice else nn.Identity()
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.expand = Linear(width, hidden)
        self.conv = Conv(hidden, hidden, 3, groups=hidden)
        self.reduce = Linear(hidden, width)
        self.identity: Tensor
        self.register_buffer("identity", F.pad(torch.ones(1, 1), (1, 1, 1, 1)), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        small = tokens.shape[1:3].numel() * self.expand.out_features <= SMALL_HIDDEN_LAYER
        if small or not tokens.is_cpu or torch.compiler.is_compiling():
            return self._mix(tokens)
        _, rows, columns, _ = tokens.shape
        per_row = columns * self.expand.out_features
        bands_an_image = math.ceil(rows / band_length(tokens, per_row))
        step = math.ceil(rows / bands_an_image)
        outputs = []
        for images in tokens.split(band_length(tokens, rows * per_row)):
            outputs.append(join([self._band(images, top, top + step) for top in range(0, rows, step)], 1))
        return join(outputs, 0)

    def _band(self, tokens: Tensor, top: int, bottom: int) -> Tensor:
        above = min(top, 1)  # the convolution needs one more row on each side
        tokens = tokens[:, top - above : bottom + 1]
        # On a CPU, computing the hidden layer again is quicker than storing it.
        mixed = checkpoint(self._mix, tokens, use_reentrant=False) if tokens.requires_grad else self._mix(tokens)
        return mixed[:, above : above + bottom - top]

    def _mix(self, tokens: Tensor) -> Tensor:
        hidden = as_image(self.expand(self.norm(self.outer_norm(tokens))))
        return self.reduce(as_tokens(depthwise_gelu(hidden, self.conv.weight + self.identity, self.conv.bias)))
