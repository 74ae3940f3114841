"""Scores under depth that is shifted, full of holes or noisy."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np

from dformerpp.analysis.figures import Analysis, SeveralWeights, each_of, panels, plain, save, writes
from dformerpp.data.frames import Frame
from dformerpp.data.readers.depth import Depth
from dformerpp.data.sensor import holes
from dformerpp.errors import InputError, unknown
from dformerpp.evaluation.api import frames_to_score
from dformerpp.evaluation.scoring import score
from dformerpp.files import StrPath
from dformerpp.inference.segmenter import Segmenter
from dformerpp.token_cache import DEFAULT_GIGABYTES, TokenCache
from dformerpp.weights.sources import open_weights


def shifted(values: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Moved either way along each axis by up to `share` of the side. What comes into view is a hole."""
    down, right = np.rint(share * rng.uniform(-1, 1, 2) * values.shape)
    move = np.array([[1, 0, right], [0, 1, down]])
    return cv2.warpAffine(values, move, values.shape[::-1], flags=cv2.INTER_NEAREST, borderValue=[np.nan])


def holed(values: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    return np.where(holes(values, share, rng), np.float32("nan"), values)


def noisy(values: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    return values * np.exp(share * rng.standard_normal(values.shape, np.float32))


@dataclass(frozen=True)
class Fault:
    apply: Callable[[np.ndarray, float, np.random.Generator], np.ndarray]
    measure: str
    levels: tuple[float, ...]


FAULTS = {
    "shift": Fault(shifted, "largest shift, % of each side", (2, 5, 10, 20)),
    "holes": Fault(holed, "% of the pixels", (10, 20, 40, 60)),
    "noise": Fault(noisy, "deviation, % of the distance", (0.5, 1, 2, 5)),
}


@writes("robustness")
def analyze_robustness(
    dataset: StrPath,
    weights: SeveralWeights = None,
    *,
    out: StrPath,
    faults: Sequence[str] | None = None,
    levels: Sequence[float] | None = None,
    split: str | None = None,
    limit: int | None = None,
    device: str = "auto",
) -> Analysis:
    """Scores each of `weights` on clean depth, and under each fault at each of `levels`, in per cent."""
    faults, levels = faults or list(FAULTS), levels or []
    for name in faults:
        if name not in FAULTS:
            raise InputError(unknown("fault", name, FAULTS))
    if not all(0 < level <= 100 for level in levels):
        raise InputError(f"The levels are {list(levels)}. Give per cents above 0, and up to 100.")
    figure, every = panels([f"Depth with {name}" for name in faults])
    rows = []
    for loaded in [open_weights(each) for each in each_of(weights)]:
        data, chosen_split, names = frames_to_score(dataset, loaded, split, limit)
        # The colour stays the same, so a frozen encoder need see each frame only once.
        segmenter = Segmenter(loaded, device, token_cache=TokenCache(int(DEFAULT_GIGABYTES * 1e9)))
        measure = partial(score, segmenter, data, names, chosen_split)
        clean = measure().miou
        for name, axes in zip(faults, every, strict=True):
            fault, curve = FAULTS[name], {0.0: clean}
            for level in sorted(levels or fault.levels):
                curve[level] = measure(alter=partial(_spoil, fault, level / 100)).miou
            axes.plot(list(curve), list(curve.values()), marker="o", label=plain(loaded.source))
            axes.set(xlabel=fault.measure, ylabel="mIoU")
            common = {"weights": loaded.source, "split": chosen_split, "frames": len(names), "fault": name}
            rows += [common | {"level": level, "miou": miou} for level, miou in curve.items()]
    every[0].legend(fontsize=8)
    return save(out, "robustness", figure, rows)


def _spoil(fault: Fault, share: float, name: str, frame: Frame) -> Frame:
    """A frame has the same draw at every level and for all weights."""
    values = fault.apply(frame.depth.values, share, np.random.default_rng(zlib.crc32(name.encode())))
    return replace(frame, depth=Depth(values.astype(np.float32), frame.depth.kind))
