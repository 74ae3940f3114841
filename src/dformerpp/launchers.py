"""Where this process stands among those that torchrun or SLURM's srun has started."""

import math
import os
import re
from dataclasses import dataclass

import torch

# SLURM numbers its special steps, such as the shell of salloc, from here on.
FIRST_SPECIAL_STEP = 0xFFFFFFF0
FIRST_PORT, PORTS = 15_000, 15_000


@dataclass(frozen=True, kw_only=True)
class Place:
    rank: int
    processes: int
    local_rank: int
    """Among the processes on this node."""
    local_processes: int
    address: str
    port: int
    """Where the processes meet."""

    def device(self, asked: torch.device) -> torch.device:
        """The processes of a node take its GPUs in turn, from the one asked for. Each may see only its own."""
        if asked.type != "cuda":
            return asked
        return torch.device("cuda", ((asked.index or 0) + self.local_rank) % torch.cuda.device_count())


def launched_place() -> Place | None:
    """None unless several copies of this program have been started."""
    place = _under_torchrun() if "TORCHELASTIC_RUN_ID" in os.environ else _under_srun()
    return place if place and place.processes > 1 else None


def _under_torchrun() -> Place:
    return Place(
        rank=int(os.environ["RANK"]),
        processes=int(os.environ["WORLD_SIZE"]),
        local_rank=int(os.environ["LOCAL_RANK"]),
        local_processes=int(os.environ["LOCAL_WORLD_SIZE"]),
        address=os.environ.get("MASTER_ADDR", "127.0.0.1"),
        port=int(os.environ.get("MASTER_PORT", FIRST_PORT)),
    )


def _under_srun() -> Place | None:
    """By the step's own variables. The job's describe the whole allocation, of which a step may take a part."""
    step = int(os.environ.get("SLURM_STEP_ID", 0))
    typed_in_a_shell = "SLURM_PTY_PORT" in os.environ and os.isatty(0)  # that of `srun --pty bash`
    if "SLURM_STEP_NUM_TASKS" not in os.environ or not 0 <= step < FIRST_SPECIAL_STEP or typed_in_a_shell:
        return None
    processes = int(os.environ["SLURM_STEP_NUM_TASKS"])
    own_port = FIRST_PORT + (101 * int(os.environ.get("SLURM_JOB_ID", 0)) + step) % PORTS
    return Place(
        rank=int(os.environ["SLURM_PROCID"]),
        processes=processes,
        local_rank=int(os.environ["SLURM_LOCALID"]),
        local_processes=math.ceil(processes / int(os.environ["SLURM_STEP_NUM_NODES"])),
        address=os.environ.get("MASTER_ADDR") or _first_host(os.environ.get("SLURM_STEP_NODELIST", "127.0.0.1")),
        port=int(os.environ.get("MASTER_PORT", own_port)),
    )


def _first_host(hosts: str) -> str:
    """`gpu07` of `gpu[07-09,12],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]
