"""Making batches, in threads.

Decoding and resizing release Python's lock. Loader processes would need shared memory, which a container hardly has,
would die of the signal that asks a run to save, and on Windows and macOS would run the user's script again.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from dformerpp.devices import CPU, one_thread_a_frame
from dformerpp.threads import Item, Outcome, read_ahead, usable_cores
from dformerpp.training.settings.fields import Settings

Sample = tuple[Tensor, ...]
Mapper = Callable[[Callable[[int], Any], Sequence[int]], Iterable[Any]]
MOST_WORKERS = 8


def side_by_side(make: Callable[[Item], Outcome], items: Sequence[Item], device: torch.device = CPU) -> list[Outcome]:
    with one_thread_a_frame(device) as threads, ThreadPoolExecutor(threads) as pool:
        return list(pool.map(make, items))


class SampleSource(ABC):
    @abstractmethod
    def __getitem__(self, position: int) -> Sample: ...

    def __getitems__(self, positions: Sequence[int], mapper: Mapper = side_by_side) -> list[Sample]:
        """The samples of one batch. `mapper` spreads the work over threads."""
        return list(mapper(self.__getitem__, positions))


def loader_workers(settings: Settings, device: torch.device) -> int:
    """On a CPU, loading in the background would only take cores from the model."""
    if settings.workers is not None:
        return settings.workers
    return max(1, min(MOST_WORKERS, usable_cores() // torch.cuda.device_count())) if device.type == "cuda" else 0


def batches(
    source: SampleSource, positions: Iterable[Sequence[int]], workers: int = 0, device: torch.device = CPU
) -> Generator[list[Tensor], None, None]:
    """With `workers`, that many threads make the next batches while the caller works on this one."""

    def stacked(some: Sequence[int], mapper: Mapper) -> list[Tensor]:
        parts = [torch.stack(tensors) for tensors in zip(*source.__getitems__(some, mapper), strict=True)]
        if device.type != "cuda":
            return parts
        with torch.cuda.device(device):  # a new thread would pin through the first GPU
            return [part.pin_memory() for part in parts]

    if not workers:
        yield from (stacked(some, side_by_side) for some in positions)
        return
    threads = torch.get_num_threads()
    # PyTorch keeps a count for each thread, and one for those that start later, which is restored below.
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,))
    try:
        for making in read_ahead(lambda some: stacked(some, pool.map), positions):
            yield making.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        torch.set_num_threads(threads)
