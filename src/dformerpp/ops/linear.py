"""Linear layers and products that take the fastest route on the device at hand."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.ops.bands import join
from dformerpp.ops.private_api import OneDnn, onednn

SMALLEST_PRODUCT = 5_000_000


def onednn_for(tensor: Tensor) -> OneDnn | None:
    """oneDNN's operators, if they can take this tensor now."""
    if torch.compiler.is_compiling() or not tensor.is_cpu:
        return None
    stays_float32 = tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return onednn(tensor.dtype) if stays_float32 or tensor.dtype == torch.bfloat16 else None


def _instead_of_mkl(tensor: Tensor) -> OneDnn | None:
    """PyTorch sends fp32 products to MKL, which runs at half speed on AMD processors."""
    return onednn_for(tensor) if tensor.dtype == torch.float32 else None


def linear(tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, quickest on a (batch, rows, columns, channels) map or with a `packed` weight."""
    if weight.is_mkldnn and (operators := onednn(weight.dtype)):
        return operators.linear(tokens.to(weight.dtype), weight, bias)
    if tokens.ndim == 4 and (operators := _instead_of_mkl(tokens)):
        # Of oneDNN's operators, only the convolution has gradients.
        image, kernel = tokens.contiguous().permute(0, 3, 1, 2), weight.contiguous()[:, :, None, None]
        return operators.pointwise_convolution(image, kernel, bias).permute(0, 2, 3, 1)
    return F.linear(tokens, weight, bias)


def packed(weight: Tensor) -> Tensor:
    """A weight that no longer changes, in the order in which `linear` is quickest with it on this CPU."""
    operators = onednn_for(weight)
    return operators.pack(weight) if operators else weight


def product(first: Tensor, second: Tensor) -> Tensor:
    """`first @ second` for two batches of matrices."""
    if not _instead_of_mkl(first) or first[0].numel() * second.shape[2] < SMALLEST_PRODUCT:
        return first @ second
    return _Product.apply(first, second)


def _multiply(first: Tensor, second: Tensor) -> Tensor:
    # oneDNN copies a left operand that is stored transposed. If that is the larger one, (B^T A^T)^T is cheaper.
    if first.stride(1) == 1 and first.shape[2] > second.shape[2]:
        return _multiply(second.mT.contiguous(), first.mT).mT
    operators = onednn(first.dtype)
    assert operators is not None
    return join([operators.linear(left, right.T)[None] for left, right in zip(first, second, strict=True)], 0)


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
