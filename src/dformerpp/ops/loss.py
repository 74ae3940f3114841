"""Cross-entropy of resized logits, without ever holding them at the labels' size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.ops.bands import resized_bands


def resized_cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int, **options: Any) -> Tensor:
    """The summed loss of (batch, classes, h, w) logits, resized bilinearly to (batch, H, W) labels.

    `options` are those of `F.cross_entropy`.
    """
    return _ResizedCrossEntropy.apply(logits.float(), labels, {"ignore_index": ignore_index, **options})


class _ResizedCrossEntropy(torch.autograd.Function):
    """Takes each band's gradient at once, while the band is still in cache."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, options: dict[str, Any]) -> Tensor:
        total, grad = logits.new_zeros(()), torch.zeros_like(logits)
        with torch.enable_grad(), torch.autocast(logits.device.type, enabled=False):
            for scores, truth, image_grad in zip(logits.detach(), labels, grad, strict=True):
                scores, top = scores.detach().requires_grad_(), 0
                for band in resized_bands(scores, truth.shape):
                    target = truth[top : top + len(band)].long()
                    loss = F.cross_entropy(band, target, reduction="sum", **options)
                    image_grad.add_(torch.autograd.grad(loss, scores)[0])
                    total += loss.detach()
                    top += len(band)
        ctx.save_for_backward(grad)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return grads[0] * ctx.saved_tensors[0], None, None
