import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dformerpp.training.losses import balancing_weights, segmentation_loss


def batch():
    torch.manual_seed(0)
    labels = torch.randint(-1, 3, (3, 4, 5))
    labels[1], labels[2, :2] = -1, -1
    return torch.randn(3, 6, 4, 5, requires_grad=True), labels


def test_coarse_loss_is_cross_entropy_on_the_logits_grid():
    logits, labels = batch()
    enlarged = labels.repeat_interleave(3, 1).repeat_interleave(3, 2)
    expected = 9 * F.cross_entropy(logits, labels, ignore_index=-1, reduction="sum")
    torch.testing.assert_close(segmentation_loss(logits, enlarged, coarse=True, dice=0), expected)


@pytest.mark.parametrize("coarse", [False, True])
def test_dice_averages_over_the_classes_of_each_image(coarse):
    logits, labels = batch()
    expected = F.cross_entropy(logits, labels, ignore_index=-1, reduction="sum")
    for probabilities, truth in zip(logits.softmax(1)[::2], labels[::2], strict=True):
        labelled = truth >= 0
        scores = [
            2 * probabilities[c][truth == c].sum() / (probabilities[c][labelled].sum() + (truth == c).sum())
            for c in truth[labelled].unique()
        ]
        expected = expected + 0.5 * labelled.sum() * (1 - torch.stack(scores).mean())
    ours = segmentation_loss(logits, labels, coarse=coarse, dice=0.5)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (ours, expected)))


@pytest.mark.parametrize("coarse", [False, True])
def test_class_weights_and_smoothing_are_pytorchs(coarse):
    (logits, labels), weights = batch(), torch.rand(6)
    expected = F.cross_entropy(logits, labels, weights, ignore_index=-1, reduction="sum", label_smoothing=0.2)
    ours = segmentation_loss(logits, labels, coarse=coarse, dice=0, smoothing=0.2, class_weights=weights)
    torch.testing.assert_close(ours, expected)


def test_balancing_favours_rare_classes_and_keeps_the_average_weight():
    pixels = np.array([900, 100, 0])
    weights = balancing_weights(pixels, 0.5)
    assert (weights[1] / weights[0], weights[2], pixels @ weights) == pytest.approx((3, 0, 1000))
