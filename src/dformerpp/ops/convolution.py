"""The middle of every MLP."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.ops.linear import onednn_for


def depthwise_gelu(image: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """GELU of a zero-padded depthwise 3x3 convolution. For inference on a CPU, the two are one pass."""
    operators = None if torch.is_grad_enabled() else onednn_for(image)
    # Arm's library has no fused operations, so asking for one there gets oneDNN's slow reference code.
    if operators and not torch.backends.mkldnn.is_acl_available():
        return operators.depthwise_gelu(image, kernel.to(image.dtype), bias)
    # GELU comes before any change of axes, because after one OpenVINO would copy the whole map for it.
    return F.gelu(F.conv2d(image, kernel, bias, padding=1, groups=len(kernel)))
