import os

import pytest
import torch

from dformerpp import launchers
from support import use_gpus


def under_srun(monkeypatch, **variables):
    step = {"STEP_ID": 0, "STEP_NUM_TASKS": 4, "STEP_NUM_NODES": 1, "PROCID": 3, "LOCALID": 3, "NTASKS": 4}
    for name, value in (step | variables).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    for name in "MASTER_ADDR", "MASTER_PORT":
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("job", ["train.sh", "interactive", "bash"])
def test_a_step_of_srun_is_known_by_its_own_variables(job, monkeypatch):
    under_srun(
        monkeypatch, JOB_NAME=job, NNODES=8, NODELIST="a[1-8]", STEP_NODELIST="gpu[07-09,12],b", STEP_NUM_NODES=3
    )
    place = launchers.launched_place()
    assert (place.rank, place.processes, place.local_processes, place.address) == (3, 4, 2, "gpu07")


def test_the_shell_of_an_allocation_is_alone(monkeypatch):
    under_srun(monkeypatch, STEP_ID=4294967290)
    assert launchers.launched_place() is None
    under_srun(monkeypatch, PTY_PORT=1234)
    monkeypatch.setattr(os, "isatty", lambda _: True)
    assert launchers.launched_place() is None


@pytest.mark.parametrize(("visible", "asked", "taken"), [(1, "cuda", 0), (4, "cuda", 3), (8, "cuda:2", 5)])
def test_each_process_takes_a_gpu_that_it_can_see(visible, asked, taken, monkeypatch):
    under_srun(monkeypatch)
    use_gpus(monkeypatch, visible)
    assert launchers.launched_place().device(torch.device(asked)) == torch.device("cuda", taken)
