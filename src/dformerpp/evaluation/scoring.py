"""Scoring a list of frames, each exactly once, in one process or shared among several."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch.distributed

from dformerpp.console import progress
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.frames import Frame
from dformerpp.devices import one_thread_a_frame
from dformerpp.errors import InputError
from dformerpp.evaluation.metrics import Scores, WorstClass, confusion_matrix, worst_class
from dformerpp.evaluation.protocols import PROTOCOLS
from dformerpp.evaluation.regions import REGION_COUNTS, count_regions
from dformerpp.inference.depth_notes import DepthNotes
from dformerpp.inference.segmenter import Segmenter
from dformerpp.threads import read_ahead

FRAME_READERS = 2


def score(
    segmenter: Segmenter,
    dataset: Dataset,
    names: Sequence[str],
    split: str,
    protocol: str = "single",
    *,
    rank: int = 0,
    processes: int = 1,
    alter: Callable[[str, Frame], Frame] | None = None,
) -> Scores:
    """Every process must call this, and every one gets the whole result. `alter` may spoil each named frame first."""
    classes = len(dataset.classes.names)
    notes, provenance = DepthNotes(segmenter.config), segmenter.provenance

    def read(name: str) -> Frame:
        frame = dataset.read(name)
        dataset.likeness(name, frame.rgb)  # while its pixels are at hand
        if alter:  # what is wrong with its depth is then meant
            return alter(name, frame)
        notes.add(frame)
        return frame

    def count(reading: Future[Frame]) -> tuple[np.ndarray, np.ndarray]:
        frame = reading.result()
        assert frame.labels is not None
        predicted = segmenter.segment(frame, PROTOCOLS[protocol].passes).class_numbers
        confusion = confusion_matrix(frame.labels, predicted, classes)
        return confusion, count_regions(frame.labels, predicted, confusion)

    mine, tally = names[rank::processes], _Tally(classes)
    with one_thread_a_frame(torch.device(segmenter.device)) as threads, progress("Scoring", len(mine)) as advance:
        countings = read_ahead(count, read_ahead(read, mine, FRAME_READERS), threads)
        for name, counting in zip(mine, countings, strict=True):
            tally.add_frame(name, *counting.result())
            advance()
    notes.tell()
    tally.trained = set(dataset.frames_matching(mine, provenance.any_trained))
    tally.look_alikes = set(dataset.frames_matching(mine, provenance.look_alikes))
    if split == "test":
        tally.validated = set(dataset.frames_matching(mine, provenance.any_validated))

    if processes > 1:
        tallies: list[Any] = [None] * processes
        torch.distributed.all_gather_object(tallies, tally)
        tally = _Tally(classes)
        for other in tallies:
            tally.add(other)
    if not tally.confusion.any():
        raise InputError(f"Every label in the {split} frames of {dataset.root} is ignored. Score labelled frames.")
    return Scores(
        tally.confusion,
        dataset.classes,
        protocol,
        split,
        frame_accuracy={name: tally.accuracy[name] for name in names},
        trained_frames=len(tally.trained),
        look_alike_frames=len(tally.look_alikes - tally.trained),
        validated_frames=len(tally.validated),
        regions=tally.regions,
        worst_classes={name: tally.worst_classes[name] for name in names if name in tally.worst_classes},
        dataset_classes=dataset.own_classes,
    )


class _Tally:
    """What one process has counted."""

    def __init__(self, classes: int) -> None:
        self.confusion = np.zeros((classes, classes), np.int64)
        self.regions = np.zeros((classes, len(REGION_COUNTS)), np.int64)
        self.accuracy: dict[str, float] = {}
        self.worst_classes: dict[str, WorstClass] = {}
        self.trained: set[str] = set()
        self.look_alikes: set[str] = set()
        self.validated: set[str] = set()

    def add_frame(self, name: str, confusion: np.ndarray, regions: np.ndarray) -> None:
        self.confusion += confusion
        self.regions += regions
        self.accuracy[name] = float(100 * confusion.trace() / confusion.sum()) if confusion.any() else math.nan
        if worst := worst_class(confusion):
            self.worst_classes[name] = worst

    def add(self, other: "_Tally") -> None:
        self.confusion += other.confusion
        self.regions += other.regions
        self.accuracy |= other.accuracy
        self.worst_classes |= other.worst_classes
        self.trained |= other.trained
        self.look_alikes |= other.look_alikes
        self.validated |= other.validated
