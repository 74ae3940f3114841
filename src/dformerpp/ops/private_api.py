"""The only use of PyTorch's private operators, which any release may rename or change.

Each is tried once on a small input. Unless it gives the answer of the public call, callers use that call instead.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.console import log
from dformerpp.errors import root_cause
from dformerpp.threads import Outcome

TYPICAL_TOKENS = 1200
TRIAL_TOLERANCE = 0.05  # wide enough for bf16; an operator whose arguments have changed is far outside it


class OneDnn:
    """oneDNN's CPU operators. They cannot be exported, and autocast does not apply to them."""

    def __init__(self) -> None:
        self._linear = torch.ops.mkldnn._linear_pointwise
        self._reorder = torch.ops.mkldnn._reorder_linear_weight
        self._fused_convolution = torch.ops.mkldnn._convolution_pointwise
        self._convolution = torch.mkldnn_convolution

    def pack(self, weight: Tensor) -> Tensor:
        return self._reorder(weight, TYPICAL_TOKENS)

    def linear(self, tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """It has no gradient."""
        return self._linear(tokens, weight, bias, "none", [], "")

    def pointwise_convolution(self, image: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        return self._convolution(image, kernel, bias, (0, 0), (1, 1), (1, 1), 1)

    def depthwise_gelu(self, image: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        """It has no gradient."""
        padding = stride = dilation = [1, 1]
        return self._fused_convolution(image, kernel, bias, padding, stride, dilation, len(kernel), "gelu", [], "none")


@cache
def onednn(dtype: torch.dtype) -> OneDnn | None:
    """The operators, if they work for `dtype` on this machine."""

    def trial() -> OneDnn | None:
        if not torch.backends.mkldnn.is_available():
            return None
        if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return None
        operators, tokens, weight, bias = OneDnn(), _ramp(dtype, 3, 4), _ramp(dtype, 4, 4), _ramp(dtype, 4)
        image, pointwise, depthwise = _ramp(dtype, 1, 4, 3, 3), _ramp(dtype, 4, 4, 1, 1), _ramp(dtype, 4, 1, 3, 3)
        _compare(operators.linear(tokens, weight), F.linear(tokens, weight))
        _compare(operators.linear(tokens, operators.pack(weight), bias), F.linear(tokens, weight, bias))
        _compare(operators.pointwise_convolution(image, pointwise, bias), F.conv2d(image, pointwise, bias))
        convolved = F.conv2d(image, depthwise, bias, padding=1, groups=4)
        _compare(operators.depthwise_gelu(image, depthwise, bias), F.gelu(convolved))
        return operators

    return _probe(f"oneDNN operators for {dtype}", trial)


def softmax_backward(grad: Tensor, weights: Tensor) -> Tensor:
    """The gradient of the scores whose softmax over the last axis is `weights`."""
    if fused := _fused_softmax_backward():
        return fused(grad, weights, -1, weights.dtype)
    return _plain_softmax_backward(grad, weights)


def _plain_softmax_backward(grad: Tensor, weights: Tensor) -> Tensor:
    return weights * (grad - (grad * weights).sum(-1, keepdim=True))


@cache
def _fused_softmax_backward() -> Callable[..., Tensor] | None:
    def trial() -> Callable[..., Tensor]:
        fused, grad = torch._softmax_backward_data, 10 * _ramp(torch.float32, 2, 3)
        weights = _ramp(torch.float32, 2, 3).softmax(-1)
        _compare(fused(grad, weights, -1, weights.dtype), _plain_softmax_backward(grad, weights))
        return fused

    return _probe("fused gradient of the softmax", trial)


def _probe(name: str, trial: Callable[[], Outcome | None]) -> Outcome | None:
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            found = trial()
    except (AttributeError, TypeError, RuntimeError) as error:
        log.warning(
            f"PyTorch {torch.__version__}'s {name} cannot be used ({root_cause(error)}). "
            "Its public calls do that work, more slowly."
        )
        return None
    log.debug(f"Using PyTorch's {name}." if found else f"This machine has no {name}. Using the public calls.")
    return found


def _ramp(dtype: torch.dtype, *shape: int) -> Tensor:
    """Numbers that differ, without a draw from the caller's generator."""
    return torch.linspace(-1, 1, math.prod(shape), dtype=dtype, device="cpu").view(shape)


def _compare(found: Tensor, expected: Tensor) -> None:
    if not torch.allclose(found, expected, rtol=TRIAL_TOLERANCE, atol=TRIAL_TOLERANCE):
        raise RuntimeError("the answer is not that of the public call")
