"""How many cores there are, and reading and writing many files in threads."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """Those that SLURM or a container has allotted, which may be far fewer than the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # there is no such file, or it says "max"
        quota, period = map(int, CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


READING_THREADS = min(8, usable_cores())


def read_ahead(read: Callable[[Item], Outcome], items: Iterable[Item], threads: int = 1) -> Iterator[Future[Outcome]]:
    """`read(item)` for each item in order, with a few under way at any time, so that memory stays flat."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield from _submitted(pool, read, items, threads)
    finally:
        # After an error, the garbage collector ends this generator, in any thread. Waiting there can deadlock.
        pool.shutdown(wait=False)


@contextmanager
def writing_behind(
    write: Callable[[Item], Outcome], items: Iterable[Item], threads: int = 1
) -> Iterator[Iterator[Future[Outcome]]]:
    """As `read_ahead`, but the block ends only once no thread is writing: its claim on the folder ends next."""
    with ThreadPoolExecutor(threads) as pool:
        yield _submitted(pool, write, items, threads)


def _submitted(
    pool: ThreadPoolExecutor, work: Callable[[Item], Outcome], items: Iterable[Item], threads: int
) -> Iterator[Future[Outcome]]:
    waiting = deque[Future[Outcome]]()
    for item in items:
        waiting.append(pool.submit(work, item))
        if len(waiting) > 2 * threads:
            yield waiting.popleft()
    yield from waiting


def compute_threads() -> int:
    """For ONNX Runtime and OpenVINO: as many as the program allows. 0 leaves it to them: one for each physical core."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(asked)
    return 0 if usable_cores() == os.cpu_count() else usable_cores()
