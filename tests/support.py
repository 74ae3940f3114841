import subprocess
import sys

import numpy as np
import torch
from safetensors.torch import load_file

QUICK = {"model": "dformerpp-nano", "size": "48x64", "steps": 4, "batch_size": 4, "validations": 1, "keep": "best"}
PRETRAINING = {"model": "dformerpp-nano", "size": "32x32", "steps": 3, "batch_size": 4, "validations": 1}
COMMAND = [sys.executable, "-m", "dformerpp"]


def relative_error(ours, expected):
    ours, expected = (np.asarray(x.detach() if torch.is_tensor(x) else x, np.float64) for x in (ours, expected))
    assert ours.shape == expected.shape
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


def agreement(first, second):
    assert first.labels.shape == second.labels.shape
    return (first.labels == second.labels).mean()


def command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)


def as_options(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def assert_same_weights(first, second):
    torch.testing.assert_close(tensors_of(first), tensors_of(second), rtol=0, atol=0)
