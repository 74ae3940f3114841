"""Tuning the C allocator. That lasts for the whole process, so only the command does it unasked."""

import ctypes
import os
import platform

from dformerpp.errors import InputError

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD = -1, -3, 32 << 20  # of glibc's mallopt
INFERENCE_MEGABYTES, TRAINING_MEGABYTES = 192, 2047
_kept_megabytes = 0


def keep_freed_memory(megabytes: int = TRAINING_MEGABYTES) -> None:
    """Makes models faster on a CPU, by having this process keep up to so much freed memory for reuse.

    glibc would hand each layer's memory back to the system, and touching fresh pages is slow. This does nothing with
    another C library, or if a `MALLOC_` or `GLIBC_TUNABLES` variable is set.

    Args:
        megabytes: up to 2047, which training can use. 192 is enough for predicting.
    """
    global _kept_megabytes
    if not 0 <= megabytes <= TRAINING_MEGABYTES:
        raise InputError(f"megabytes is {megabytes}. Use 0 to {TRAINING_MEGABYTES}.")
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if megabytes <= _kept_megabytes or is_tuned or platform.libc_ver()[0] != "glibc":
        return
    _kept_megabytes = megabytes
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD)
    libc.mallopt(M_TRIM_THRESHOLD, megabytes << 20)


def kept_megabytes() -> int:
    """The most that `keep_freed_memory` has been asked for in this process."""
    return _kept_megabytes
