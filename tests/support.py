import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.rendering.scenes import CLASSES
from dformerpp.models import RGBDEncoder
from dformerpp.training.initial_weights import choose_model
from dformerpp.training.planning import make_plan
from dformerpp.training.settings.request import Request
from dformerpp.training.tasks.segmentation import Segmentation

REPOSITORY = Path(__file__).parents[1]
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


class SmallEncoder(RGBDEncoder):
    """Three convolutions, which train and export in seconds."""

    widths = (16, 16, 16)

    def __init__(self, variant):
        super().__init__(variant)
        self.layers = torch.nn.ModuleList(torch.nn.Conv2d(n, 16, 3, 2, 1) for n in (4, 16, 16))

    def features(self, rgb, depth):
        maps = [torch.cat([rgb, 3 * depth], 1)]
        for layer in self.layers:
            maps.append(layer(maps[-1]).relu())
        return [each.permute(0, 2, 3, 1) for each in maps[1:]]


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, pixels) if path.suffix == ".npy" else Image.fromarray(pixels).save(path, **options)
    return path


def describe(root, more=""):
    """Writes the dataset.yaml of rendered scenes."""
    (root / "dataset.yaml").write_text(f"classes: {CLASSES}\n{more}", "utf-8")
    return root


def plan_for(root, recipe=None, processes=1, **overrides):
    return plan_of(Segmentation(Dataset(root)), recipe, processes, **overrides)


def plan_of(task, recipe=None, processes=1, **overrides):
    request = Request.parse(task.objective, recipe, {"model": "dformerpp-nano"} | overrides, "cpu", processes)
    return make_plan(task, request, *choose_model(request, task))[0]


def use_gpus(monkeypatch, count):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)


def python(program, *arguments, **options):
    """Runs a program in a new interpreter, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done
