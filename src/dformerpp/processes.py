"""Running one job in one process or several, whoever starts them: we, torchrun or SLURM."""

import logging
import os
import pickle
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from dformerpp.allocator import keep_freed_memory, kept_megabytes
from dformerpp.claims import claimed
from dformerpp.console import log, log_to_terminal, quiet_loggers
from dformerpp.errors import InputError
from dformerpp.launchers import Place, launched_place
from dformerpp.threads import Outcome, usable_cores

if TYPE_CHECKING:
    from lightning_fabric import Fabric

JOB, RESULT, ERROR, STOP = "job", "result", "error", "stop"
SECONDS_BETWEEN_LOOKS = 0.05


def process_count(devices: int, device: torch.device) -> int:
    """How many processes the job will have, over all nodes."""
    if place := launched_place():
        return place.processes
    if devices < 1:
        raise InputError(f"devices is {devices}. Use 1 or more.")
    present = {"cuda": torch.cuda.device_count() - (device.index or 0), "mps": 1}.get(device.type, devices)
    if devices > present:
        raise InputError(f"{devices} devices from {device} on were asked for, but there are {present}. Ask for fewer.")
    return devices


def is_main_process() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    place = launched_place()
    return place is None or place.rank == 0


@contextmanager
def only_main_process_logs() -> Iterator[None]:
    with nullcontext() if is_main_process() else quiet_loggers(log.name):
        yield


def claimed_by_main_process(folder: Path | None) -> AbstractContextManager[None]:
    """Only the main process writes, so it claims the folder for them all."""
    return claimed(folder) if folder and is_main_process() else nullcontext()


def launch(job: "Callable[[Fabric], Outcome]", device: torch.device, devices: int, precision: str) -> Outcome:
    """Runs `job(fabric)` in every process and returns the first one's result."""
    place = launched_place()
    if place or devices == 1:
        with _fabric(device, precision, place) as fabric:
            return job(fabric)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # By file, because PyTorch would hold a descriptor open for every tensor that it passes to a process.
    # So is the request to stop: on Windows, a signal from another process kills at once.
    with tempfile.TemporaryDirectory() as name, on_stop_signal(lambda _: Path(name, STOP).touch()):
        folder = Path(name)
        (folder / JOB).write_bytes(pickle.dumps((job, device, precision, log.getEffectiveLevel(), kept_megabytes())))
        try:
            torch.multiprocessing.start_processes(_run_spawned, (devices, port, folder), devices, start_method="spawn")
        except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException):
            if not (folder / ERROR).exists():
                raise
            raise pickle.loads((folder / ERROR).read_bytes()) from None
        if not (folder / RESULT).exists():
            raise KeyboardInterrupt  # the only way for a spawned process to end quietly without a result
        outcome: Outcome = pickle.loads((folder / RESULT).read_bytes())
        return outcome


@contextmanager
def _fabric(device: torch.device, precision: str, place: Place | None) -> Iterator["Fabric"]:
    import lightning_fabric  # takes seconds, and one process can evaluate without it

    threads = torch.get_num_threads()
    try:
        with quiet_loggers(lightning_fabric.__name__, level=logging.WARNING):
            yield _start_fabric(device, precision, place)
    finally:
        if place:  # the processes of a node have shared out its cores
            torch.set_num_threads(threads)


def _start_fabric(device: torch.device, precision: str, place: Place | None) -> "Fabric":
    from lightning_fabric import Fabric
    from lightning_fabric.plugins import MixedPrecision
    from lightning_fabric.plugins.environments import LightningEnvironment

    class ExactInputs(MixedPrecision):
        """Fabric would round a model's inputs to 16 bits, which is too coarse for the slopes of depth."""

        def convert_input(self, data: Any) -> Any:
            return data

    plugins: list[Any] = []
    if precision != "fp32":
        plugins.append(ExactInputs("bf16-mixed" if precision == "bf16" else "16-mixed", device.type))
    device = place.device(device) if place else device
    common: dict[str, Any] = {
        "accelerator": device.type,
        "devices": [device.index or 0] if device.type == "cuda" else 1,
    }
    if place is None:  # inside a SLURM allocation, Fabric would otherwise expect srun
        return Fabric(plugins=[*plugins, LightningEnvironment()], **common)

    rank, address, port = place.rank, place.address, place.port

    class OneDeviceEach(LightningEnvironment):
        """Each process stands as a node of its own. Fabric's view of SLURM needs all GPUs visible, and equal nodes."""

        creates_processes_externally = True
        main_address, main_port = address, port

        def local_rank(self) -> int:
            return 0

        def node_rank(self) -> int:
            return rank

    threads_are_set = "OMP_NUM_THREADS" in os.environ  # Fabric is about to set it, as for a node of one process
    fabric = Fabric(strategy="ddp", num_nodes=place.processes, plugins=[*plugins, OneDeviceEach()], **common)
    fabric.launch()
    if not threads_are_set:
        torch.set_num_threads(max(1, usable_cores() // place.local_processes))
    return fabric


def summed(numbers: Sequence[float], fabric: "Fabric") -> list[float]:
    """Each number summed over the processes."""
    if fabric.world_size == 1:
        return list(numbers)
    totals = torch.tensor(numbers, dtype=torch.float64, device=fabric.device)
    torch.distributed.all_reduce(totals)
    return totals.tolist()


def _run_spawned(rank: int, processes: int, port: int, folder: Path) -> None:
    job, device, precision, log_level, megabytes = pickle.loads((folder / JOB).read_bytes())
    log_to_terminal(logging.ERROR if rank else log_level)
    keep_freed_memory(megabytes)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job started in the background inherits `ignore`
    threading.Thread(target=_interrupt_at, args=(folder / STOP,), daemon=True).start()
    place = Place(
        rank=rank, processes=processes, local_rank=rank, local_processes=processes, address="127.0.0.1", port=port
    )
    try:
        with _fabric(device, precision, place) as fabric:
            outcome = job(fabric)
    except (InputError, OSError) as error:
        mine = folder / f"{ERROR}-{rank}"
        mine.write_bytes(pickle.dumps(error))
        mine.replace(folder / ERROR)
        raise
    if rank == 0:
        (folder / RESULT).write_bytes(pickle.dumps(outcome))
    torch.distributed.destroy_process_group()  # left to the interpreter's exit, its threads can abort the process


def _interrupt_at(request: Path) -> None:
    while not request.exists():
        time.sleep(SECONDS_BETWEEN_LOOKS)
    signal.raise_signal(signal.SIGINT)


@contextmanager
def on_stop_signal(handle: Callable[[int], None]) -> Iterator[None]:
    """Calls `handle(signal number)` on Ctrl-C and SIGTERM, in place of stopping."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if in_main_thread else []
    before = [signal.signal(number, lambda number, _: handle(number)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
