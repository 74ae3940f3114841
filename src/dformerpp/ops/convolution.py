"""The middle of every MLP."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.ops.linear import suits_onednn


def depthwise_gelu(image: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """GELU of a zero-padded depthwise 3x3 convolution. For inference on a CPU, the two are one pass."""
    if torch.is_grad_enabled() or not suits_onednn(image) or _has_arm_kernels():
        # On the image, not on tokens: after a change of axes, OpenVINO would move the numbers for GELU.
        return F.gelu(F.conv2d(image, kernel, bias, padding=1, groups=len(kernel)))
    kernel, ones = kernel.to(image.dtype), [1, 1]
    return torch.ops.mkldnn._convolution_pointwise(
        image, kernel, bias, ones, ones, ones, len(kernel), "gelu", [], "none"
    )


def _has_arm_kernels() -> bool:
    """Arm's library has no fused operations, so asking for one gets oneDNN's slow reference code."""
    return bool(torch.ops.mkldnn._is_mkldnn_acl_supported())
