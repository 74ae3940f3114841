"""Scoring a list of frames, each exactly once, in one process or shared among several."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch.distributed

from dformerpp.console import progress
from dformerpp.data.dataset import Dataset
from dformerpp.data.frames import Frame
from dformerpp.devices import one_thread_a_frame
from dformerpp.errors import InputError
from dformerpp.evaluation.metrics import Scores, confusion_matrix
from dformerpp.evaluation.protocols import PROTOCOLS
from dformerpp.files import read_ahead
from dformerpp.inference.segmenter import Segmenter, warn_of_blank_depth

READING_THREADS = 2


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
    blanks: list[str] = []

    def count(reading: Future[Frame]) -> np.ndarray:
        frame = reading.result()
        assert frame.labels is not None
        blanks.extend([frame.name] * segmenter.misses_depth(frame))
        predicted = segmenter.segment(frame, PROTOCOLS[protocol].passes).class_numbers
        return confusion_matrix(frame.labels, predicted, classes)

    confusion, accuracy = np.zeros((classes, classes), np.int64), {}
    mine = names[rank::processes]
    with one_thread_a_frame(segmenter.device) as threads, progress("Scoring", len(mine)) as advance:
        countings = read_ahead(
            count, read_ahead(lambda name: alter(name, dataset.read(name)), mine, READING_THREADS), threads
        )
        for name, counting in zip(mine, countings, strict=True):
            counts = counting.result()
            confusion += counts
            accuracy[name] = float(100 * counts.trace() / counts.sum()) if counts.any() else math.nan
            advance()
    warn_of_blank_depth(blanks)
    if processes > 1:
        shares: list[Any] = [None] * processes
        torch.distributed.all_gather_object(shares, (confusion, accuracy))
        confusion = np.sum([share[0] for share in shares], 0)
        accuracy = {name: value for share in shares for name, value in share[1].items()}
    if not confusion.any():
        raise InputError(f"Every label in the {split} frames of {dataset.root} is ignored. Score labelled frames.")
    trained = set(segmenter.provenance.trained)
    seen = sum(dataset.fingerprint(name) in trained for name in names) if trained else 0
    return Scores(confusion, dataset.classes, protocol, split, {name: accuracy[name] for name in names}, seen)
