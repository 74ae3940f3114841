"""Scores from one integer confusion matrix over all frames."""

import csv
import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dformerpp.data.readers.labels import IGNORED, Classes
from dformerpp.evaluation.protocols import PROTOCOLS

FORMULA_STARTS = ("=", "+", "-", "@")


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """int64 pixel counts, [true class, predicted class], without the ignored pixels."""
    cells = (truth.astype(np.int64) - IGNORED) * classes + predicted
    return np.bincount(cells.ravel(), minlength=(classes + 1) * classes).reshape(-1, classes)[1:]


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

    @property
    def iou(self) -> np.ndarray:
        """Per class. NaN for one that is neither in the labels nor predicted."""
        return self._share(self.confusion.sum(0) + self.confusion.sum(1) - self.confusion.diagonal())

    @property
    def miou(self) -> float:
        return self._mean(self.iou)

    @property
    def pixel_accuracy(self) -> float:
        return float(100 * self.confusion.trace() / self.confusion.sum())

    @property
    def mean_accuracy(self) -> float:
        return self._mean(self._share(self.confusion.sum(1)))

    def _share(self, totals: np.ndarray) -> np.ndarray:
        return np.where(totals > 0, 100 * self.confusion.diagonal() / totals.clip(1), np.nan)

    def _mean(self, per_class: np.ndarray) -> float:
        return float(np.nanmean(np.nan_to_num(per_class) if PROTOCOLS[self.protocol].absent_is_zero else per_class))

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

    def caveats(self) -> list[str]:
        """What a reader of these scores has to know."""
        caveats = self.leak_caveats()
        if absent := int(np.isnan(self.iou).sum()):
            rule = "count as 0 in" if PROTOCOLS[self.protocol].absent_is_zero else "stay out of"
            caveats.append(f"Classes marked n/a ({absent}) are neither labelled nor predicted, and {rule} the means.")
        if invented := int(((self.confusion.sum(1) == 0) & (self.confusion.sum(0) > 0)).sum()):
            caveats.append(f"Classes that are predicted but absent from these labels ({invented}) have an IoU of 0.")
        return caveats

    def as_csv(self) -> str:
        """The rows of `per_class`, for a spreadsheet."""
        text = io.StringIO()
        table = csv.writer(text, lineterminator="\r\n")
        table.writerow(["value", "name", "iou", "pixels"])
        for row in self.as_dict()["per_class"]:
            name = row["name"]
            if name.startswith(FORMULA_STARTS):
                name = f"'{name}"  # or a spreadsheet would run it
            table.writerow([row["value"], name, "n/a" if row["iou"] is None else row["iou"], row["pixels"]])
        return text.getvalue()

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        per_class = zip(self.classes.keys, self.classes.names, self.iou.tolist(), self.confusion.sum(1), strict=True)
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
            "per_class": [
                {"value": value, "name": name, "iou": None if math.isnan(iou) else iou, "pixels": int(pixels)}
                for value, name, iou, pixels in per_class
            ],
        }
