"""Running the model over a frame once, at several scales, or window by window."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.data.frames import fitted, scaled
from dformerpp.data.images import Size
from dformerpp.inference.score_map import ScoreMap, Tile
from dformerpp.weights.format import Config

SIDE_MULTIPLE = 32
# The model's cost grows with the square of the area, so frames taken at their own size stop here.
MOST_WORKING_PIXELS = 1_000_000
LONGEST_WORKING_SIDE = 4096
CoarseLogits = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class Passes:
    scales: tuple[float, ...] = ()
    """Each is run plain and flipped. With none, the frame is run once as it is."""
    windows: bool = False
    """Whether to slide a window of the reference size over the frame."""
    limit_size: bool = True
    """Whether weights that work at each frame's own size scale very large frames down."""
    full_resolution: bool = False
    """Whether the frame keeps its size, whatever the weights' working size."""


ONE_PASS = Passes()
TILED = Passes(windows=True, full_resolution=True)


def working_size(config: Config, size: Size, passes: Passes = ONE_PASS) -> Size:
    """The size at which weights see a frame."""
    if passes.full_resolution:
        return size
    most = max(MOST_WORKING_PIXELS, 2 * math.prod(config.reference_size))
    factor = min(math.sqrt(most / math.prod(size)), LONGEST_WORKING_SIDE / max(size))
    if config.size is None and passes.limit_size and factor < 1:
        return scaled(size, factor)
    return fitted(size, config.size)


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
        return ScoreMap.whole(_mean_over_scales(model, inputs, passes, window, mirrored), frame_size, are_logits=False)
    if not passes.windows:
        return ScoreMap.whole(model(inputs)[0], frame_size)
    (tiled,) = _slide(model, inputs, window)
    return tiled if tiled.size == frame_size else ScoreMap.whole(tiled.dense(), frame_size)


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
        logits = torch.stack([each.dense() for each in _slide(model, pair, window)]) if passes.windows else model(pair)
        flipped = logits[1:, list(mirrored)] if mirrored else logits[1:]
        for one in logits[:1], flipped.flip(3):
            at_input_size = F.interpolate(one, pair.shape[2:], mode="bilinear")
            total = total + _stretch(at_input_size, size)[0].permute(1, 2, 0).softmax(-1)
    return total.permute(2, 0, 1) / (2 * len(passes.scales))


def _stretch(image: Tensor, size: Sequence[int]) -> Tensor:
    # The authors align corners in their test-time resizes, and nowhere inside the model.
    return F.interpolate(image, size, mode="bilinear", align_corners=True)


def _slide(model: CoarseLogits, inputs: Tensor, window: Size) -> list[ScoreMap]:
    """The logits of each image, at the size of `inputs`."""
    spans = list(product(*map(_spans, inputs.shape[2:], window)))
    logits = [model(inputs[:, :, rows, columns]) for rows, columns in spans]
    size = inputs.shape[2], inputs.shape[3]
    return [
        ScoreMap(size, [Tile(rows, columns, each) for (rows, columns), each in zip(spans, image, strict=True)])
        for image in zip(*logits, strict=True)
    ]


def _spans(length: int, window: int) -> list[slice]:
    """Windows two thirds of their length apart. The last one moves back to fit."""
    last = max(length - window, 0)
    return [slice(start, min(start + window, length)) for start in [*range(0, last, 2 * window // 3), last]]
