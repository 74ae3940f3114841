"""Running a model over a frame once, at several scales, or window by window."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.inference.passes import Passes
from dformerpp.inference.score_map import ScoreMap, Tile
from dformerpp.ops import resized_bands
from dformerpp.schema import Size

SIDE_MULTIPLE = 32
CoarseLogits = Callable[[Tensor], Tensor]


def run_passes(
    model: CoarseLogits,
    inputs: Tensor,
    passes: Passes,
    window: Size,
    frame_size: Size,
    mirrored: Sequence[int] | None = None,
) -> ScoreMap:
    """The scores of one encoded frame: mean probabilities over scales, else logits.

    `mirrored` is each class's number in a flipped frame, where left and right are different classes.
    """
    if passes.scales:
        return _score_map(_mean_over_scales(model, inputs, passes, window, mirrored), frame_size, are_logits=False)
    if not passes.windows:
        return _score_map(model(inputs)[0], frame_size)
    if (inputs.shape[2], inputs.shape[3]) != frame_size:
        return _score_map(_mean_over_windows(model, inputs, window)[0], frame_size)
    # At the frame's full resolution, the logits of all classes might not fit in memory.
    tiles = [Tile(rows, columns, logits[0].cpu().numpy()) for rows, columns, logits in _slide(model, inputs, window)]
    return ScoreMap(frame_size, tiles)


def _score_map(scores: Tensor, size: Size, *, are_logits: bool = True) -> ScoreMap:
    score_map = ScoreMap.whole(scores.cpu().numpy(), size, are_logits=are_logits)
    if scores.is_cpu:
        return score_map
    # A GPU picks the labels in a fraction of the time that NumPy takes.
    winners = torch.cat([band.argmax(1).short() for band in resized_bands(scores, size)])
    return replace(score_map, known_winners=winners.cpu().numpy())


def _mean_over_scales(
    model: CoarseLogits, inputs: Tensor, passes: Passes, window: Size, mirrored: Sequence[int] | None
) -> Tensor:
    size = inputs.shape[2:]
    total = torch.zeros((), device=inputs.device)
    for scale in passes.scales:
        sides = [max(1, math.ceil(int(scale * side) / SIDE_MULTIPLE)) * SIDE_MULTIPLE for side in size]
        pair = _stretch(inputs, sides)
        pair = torch.cat([pair, pair.flip(3)])  # as one batch, so that both use one expansion of the bias
        if passes.windows and (sides[0] < window[0] or sides[1] < window[1]):
            pair = _stretch(pair, window)
        logits = _mean_over_windows(model, pair, window) if passes.windows else model(pair)
        flipped = logits[1:, list(mirrored)] if mirrored else logits[1:]
        for one in logits[:1], flipped.flip(3):
            at_input_size = F.interpolate(one, pair.shape[2:], mode="bilinear")
            total = total + _stretch(at_input_size, size)[0].permute(1, 2, 0).softmax(-1)
    return total.permute(2, 0, 1) / (2 * len(passes.scales))


def _stretch(image: Tensor, size: Sequence[int]) -> Tensor:
    # The authors align corners in their test-time resizes, and nowhere inside the model.
    return F.interpolate(image, size, mode="bilinear", align_corners=True)


def _mean_over_windows(model: CoarseLogits, inputs: Tensor, window: Size) -> Tensor:
    """The logits at the size of `inputs`."""
    windows = list(_slide(model, inputs, window))
    visits = inputs.new_zeros(inputs.shape[2:])
    total = inputs.new_zeros(*windows[0][2].shape[:2], *visits.shape)
    for rows, columns, logits in windows:
        total[:, :, rows, columns] += F.interpolate(logits, visits[rows, columns].shape, mode="bilinear")
        visits[rows, columns] += 1
    return total / visits


def _slide(model: CoarseLogits, inputs: Tensor, window: Size) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each window's rows, columns and coarse logits."""
    for rows, columns in product(_spans(inputs.shape[2], window[0]), _spans(inputs.shape[3], window[1])):
        yield rows, columns, model(inputs[:, :, rows, columns])


def _spans(length: int, window: int) -> list[slice]:
    """Windows two thirds of their length apart. The last one moves back to fit."""
    last = max(length - window, 0)
    return [slice(start, min(start + window, length)) for start in [*range(0, last, 2 * window // 3), last]]
