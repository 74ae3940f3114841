"""A linear layer that takes the fastest route on the device at hand."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on a (batch, rows, columns, channels) map."""
    if (
        tokens.is_cpu
        and tokens.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
    ):
        # As a convolution, to reach oneDNN. fp32 products go to MKL, which runs at half speed on AMD processors.
        image, kernel = tokens.contiguous().permute(0, 3, 1, 2), weight.contiguous()[:, :, None, None]
        return torch.mkldnn_convolution(image, kernel, bias, (0, 0), (1, 1), (1, 1), 1).permute(0, 2, 3, 1)
    return F.linear(tokens, weight, bias)
