"""How much of a score rests on the depth."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.datasets.splits import evenly
from dformerpp.data.frames import Frame
from dformerpp.data.readers.depth import Depth
from dformerpp.evaluation.metrics import Scores
from dformerpp.evaluation.scoring import score
from dformerpp.inference.segmenter import Segmenter

MOST_FRAMES = 40


@dataclass(frozen=True)
class DepthWorth:
    frames: int
    miou: float
    miou_without_depth: float


def depth_worth(segmenter: Segmenter, dataset: Dataset, scores: Scores) -> DepthWorth | None:
    """Scores up to `MOST_FRAMES` of the scored frames again, with depth that is all holes."""
    if not segmenter.config.variant.uses_depth:
        return None
    labelled = [name for name, accuracy in scores.frame_accuracy.items() if not math.isnan(accuracy)]
    names = evenly(labelled, MOST_FRAMES)
    measure = partial(score, segmenter, dataset, names, scores.split, scores.protocol)
    with_depth = scores if names == labelled else measure(alter=lambda _, frame: frame)
    return DepthWorth(len(names), _labelled_miou(with_depth), _labelled_miou(measure(alter=_hide_depth)))


def _labelled_miou(scores: Scores) -> float:
    """Classes that are only predicted are left out, so that both means are over the same ones."""
    return float(scores.iou[~np.isnan(scores.recall)].mean())


def _hide_depth(_name: str, frame: Frame) -> Frame:
    return replace(frame, depth=Depth(np.full_like(frame.depth.values, np.nan), frame.depth.kind))
