"""The one signature of depth-guided attention, and the choice of what computes it."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from dformerpp.errors import InputError, unknown
from dformerpp.ops.attention.bias import SeparableBias
from dformerpp.ops.attention.plain import plain_attention
from dformerpp.ops.kernels.operands import CELLS, CHANNELS, Operands

OVERRIDE = "DFORMERPP_ATTENTION"
BACKENDS = ("plain", "numba", "triton")


def depth_guided_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pooled_key: Tensor,
    pooled_value: Tensor,
    window_bias: Tensor,
    window_extra: Tensor,
    position_bias: SeparableBias,
    backend: str | None = None,
) -> Tensor:
    """Attends to the neighbours in a window and to all pooled tokens under one softmax.

    Args:
        query, key, value: (batch, rows, columns, heads, channels). Scores are plain dot products.
        pooled_key, pooled_value: (batch, pooled rows, pooled columns, heads, channels).
        window_bias: (heads, cells of the window), added to the neighbours' scores.
        window_extra: (cells, batch, rows, columns, heads), added to the neighbours' weights after the softmax.
        position_bias: added to the pooled keys' scores.
        backend: "plain", "numba" or "triton". By default $DFORMERPP_ATTENTION, else numba on a CPU, else plain.
            What a kernel cannot do goes to the plain form.

    Returns:
        The weighted values, shaped like `value`.
    """
    backend = choose_backend(backend, value, window_bias.shape[1])
    if backend == "plain":
        return plain_attention(query, key, value, pooled_key, pooled_value, window_bias, window_extra, position_bias)
    dtype = value.dtype if backend == "triton" else torch.float32
    pooled = (each.flatten(1, 2).transpose(1, 2) for each in (pooled_key, pooled_value))
    tokens = (_contiguous(each, dtype) for each in (query, key, value, *pooled))
    window = (_contiguous(each, torch.float32) for each in (window_bias, window_extra.movedim(0, -1)))
    kernels = import_module(f"dformerpp.ops.kernels.{backend}.attention")  # each library takes a while to import
    return _Fused.apply(kernels, *tokens, *window, position_bias.by_column(), *position_bias.row_taps()).to(value.dtype)


def choose_backend(asked: str | None, value: Tensor, cells: int = CELLS) -> str:
    # Triton's kernel is not a default, because it has not yet passed and won on a real GPU.
    backend = asked or os.environ.get(OVERRIDE) or "numba"
    if backend not in BACKENDS:
        raise InputError(f"{OVERRIDE}: {unknown('back end', backend, BACKENDS)}")
    if (value.shape[-1], cells) != (CHANNELS, CELLS) or value.dtype == torch.float64 or torch.compiler.is_compiling():
        return "plain"
    if backend == "triton" and not find_spec("triton"):
        raise InputError(f"{OVERRIDE} is triton, which is not installed. Unset it, or: pip install triton")
    if backend == "triton" and (value.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"):
        return "triton"
    if backend == "numba" and value.is_cpu:
        return "numba"
    return "plain"


def _contiguous(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()


class _Fused(torch.autograd.Function):
    """The kernels sum in float32. Of the attention map, only each query's log-sum-exp is kept."""

    @staticmethod
    def forward(ctx: Any, kernels: Any, *tensors: Tensor) -> Tensor:
        operands = Operands(*tensors)
        output = torch.empty_like(operands.query, dtype=torch.float32)
        log_sums = output.new_empty(output.shape[:-1])
        kernels.forward(operands, output, log_sums)
        ctx.kernels = kernels
        ctx.save_for_backward(*tensors, output, log_sums)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, output, log_sums = ctx.saved_tensors
        operands = Operands(*tensors)
        d_tokens = [output.new_zeros(each.shape) for each in operands[:5]]
        d_window, d_extra = (torch.zeros_like(operands.extra) for _ in range(2))
        d_bias = output.new_zeros(len(output), *operands.by_column.shape)
        ctx.kernels.backward(operands, output, log_sums, grads[0].contiguous(), *d_tokens, d_window, d_extra, d_bias)
        return None, *d_tokens, d_window.sum((0, 1, 2)), d_extra, d_bias.sum(0), None, None
