"""The segmentation loss. It is a sum over labelled pixels, so it does not matter how a batch is split."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.data.labels import IGNORED
from dformerpp.ops import resized_cross_entropy


def segmentation_loss(logits: Tensor, labels: Tensor, *, coarse: bool, dice: float) -> Tensor:
    """Cross-entropy, plus `dice` times the Dice loss of the classes that each image holds.

    With `coarse`, the cross-entropy samples the labels at the logits' size, in place of enlarging the logits.
    """
    total = logits.new_zeros((), dtype=torch.float32) if coarse else resized_cross_entropy(logits, labels, IGNORED)
    if not coarse and not dice:
        return total
    sampled = F.interpolate(labels[:, None].float(), logits.shape[2:], mode="nearest-exact").flatten(1).long()
    labelled, truth = (sampled != IGNORED).float(), sampled.clamp_min(0)
    pixels = (labels != IGNORED).sum((1, 2))
    log_probabilities = logits.float().permute(0, 2, 3, 1).flatten(1, 2).log_softmax(-1)
    log_right = log_probabilities.gather(-1, truth[..., None])[..., 0]
    if coarse:
        total = total - (pixels * (log_right * labelled).sum(1) / labelled.sum(1).clamp_min(1)).sum()
    if dice:
        with torch.autocast(logits.device.type, enabled=False):
            predicted = (labelled[:, None] @ log_probabilities.exp())[:, 0]
        true = torch.zeros_like(predicted).scatter_add(1, truth, labelled)
        overlap = torch.zeros_like(predicted).scatter_add(1, truth, log_right.exp() * labelled)
        misses = (1 - 2 * overlap / (predicted + true).clamp_min(1)) * (true > 0)
        total = total + dice * (pixels * misses.sum(1) / (true > 0).sum(1).clamp_min(1)).sum()
    return total
