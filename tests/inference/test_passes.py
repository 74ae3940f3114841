"""Scales and windows against step-by-step versions of the authors' protocol, on a stand-in model."""

import pytest
import torch
import torch.nn.functional as F

from dformerpp.evaluation.protocols import PROTOCOLS
from dformerpp.inference import score_map
from dformerpp.inference.passes import ONE_PASS, Passes
from dformerpp.inference.runtimes.pytorch.run_passes import run_passes

KERNEL = torch.randn(3, 4, 8, 8, generator=torch.Generator().manual_seed(0)) / 4


def model(inputs):
    """Not symmetric, and each output depends on the whole window."""
    return F.conv2d(inputs, KERNEL, stride=8) + 20 * inputs[:, :3].mean((2, 3), keepdim=True)


def logits(inputs):
    return F.interpolate(model(inputs), inputs.shape[2:], mode="bilinear", align_corners=False)


def resized(image, size):
    return F.interpolate(image, size, mode="bilinear", align_corners=True)


def windowed(inputs, window):
    height, width = inputs.shape[2:]
    total, count = torch.zeros(1, 3, height, width), torch.zeros(height, width)
    strides = [int(2 / 3 * side) for side in window]
    for row in range(max(height - window[0] + strides[0] - 1, 0) // strides[0] + 1):
        for column in range(max(width - window[1] + strides[1] - 1, 0) // strides[1] + 1):
            bottom, right = min(row * strides[0] + window[0], height), min(column * strides[1] + window[1], width)
            top, left = max(bottom - window[0], 0), max(right - window[1], 0)
            total[..., top:bottom, left:right] += logits(inputs[..., top:bottom, left:right])
            count[top:bottom, left:right] += 1
    return total / count


def scores(model, inputs, protocol, window):
    found = run_passes(model, inputs, PROTOCOLS[protocol].passes, window, tuple(inputs.shape[2:]))
    return torch.cat([torch.from_numpy(band) for _, band in found.bands()]).transpose(0, 1)


def frame(size):
    return torch.randn(1, 4, *size, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("size", [(48, 64), (40, 150), (112, 106), (131, 200)])
def test_sliding_windows(size, monkeypatch):
    monkeypatch.setattr(score_map, "BAND_NUMBERS", 7 * 3 * size[1])  # bands that cut through the windows
    ours = scores(model, frame(size), "sliding", (48, 64))
    torch.testing.assert_close(ours, windowed(frame(size), (48, 64))[0])


def test_the_authors_scales_with_windows():
    inputs, window, total = frame((100, 140)), (96, 96), 0
    for size in (64, 96), (96, 128), (128, 160), (128, 192), (160, 224):
        for flip in lambda image: image, lambda image: image.flip(3):
            scaled = flip(resized(inputs, size))
            if size[0] < window[0]:
                scaled = resized(scaled, window)
            total = total + resized(flip(windowed(scaled, window)), (100, 140)).softmax(1)
    torch.testing.assert_close(scores(model, inputs, "paper-sliding", window), total[0] / 10)


def test_nyu_gets_the_authors_five_sizes():
    sizes = []
    scores(lambda x: sizes.append(tuple(x.shape)) or model(x), frame((480, 640)), "paper", (480, 640))
    assert sizes == [(2, 4, *size) for size in [(256, 320), (384, 480), (480, 640), (608, 800), (736, 960)]]


def test_a_gpu_picks_the_labels_that_numpy_would(monkeypatch):
    inputs = frame((48, 64))
    on_cpu = run_passes(model, inputs, ONE_PASS, (48, 64), (96, 128))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    on_gpu = run_passes(model, inputs, ONE_PASS, (48, 64), (96, 128))
    assert on_cpu.known_winners is None
    assert on_gpu.known_winners.dtype == on_cpu.winners().dtype
    assert (on_gpu.winners() == on_cpu.winners()).all()


def test_the_flipped_pass_of_a_protocol_swaps_them_back():
    def which_side_is_bright(images):
        left = (images[..., :16].mean((1, 2, 3)) - images[..., 16:].mean((1, 2, 3)))[:, None, None, None]
        return 20 * torch.cat([left, -left], 1).expand(-1, -1, 8, 8)

    inputs = (torch.arange(32) < 16).float().expand(1, 4, 32, 32)
    scores = run_passes(which_side_is_bright, inputs, Passes(scales=(1,)), (32, 32), (32, 32), (1, 0))
    assert scores.probabilities()[0].min() > 0.99
