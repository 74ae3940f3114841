"""Running one job in one process or several, whoever starts them: we, torchrun or SLURM."""

import logging
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from dformerpp.console import log
from dformerpp.errors import InputError

if TYPE_CHECKING:
    from lightning_fabric import Fabric

Outcome = TypeVar("Outcome")


def launched_layout() -> tuple[int, int] | None:
    """(nodes, processes per node), if torchrun or srun has started several copies of this program."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        total, local = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    elif "SLURM_STEP_NUM_TASKS" in os.environ and os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        # Only srun sets this. Under those two job names, Fabric takes the job for an interactive shell.
        total = int(os.environ["SLURM_STEP_NUM_TASKS"])
        local = total // int(os.environ["SLURM_STEP_NUM_NODES"])
    else:
        return None
    return (total // local, local) if total > 1 else None


def launched_rank() -> tuple[int, int]:
    """This copy's number among all that torchrun or srun has started, and among those on its node."""
    names = ("RANK", "LOCAL_RANK") if "TORCHELASTIC_RUN_ID" in os.environ else ("SLURM_PROCID", "SLURM_LOCALID")
    return int(os.environ[names[0]]), int(os.environ[names[1]])


def process_count(devices: int, device: torch.device) -> int:
    """How many processes the job will have, over all nodes."""
    if layout := launched_layout():
        return layout[0] * layout[1]
    if devices < 1:
        raise InputError(f"devices is {devices}. Use 1 or more.")
    present = {"cuda": torch.cuda.device_count(), "mps": 1}.get(device.type, devices)
    if devices > present:
        raise InputError(f"{devices} {device.type} devices were asked for, but there are {present}. Ask for fewer.")
    return devices


def is_main_process() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return launched_layout() is None or launched_rank()[0] == 0


def quieten_other_processes() -> None:
    if not is_main_process():
        log.setLevel(logging.ERROR)


def launch(job: "Callable[[Fabric], Outcome]", device: torch.device, devices: int, precision: str) -> Outcome:
    """Runs `job(fabric)` in every process and returns the first one's result."""
    from lightning_fabric import Fabric  # takes seconds, and one process can evaluate without it
    from lightning_fabric.plugins import MixedPrecision
    from lightning_fabric.plugins.environments import LightningEnvironment

    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    plugins: list[Any] = []
    if precision != "fp32":
        mixed = MixedPrecision("bf16-mixed" if precision == "bf16" else "16-mixed", device.type)
        mixed.convert_input = _unchanged  # type: ignore[method-assign]
        plugins.append(mixed)
    common: dict[str, Any] = {"accelerator": device.type, "plugins": plugins}
    if layout := launched_layout():
        fabric = Fabric(strategy="ddp", num_nodes=layout[0], devices=layout[1], **common)
        fabric.launch()
        return job(fabric)
    plugins.append(LightningEnvironment())  # inside a SLURM allocation, Fabric would expect srun
    if devices == 1:
        return job(Fabric(devices=[device.index or 0] if device.type == "cuda" else 1, **common))

    def pass_on(number: int) -> None:
        for child in multiprocessing.active_children():
            if child.pid:
                os.kill(child.pid, number)

    # By file, because PyTorch would hold a descriptor open for every tensor that it passes to a process,
    # and Fabric returns results through a pipe that blocks when they are large.
    with tempfile.TemporaryDirectory() as folder, on_stop_signal(pass_on):
        fabric = Fabric(strategy="ddp_spawn", devices=devices, **common)
        (Path(folder) / "job").write_bytes(pickle.dumps(job))
        try:
            fabric.launch(partial(_run_spawned, folder=Path(folder), log_level=log.level))
        except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException):
            if not (Path(folder) / "error").exists():
                raise
            raise pickle.loads((Path(folder) / "error").read_bytes()) from None
        if not (Path(folder) / "result").exists():
            raise KeyboardInterrupt  # the only way for a spawned process to end quietly without a result
        outcome: Outcome = pickle.loads((Path(folder) / "result").read_bytes())
        return outcome


def summed(numbers: Sequence[float], fabric: "Fabric") -> list[float]:
    """Each number summed over the processes."""
    if fabric.world_size == 1:
        return list(numbers)
    totals = torch.tensor(numbers, dtype=torch.float64, device=fabric.device)
    torch.distributed.all_reduce(totals)
    return totals.tolist()


def _unchanged(data: Any) -> Any:
    # Fabric would round a model's inputs to 16 bits, which is too coarse for the slopes of depth.
    return data


def _run_spawned(fabric: "Fabric", folder: Path, log_level: int) -> None:
    log.setLevel(log_level)
    quieten_other_processes()
    try:
        outcome = pickle.loads((folder / "job").read_bytes())(fabric)
    except (InputError, OSError) as error:
        mine = folder / f"error-{fabric.global_rank}"
        mine.write_bytes(pickle.dumps(error))
        mine.replace(folder / "error")
        raise
    if fabric.is_global_zero:
        (folder / "result").write_bytes(pickle.dumps(outcome))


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
