"""Scoring a list of frames, each exactly once, in one process or shared among several."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch.distributed

from dformerpp.console import progress
from dformerpp.data.dataset import Dataset
from dformerpp.data.frames import Frame
from dformerpp.errors import InputError
from dformerpp.evaluation.metrics import Scores, confusion_matrix
from dformerpp.evaluation.protocols import PROTOCOLS
from dformerpp.files import read_ahead
from dformerpp.inference.segmenter import Segmenter

MOST_CPU_FRAMES_AT_ONCE = 8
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
) -> Scores:
    """Every process must call this, and every one gets the whole result."""
    classes = len(dataset.classes.names)

    def count(reading: Future[Frame]) -> np.ndarray:
        frame = reading.result()
        assert frame.labels is not None
        predicted = segmenter.segment(frame, PROTOCOLS[protocol].passes).class_numbers
        return confusion_matrix(frame.labels, predicted, classes)

    confusion, accuracy = np.zeros((classes, classes), np.int64), {}
    mine = names[rank::processes]
    with _one_thread_a_frame(segmenter.device) as threads, progress("Scoring", len(mine)) as advance:
        countings = read_ahead(count, read_ahead(dataset.read, mine, READING_THREADS), threads)
        for name, counting in zip(mine, countings, strict=True):
            counts = counting.result()
            confusion += counts
            accuracy[name] = float(100 * counts.trace() / counts.sum()) if counts.any() else math.nan
            advance()
    if processes > 1:
        shares: list[Any] = [None] * processes
        torch.distributed.all_gather_object(shares, (confusion, accuracy))
        confusion = np.sum([share[0] for share in shares], 0)
        accuracy = {name: value for share in shares for name, value in share[1].items()}
    if not confusion.any():
        raise InputError(f"Every label in the {split} frames of {dataset.root} is ignored. Score labelled frames.")
    return Scores(confusion, dataset.classes, protocol, split, {name: accuracy[name] for name in names})


@contextmanager
def _one_thread_a_frame(device: torch.device) -> Iterator[int]:
    """Yields how many frames to score side by side.

    A CPU rounds differently when threads share one product. With a thread to each frame instead, the scores
    are the same to the last pixel for any number of cores and processes, and no core waits for another.
    """
    if device.type != "cpu":
        yield 1
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield min(threads, MOST_CPU_FRAMES_AT_ONCE)
    finally:
        torch.set_num_threads(threads)
