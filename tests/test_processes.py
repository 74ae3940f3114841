"""Real processes: DDP on the CPU, and runs that are killed."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import dformerpp
from dformerpp.training.run_folder import RunFolder
from support import COMMAND, PRETRAINING, QUICK, as_options, assert_same_weights, command

SETTINGS = QUICK | {"steps": 16, "batch_size": 5, "accumulate": 2, "validations": 2, "save_minutes": 0}
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def training(scenes, out, *more):
    return ["train", str(scenes), "--out", str(out), "--device", "cpu", "--resume", *as_options(SETTINGS), *more]


def start(arguments, **options):
    return subprocess.Popen(
        [*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def wait_for_steps(process, run, steps):
    deadline, metrics = time.monotonic() + 300, run / "metrics.csv"
    while not metrics.exists() or metrics.read_text().count("\n") <= steps:
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def finish(arguments, **options):
    done = command(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def two_process_run(scenes, tmp_path_factory):
    run = tmp_path_factory.mktemp("ddp")
    finish(training(scenes, run, "--devices", "2"), env=ONE_THREAD)
    return run


def test_two_processes_score_exactly_as_one(scenes, two_process_run, tmp_path):
    alone = dformerpp.evaluate(scenes, two_process_run, device="cpu")
    options = "--weights", two_process_run, "--device", "cpu", "--devices", 2, "--json", "--out", tmp_path
    assert json.loads(finish(["evaluate", scenes, *options]).stdout) == alone.as_dict()
    np.testing.assert_array_equal(json.loads((tmp_path / "scores.json").read_text())["confusion"], alone.confusion)
    assert (
        RunFolder(two_process_run).load().best
        == dformerpp.evaluate(scenes, two_process_run, split="val", device="cpu").miou
    )


@pytest.mark.slow
def test_two_processes_save_on_sigterm_and_resume_under_torchrun(scenes, two_process_run, tmp_path):
    process = start(training(scenes, tmp_path, "--devices", "2"), env=ONE_THREAD)
    wait_for_steps(process, tmp_path, 2)
    process.terminate()
    assert "--resume" in process.communicate(timeout=120)[1]
    assert process.returncode == 130
    assert RunFolder(tmp_path).load().step < SETTINGS["steps"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    arguments = [*torchrun, "--master-port", free_port(), "-m", "dformerpp", *training(scenes, tmp_path)]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=600, env=ONE_THREAD)
    assert done.stdout.count("Weights:") == 1, done.stderr
    assert_same_weights(tmp_path / "last", two_process_run / "last")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.slow
def test_two_nodes_in_the_environment_that_srun_sets(scenes, two_process_run, tmp_path):
    # As `srun -n 2` inside a larger allocation of salloc.
    job = {"NTASKS": 2, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2, "NNODES": 4, "JOB_NAME": "interactive", "LOCALID": 0}
    common = ONE_THREAD | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    tasks = [
        start(
            training(scenes, tmp_path),
            env=common | {f"SLURM_{k}": str(v) for k, v in (job | {"PROCID": n, "NODEID": n}).items()},
        )
        for n in range(2)
    ]
    outputs = [task.communicate(timeout=300) for task in tasks]
    assert [stdout.count("Weights:") for stdout, _ in outputs] == [1, 0], outputs
    assert_same_weights(tmp_path / "last", two_process_run / "last")


@pytest.mark.slow
def test_a_signal_to_every_process_saves_as_slurm_sends_it(scenes, tmp_path):
    arguments = training(scenes, tmp_path, "--devices", "2", "--set", "workers=2", "--set", "steps=200")
    process = start(arguments, env=ONE_THREAD, start_new_session=True)
    wait_for_steps(process, tmp_path, 2)
    os.killpg(process.pid, signal.SIGTERM)
    assert "Stopped, and saved" in process.communicate(timeout=120)[1]


@pytest.mark.slow
def test_several_processes_start_from_a_notebook(scenes, two_process_run, monkeypatch):
    monkeypatch.setattr("lightning_fabric.connector._IS_INTERACTIVE", True)
    shared, alone = (dformerpp.evaluate(scenes, two_process_run, device="cpu", devices=count) for count in (2, 1))
    assert shared.as_dict() == alone.as_dict()


# Starts the command, and kills it without warning at the given call of `fsync` or a given time after its first step.
KILLER = """
import os, signal, sys, threading
from dformerpp.cli import main
from dformerpp.training.trainer import Trainer

moment, calls, fsync, update = float(sys.argv.pop(1)), [], os.fsync, Trainer._update

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def torn_fsync(file):
    calls.append(file)
    if len(calls) == moment:
        os.ftruncate(file, os.fstat(file).st_size // 2)
        die()
    fsync(file)

def timed_update(*arguments):
    if moment < 1:
        threading.Timer(moment, die).start()
    return update(*arguments)

os.fsync, Trainer._update = torn_fsync, timed_update
main()
"""


@pytest.mark.slow
def test_a_killed_run_ends_as_an_unbroken_one(scenes, tmp_path):
    kills, unbroken, run = 20, tmp_path / "unbroken", tmp_path / "run"
    longer = "--set", f"steps={6 * kills}", "--set", f"validations={2 * kills}"
    finish(training(scenes, unbroken, *longer))
    rng, reached = random.Random(0), []
    for kill in range(kills):
        moment = rng.uniform(0, 0.4) if kill % 2 else rng.randint(1, 30)
        done = subprocess.run([sys.executable, "-c", KILLER, str(moment), *training(scenes, run, *longer)], timeout=300)
        assert done.returncode == -signal.SIGKILL
        reached.append(RunFolder(run).load().step if RunFolder(run).state_file.exists() else 0)
    assert reached == sorted(reached)
    assert 0 < reached[-1] < 6 * kills
    finish(training(scenes, run, *longer))
    for kept in "best", "last":
        assert_same_weights(run / kept, unbroken / kept)
    assert (run / "metrics.csv").read_text() == (unbroken / "metrics.csv").read_text()


@pytest.mark.slow
def test_a_mistake_found_by_a_child_process_is_one_message(scenes, tmp_path):
    done = command(*training(scenes, tmp_path, "--devices", "2", "--set", "lr=1e30"))
    assert done.returncode == 1
    assert "Error: The loss or its gradient is not finite" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_two_nodes_pretrain_under_torchrun_and_resume(photos, tmp_path):
    settings = PRETRAINING | {"steps": 30, "ema": 0.9, "save_minutes": 0}

    def start_nodes(out):
        common = ["--nnodes", "2", "--nproc-per-node", "1", "--master-addr", "127.0.0.1", "--master-port", free_port()]
        pretraining = ["pretrain", photos, "--out", out, "--device", "cpu", "--resume", *as_options(settings)]
        return [
            subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "torch.distributed.run",
                    *common,
                    "--node-rank",
                    rank,
                    *COMMAND[1:],
                    *pretraining,
                ],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=ONE_THREAD,
            )
            for rank in "01"
        ]

    nodes = start_nodes(tmp_path)
    wait_for_steps(nodes[0], tmp_path, 2)
    nodes[1].terminate()  # as a scheduler takes one node away
    assert all("--resume" in node.communicate(timeout=120)[1] for node in nodes)
    stopped_at = RunFolder(tmp_path).load().step
    assert 2 <= stopped_at < 30
    (first, log), (second, _) = (node.communicate(timeout=300) for node in start_nodes(tmp_path))
    assert f"Resuming after step {stopped_at}." in log
    assert ("Validation top5 100.00" in first, second) == (True, "")
    assert [row["step"] for row in RunFolder(tmp_path).load().history] == list(range(1, 31))
