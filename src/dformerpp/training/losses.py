"""The segmentation loss. It is a sum over labelled pixels, so it does not matter how a batch is split."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.data.readers.labels import IGNORED
from dformerpp.ops import resized_cross_entropy

# A class with less than this share of an even split is weighted as if it had that much.
RAREST_SHARE = 0.01


def balancing_weights(class_pixels: np.ndarray, power: float) -> tuple[float, ...]:
    """Each class's frequency to the `-power`, scaled so that the average pixel still weighs one."""
    weights = class_pixels.clip(RAREST_SHARE * class_pixels.mean()) ** -power
    weights[class_pixels == 0] = 0  # smoothing would otherwise teach the model to predict what it has never seen
    return tuple((weights / np.average(weights, weights=class_pixels)).tolist())


def segmentation_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    coarse: bool,
    dice: float,
    smoothing: float = 0,
    class_weights: Tensor | None = None,
) -> Tensor:
    """Cross-entropy, plus `dice` times the Dice loss of the classes that each image holds.

    With `coarse`, the cross-entropy samples the labels at the logits' size, in place of enlarging the logits.
    """
    if coarse:
        total = logits.new_zeros((), dtype=torch.float32)
    else:
        total = resized_cross_entropy(logits, labels, IGNORED, weight=class_weights, label_smoothing=smoothing)
    if not coarse and not dice:
        return total

    # Both other terms are means over each image's cells, weighted by the image's number of labelled pixels.
    sampled = F.interpolate(labels[:, None].float(), logits.shape[2:], mode="nearest-exact").flatten(1).long()
    labelled, truth = (sampled != IGNORED).float(), sampled.clamp_min(0)
    pixels = (labels != IGNORED).sum((1, 2))
    log_probabilities = logits.float().permute(0, 2, 3, 1).flatten(1, 2).log_softmax(-1)
    log_right = log_probabilities.gather(-1, truth[..., None])[..., 0]
    if coarse:
        # By hand, because the Dice loss needs the same log-probabilities.
        weights = logits.new_ones(logits.shape[1], dtype=torch.float32) if class_weights is None else class_weights
        likelihood = log_right * weights[truth]
        if smoothing:
            likelihood = likelihood.lerp((log_probabilities * weights).mean(-1), smoothing)
        total = total - (pixels * (likelihood * labelled).sum(1) / labelled.sum(1).clamp_min(1)).sum()
    if dice:
        with torch.autocast(logits.device.type, enabled=False):
            predicted = (labelled[:, None] @ log_probabilities.exp())[:, 0]
        true = torch.zeros_like(predicted).scatter_add(1, truth, labelled)
        overlap = torch.zeros_like(predicted).scatter_add(1, truth, log_right.exp() * labelled)
        misses = (1 - 2 * overlap / (predicted + true).clamp_min(1)) * (true > 0)
        total = total + dice * (pixels * misses.sum(1) / (true > 0).sum(1).clamp_min(1)).sum()
    return total


def teaching_loss(logits: Tensor, teachers: Tensor, seen: Tensor) -> Tensor:
    """Each image's mean divergence from the teacher's probabilities, over the (batch, rows, columns) `seen` cells."""
    ours, theirs = (each.float().permute(0, 2, 3, 1).log_softmax(-1) for each in (logits, teachers))
    divergence = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)
    return (divergence * seen).sum((1, 2)) / seen.sum((1, 2)).clamp_min(1)
