"""Compiling Numba kernels, and running them on PyTorch's tensors and threads.

A kernel takes (start, stop, operands, sizes, results) and does the units of work from start to stop. Each has a twin
that shares them among threads: Numba caches no function that takes another as an argument.
"""

import threading
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

NUMBERS_IN_CACHE_LINE = 16

# A kernel inlines code and constants from the other files of `kernels/`.
_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_SOURCE_CHECKSUM = zlib.crc32(b"".join(file.read_bytes() for file in _SOURCES))

inlined = numba.njit(inline="always")
_one_launch_at_a_time = threading.Lock()  # not all of Numba's thread pools take two


def kernel(function: Callable[..., None], **options: bool) -> Any:
    # Numba's cache watches only the function's own file, and names its entries after the function.
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:08x}"
    compile_with = partial(numba.njit, function, nogil=True, error_model="numpy", **options)
    try:
        return compile_with(cache=True)
    except RuntimeError:  # no folder may be written to
        return compile_with()


@inlined
def aligned(count: int) -> Any:
    """Zeros that start on a cache line, so that no vector lies across two."""
    numbers = np.zeros(count + NUMBERS_IN_CACHE_LINE, np.float32)
    return numbers[NUMBERS_IN_CACHE_LINE - np.intp(numbers.ctypes.data) // 4 % NUMBERS_IN_CACHE_LINE :]


def launch(
    whole: Callable[..., None],
    in_parts: Callable[..., None],
    units: int,
    operands: Sequence[Tensor],
    sizes: tuple[int, ...],
    results: Sequence[Tensor],
) -> None:
    """The tensors must be contiguous. The kernel sees them flat."""
    inputs, outputs = (tuple(each.detach().view(-1).numpy() for each in group) for group in (operands, results))
    threads = torch.get_num_threads()
    if threads == 1:
        whole(0, units, inputs, sizes, outputs)
        return
    with _one_launch_at_a_time:
        callers_count = numba.get_num_threads()
        parts = min(threads, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
        numba.set_num_threads(parts)
        try:
            in_parts(parts, units, inputs, sizes, outputs)
        finally:
            numba.set_num_threads(callers_count)
    if torch.get_num_threads() != threads:  # Numba's first launch resets the count that both libraries share
        torch.set_num_threads(threads)
