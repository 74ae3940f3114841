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
from dformerpp.evaluation.metrics import Scores, confusion_matrix
from dformerpp.evaluation.protocols import PROTOCOLS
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
    alter: Callable[[str, Frame], Frame] = lambda _, frame: frame,
) -> Scores:
    """Every process must call this, and every one gets the whole result. `alter` may spoil each named frame first."""
    classes = len(dataset.classes.names)
    notes, provenance = DepthNotes(segmenter.config), segmenter.provenance

    def read(name: str) -> Frame:
        frame = dataset.read(name)
        dataset.likeness(name, frame.rgb)  # while its pixels are at hand
        return alter(name, frame)

    def count(reading: Future[Frame]) -> np.ndarray:
        frame = reading.result()
        assert frame.labels is not None
        notes.add(frame)
        predicted = segmenter.segment(frame, PROTOCOLS[protocol].passes).class_numbers
        return confusion_matrix(frame.labels, predicted, classes)

    confusion, accuracy = np.zeros((classes, classes), np.int64), {}
    mine = names[rank::processes]
    with one_thread_a_frame(torch.device(segmenter.device)) as threads, progress("Scoring", len(mine)) as advance:
        countings = read_ahead(count, read_ahead(read, mine, FRAME_READERS), threads)
        for name, counting in zip(mine, countings, strict=True):
            counts = counting.result()
            confusion += counts
            accuracy[name] = float(100 * counts.trace() / counts.sum()) if counts.any() else math.nan
            advance()
    notes.tell()
    trained = dataset.frames_matching(mine, provenance.any_trained)
    alike = set(dataset.frames_matching(mine, provenance.look_alikes)).difference(trained)
    validated = dataset.frames_matching(mine, provenance.any_validated if split == "test" else ())
    leaks = np.array([len(trained), len(alike), len(validated)])
    if processes > 1:
        shares: list[Any] = [None] * processes
        torch.distributed.all_gather_object(shares, (confusion, accuracy, leaks))
        confusion = np.sum([share[0] for share in shares], 0)
        accuracy = {name: value for share in shares for name, value in share[1].items()}
        leaks = np.sum([share[2] for share in shares], 0)
    if not confusion.any():
        raise InputError(f"Every label in the {split} frames of {dataset.root} is ignored. Score labelled frames.")
    return Scores(
        confusion, dataset.classes, protocol, split, {name: accuracy[name] for name in names}, *leaks.tolist()
    )
