"""Choosing where and in which precision to compute."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch

from dformerpp.errors import InputError, unknown

Precision = Literal["fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MOST_CPU_FRAMES_AT_ONCE = 8
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD = -1, -3, 32 << 20  # of glibc's mallopt
INFERENCE_MEGABYTES, TRAINING_MEGABYTES = 192, 2047
_kept_bytes = 0


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is a CUDA GPU, else Apple's, else the CPU."""
    present = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name == "auto":
        return torch.device(next(kind for kind, count in present.items() if count))
    kind, _, index = str(name).partition(":")
    if kind not in present or not (index or "0").isdecimal():
        raise InputError(unknown("device", str(name), ["auto", *present]))
    if int(index or 0) >= present[kind]:
        raise InputError(f"PyTorch finds no device {name} on this machine. Use the device `auto` or `cpu`.")
    return torch.device(name)


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16. Where it is emulated, it is slower than fp32."""
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def keep_freed_memory(megabytes: int) -> None:
    """Has glibc keep so much freed memory for reuse, unless the user has tuned it.

    It would hand the memory of each layer back to the system, and touching fresh pages can cost a third of a frame.
    """
    global _kept_bytes
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith(("MALLOC_", "GLIBC_TUN")) for name in os.environ):
        _kept_bytes = max(_kept_bytes, megabytes << 20)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, _kept_bytes)


def check_precision(precision: str, device: torch.device) -> None:
    if precision not in (known := ("auto", *get_args(Precision))):
        raise InputError(unknown("precision", precision, known))
    if precision == "fp16" and device.type == "cpu":
        raise InputError("The precision fp16 is for GPUs. On a CPU, use bf16 or fp32.")


@contextmanager
def tensor_float32(device: torch.device, allowed: bool) -> Iterator[None]:
    """Whether CUDA may round the inputs of fp32 products to ten bits. By default its convolutions do."""
    backends = [torch.backends.cuda.matmul, torch.backends.cudnn.conv] if device.type == "cuda" else []  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


@contextmanager
def one_thread_a_frame(device: torch.device) -> Iterator[int]:
    """Yields how many frames to work on side by side.

    A CPU rounds differently when threads share one product. With a thread to each frame instead, the results
    are the same to the last bit for any number of cores and processes, and no core waits for another.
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
