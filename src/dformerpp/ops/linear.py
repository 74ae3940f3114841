"""Linear layers and products that take the fastest route on the device at hand."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.ops.bands import join

TYPICAL_TOKENS = 1200
SMALLEST_PRODUCT = 5_000_000


def suits_onednn(tensor: Tensor) -> bool:
    """Whether oneDNN's own operators can take it. They cannot be exported, and autocast passes them by."""
    if torch.compiler.is_compiling() or not tensor.is_cpu or not torch.backends.mkldnn.is_available():
        return False
    if tensor.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _avoids_mkl(tensor: Tensor) -> bool:
    """PyTorch sends fp32 products to MKL, which runs at half speed on AMD processors."""
    return tensor.dtype == torch.float32 and suits_onednn(tensor)


def linear(tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, quickest on a (batch, rows, columns, channels) map or with a `packed` weight."""
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(tokens.to(weight.dtype), weight, bias, "none", [], "")
    if tokens.ndim == 4 and _avoids_mkl(tokens):  # of oneDNN's operators, only the convolution has gradients
        image, kernel = tokens.contiguous().permute(0, 3, 1, 2), weight.contiguous()[:, :, None, None]
        return torch.mkldnn_convolution(image, kernel, bias, (0, 0), (1, 1), (1, 1), 1).permute(0, 2, 3, 1)
    return F.linear(tokens, weight, bias)


def packed(weight: Tensor) -> Tensor:
    """A weight that no longer changes, in the order in which `linear` is quickest with it on this CPU."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_TOKENS) if suits_onednn(weight) else weight


def product(first: Tensor, second: Tensor) -> Tensor:
    """`first @ second` for two batches of matrices."""
    if not _avoids_mkl(first) or first[0].numel() * second.shape[2] < SMALLEST_PRODUCT:
        return first @ second
    return _Product.apply(first, second)


def _multiply(first: Tensor, second: Tensor) -> Tensor:
    # A left one that lies transposed is copied. Where that costs more than a transposed result, the two swap.
    if first.stride(1) == 1 and first.shape[2] > second.shape[2]:
        return _multiply(second.mT.contiguous(), first.mT).mT
    multiply = torch.ops.mkldnn._linear_pointwise
    return join(
        [multiply(left, right.T, None, "none", [], "")[None] for left, right in zip(first, second, strict=True)], 0
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        ctx.save_for_backward(first, second)
        return _multiply(first, second)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (first, second), (wants_first, wants_second) = ctx.saved_tensors, ctx.needs_input_grad
        d_first = _multiply(grads[0], second.mT) if wants_first else None
        return d_first, _multiply(first.mT, grads[0]) if wants_second else None
