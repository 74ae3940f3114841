"""Scores from one integer confusion matrix over all frames."""

import csv
import io
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dformerpp.data.readers.labels import IGNORED, Classes
from dformerpp.errors import listing
from dformerpp.evaluation.protocols import PROTOCOLS
from dformerpp.evaluation.regions import REGION_COUNTS, SMALLEST_REGION

FORMULA_STARTS = ("=", "+", "-", "@")
CSV_COLUMNS = ("value", "name", "iou", "pixels", "precision", "recall", *(f"regions_{kind}" for kind in REGION_COUNTS))
UNLEARNT_IOU = 5


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """int64 pixel counts, [true class, predicted class], without the ignored pixels."""
    cells = (truth.astype(np.int64) - IGNORED) * classes + predicted
    return np.bincount(cells.ravel(), minlength=(classes + 1) * classes).reshape(-1, classes)[1:]


class WorstClass(NamedTuple):
    """The class with the lowest IoU in one frame."""

    number: int
    iou: float
    wrong_pixels: int


def worst_class(confusion: np.ndarray) -> WorstClass | None:
    """Of the classes that are more than a speck in one frame. Of equally bad ones, the largest."""
    right = confusion.diagonal()
    union = confusion.sum(0) + confusion.sum(1) - right
    candidates = [
        WorstClass(number, float(100 * right[number] / union[number]), int(union[number] - right[number]))
        for number in np.flatnonzero(union >= SMALLEST_REGION).tolist()
    ]
    return min(candidates, key=badness, default=None)


def badness(worst: WorstClass) -> tuple[float, int]:
    """A sort key that puts the worst first."""
    return worst.iou, -worst.wrong_pixels


@dataclass(frozen=True)
class Scores:
    """Scores in per cent."""

    confusion: np.ndarray
    classes: Classes
    protocol: str
    split: str
    frame_accuracy: dict[str, float]
    """Each frame's share of right pixels, or NaN where all are ignored."""
    trained_frames: int = 0
    """How many of the scored frames the weights were trained on."""
    look_alike_frames: int = 0
    """How many others show the scene of a training frame."""
    validated_frames: int = 0
    """How many of the test frames the weights' run validated on."""
    regions: np.ndarray | None = None
    """(classes, 3): how many connected regions were found, missed and false."""
    worst_classes: dict[str, WorstClass] = field(default_factory=dict)
    """By frame."""
    dataset_classes: Classes | None = None
    """The dataset's own, which need not be the weights' `classes`."""

    @cached_property
    def is_shared(self) -> np.ndarray:
        """Per class, whether the dataset has it. Only those are scored."""
        matches = (self.dataset_classes or self.classes).matches(self.classes)
        return np.isin(range(len(self.confusion)), list(matches.values()))

    @property
    def iou(self) -> np.ndarray:
        """Per class. NaN for one that is neither in the labels nor predicted."""
        return self._share(self.confusion.sum(0) + self.confusion.sum(1) - self.confusion.diagonal())

    @property
    def precision(self) -> np.ndarray:
        """Per class: the share of its predicted pixels that are right. NaN for one that is never predicted."""
        return self._share(self.confusion.sum(0))

    @property
    def recall(self) -> np.ndarray:
        """Per class: the share of its labelled pixels that are found. NaN for one that is not in the labels."""
        return self._share(self.confusion.sum(1))

    @property
    def miou(self) -> float:
        return self._mean(self.iou)

    @property
    def pixel_accuracy(self) -> float:
        return float(100 * self.confusion.trace() / self.confusion.sum())

    @property
    def mean_accuracy(self) -> float:
        return self._mean(self.recall)

    def _share(self, totals: np.ndarray) -> np.ndarray:
        return np.where(self.is_shared & (totals > 0), 100 * self.confusion.diagonal() / totals.clip(1), np.nan)

    def _mean(self, per_class: np.ndarray) -> float:
        shared = per_class[self.is_shared]
        return float(np.nanmean(np.nan_to_num(shared) if PROTOCOLS[self.protocol].absent_is_zero else shared))

    def leak_caveats(self) -> list[str]:
        """Why these scores may be higher than those of new scenes."""
        caveats = []
        if self.trained_frames:
            caveats.append(
                f"The weights were trained on {self.trained_frames} of these {len(self.frame_accuracy)} frames, "
                "so the scores flatter them."
            )
        if self.look_alike_frames:
            caveats.append(
                f"{self.look_alike_frames} of these {len(self.frame_accuracy)} frames look like training frames, as "
                "those of one clip do, so the scores flatter the weights. For a true one, score other scenes."
            )
        if self.validated_frames:
            caveats.append(
                f"{self.validated_frames} of these test frames were validation frames of the run. "
                "If those picked its best weights, the scores flatter them."
            )
        return caveats

    def unlearnt_caveats(self) -> list[str]:
        """A line for each labelled class that the weights hardly ever get right."""
        lines = []
        for number in np.flatnonzero((self.iou < UNLEARNT_IOU) & (self.confusion.sum(1) > 0)):
            pixels, names = self.confusion[number], self.classes.names
            taken_for = int(pixels.argmax())
            if taken_for == number:
                cause = f"only {self.precision[number]:.0f}% of the pixels that are given it are right"
            else:
                cause = f"{pixels[taken_for] / pixels.sum():.0%} of it is taken for {names[taken_for]}"
            lines.append(f"The class {names[number]} has not been learnt: in these frames, {cause}.")
        return lines

    def caveats(self) -> list[str]:
        """What a reader of these scores has to know."""
        caveats = self._unshared_caveats() + self.leak_caveats()
        if absent := np.count_nonzero(self.is_shared & np.isnan(self.iou)):
            rule = "count as 0 in" if PROTOCOLS[self.protocol].absent_is_zero else "stay out of"
            caveats.append(
                f"Classes without an IoU ({absent}) are neither labelled nor predicted, and {rule} the means."
            )
        if invented := np.count_nonzero(np.isnan(self.recall) & (self.iou == 0)):
            caveats.append(f"Classes that are predicted but absent from these labels ({invented}) have an IoU of 0.")
        return caveats + self.unlearnt_caveats()

    def _unshared_caveats(self) -> list[str]:
        own = self.dataset_classes or self.classes
        matches, caveats = own.matches(self.classes), []
        if unknown := [name for number, name in enumerate(own.names) if number not in matches]:
            caveats.append(f"The weights do not know {listing(unknown)}, so those pixels are not scored.")
        if lacking := [name for name, shared in zip(self.classes.names, self.is_shared, strict=True) if not shared]:
            caveats.append(
                f"The dataset has no {listing(lacking)}. Those classes are not scored, but predicting one is a miss."
            )
        return caveats

    def per_class(self) -> list[dict[str, Any]]:
        """A row for each class that is scored. None stands for n/a."""
        shares = {"iou": self.iou, "precision": self.precision, "recall": self.recall}
        pixels, rows = self.confusion.sum(1), []
        for number in np.flatnonzero(self.is_shared):
            row: dict[str, Any] = {
                "value": self.classes.keys[number],
                "name": self.classes.names[number],
                "pixels": int(pixels[number]),
            }
            row |= {key: None if math.isnan(each[number]) else float(each[number]) for key, each in shares.items()}
            if self.regions is not None:
                row |= {f"regions_{kind}": int(n) for kind, n in zip(REGION_COUNTS, self.regions[number], strict=True)}
            rows.append(row)
        return rows

    def as_csv(self) -> str:
        """The rows of `per_class`, for a spreadsheet."""
        text = io.StringIO()
        table = csv.DictWriter(text, CSV_COLUMNS, lineterminator="\r\n")
        table.writeheader()
        for row in self.per_class():
            if row["name"].startswith(FORMULA_STARTS):
                row["name"] = f"'{row['name']}"  # or a spreadsheet would run it
            table.writerow({key: "n/a" if value is None else value for key, value in row.items()})
        return text.getvalue()

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "miou": self.miou,
            "pixel_accuracy": self.pixel_accuracy,
            "mean_accuracy": self.mean_accuracy,
            "protocol": self.protocol,
            "split": self.split,
            "frames": len(self.frame_accuracy),
            "trained_frames": self.trained_frames,
            "look_alike_frames": self.look_alike_frames,
            "validated_frames": self.validated_frames,
            "per_class": self.per_class(),
            "caveats": self.caveats(),
        }
