"""Running the model over a frame once, at several scales, or window by window."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.data.images import Size

SIDE_MULTIPLE = 32
CoarseLogits = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class Passes:
    scales: tuple[float, ...] = ()
    """Each is run plain and flipped. With none, the frame is run once as it is."""
    windows: bool = False
    """Whether to slide a window of the reference size over the frame."""
    limit_size: bool = True
    """Whether weights that work at each frame's own size scale very large frames down."""


def run_passes(model: CoarseLogits, inputs: Tensor, passes: Passes, window: Size) -> Tensor:
    """(classes, rows, columns) scores for one encoded frame: mean probabilities over scales, else logits."""
    if not passes.scales:
        return (_slide(model, inputs, window) if passes.windows else model(inputs))[0]
    size = inputs.shape[2:]
    total = torch.zeros((), device=inputs.device)
    for scale in passes.scales:
        sides = [max(1, math.ceil(int(scale * side) / SIDE_MULTIPLE)) * SIDE_MULTIPLE for side in size]
        pair = _stretch(inputs, sides)
        pair = torch.cat([pair, pair.flip(3)])  # as one batch, so that both use one expansion of the bias
        if passes.windows and (sides[0] < window[0] or sides[1] < window[1]):
            pair = _stretch(pair, window)
        logits = _slide(model, pair, window) if passes.windows else model(pair)
        for one in logits[:1], logits[1:].flip(3):
            at_input_size = F.interpolate(one, pair.shape[2:], mode="bilinear")
            total = total + _stretch(at_input_size, size)[0].permute(1, 2, 0).softmax(-1)
    return total.permute(2, 0, 1) / (2 * len(passes.scales))


def _stretch(image: Tensor, size: Sequence[int]) -> Tensor:
    # The authors align corners in their test-time resizes, and nowhere inside the model.
    return F.interpolate(image, size, mode="bilinear", align_corners=True)


def _slide(model: CoarseLogits, inputs: Tensor, window: Size) -> Tensor:
    """Logits at the size of `inputs`, averaged where windows overlap."""
    total, visits = None, torch.zeros_like(inputs[:1, :1])
    for rows, columns in product(*map(_spans, inputs.shape[2:], window)):
        tile = inputs[:, :, rows, columns]
        logits = F.interpolate(model(tile), tile.shape[2:], mode="bilinear")
        if total is None:
            total = logits.new_zeros(len(inputs), *inputs.shape[2:], logits.shape[1]).permute(0, 3, 1, 2)
        total[:, :, rows, columns] += logits
        visits[:, :, rows, columns] += 1
    assert total is not None
    return total.div_(visits)


def _spans(length: int, window: int) -> list[slice]:
    """Windows two thirds of their length apart. The last one moves back to fit."""
    last = max(length - window, 0)
    return [slice(start, start + window) for start in [*range(0, last, 2 * window // 3), last]]
