"""PyTorch's devices: choosing one, and its switches, generators and threads, which are always put back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dformerpp.console import log
from dformerpp.device_names import parse_device
from dformerpp.errors import InputError, root_cause
from dformerpp.launchers import launched_place

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MOST_CPU_FRAMES_AT_ONCE = 8
GPU_ADVICE = "Update its driver, or install a build of PyTorch that supports the card."
CPU = torch.device("cpu")


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is a CUDA GPU, else Apple's, else the CPU: the first on which PyTorch can compute."""
    present = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name == "auto":
        for device in (torch.device(kind) for kind in ("cuda", "mps") if present[kind]):
            if not (fault := _why_unusable(device)):
                return device
            log.warning(f"PyTorch cannot use the {device} device ({fault}), so this runs on the CPU. {GPU_ADVICE}")
        return torch.device("cpu")
    kind, index = parse_device(str(name))
    if index >= present[kind]:
        raise InputError(f"PyTorch finds no device {name} on this machine. Use the device `auto` or `cpu`.")
    if fault := _why_unusable(torch.device(name)):
        raise InputError(f"PyTorch cannot use the device {name} ({fault}). {GPU_ADVICE} Or use the device `cpu`.")
    return torch.device(name)


def _why_unusable(device: torch.device) -> str | None:
    """PyTorch counts a GPU even if its driver or the card is too old for this build. Only computing on it tells."""
    if device == torch.device("cuda") and (place := launched_place()):
        device = place.device(device)  # not every process should take memory on the first GPU
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return root_cause(error)
    return None


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16. Where it is emulated, it is slower than fp32."""
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_tile"))
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@contextmanager
def tensor_float32(device: torch.device, allowed: bool) -> Iterator[None]:
    """Whether CUDA may round the inputs of fp32 products to ten bits. By default its convolutions do."""
    if device.type != "cuda":
        yield
        return
    # PyTorch has two sets of switches, and its older getters raise once the two disagree. Inductor calls one.
    # The older setters move both sets.
    matmul: Any = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    before = [(backend, backend.fp32_precision) for backend in (matmul, cudnn.conv, cudnn.rnn)]
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = (precision == "tf32" for _, precision in before[:2])
        for backend, precision in before:
            backend.fp32_precision = precision


@contextmanager
def own_random_numbers(device: torch.device = CPU) -> Iterator[None]:
    """The block may call `seed_random_numbers`, and the caller's own random numbers go on as they would have."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        yield


def seed_random_numbers(seed: int, device: torch.device = CPU) -> None:
    """`torch.manual_seed` for the CPU and `device` alone."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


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
