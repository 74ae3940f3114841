"""Times prediction and a training step on the CPU, alone or in turns with a baseline.

A baseline is a Python file that defines `Yardstick(model_name)`: a module from normalised (rgb, depth) batches to
logits of 40 classes at the input's size.
"""

import argparse
import multiprocessing
import resource
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F

import dformerpp
from dformerpp.data.labels import IGNORED, Classes
from dformerpp.data.scenes import render_scene
from dformerpp.models import Preprocessing
from dformerpp.ops import resized_cross_entropy
from dformerpp.schema import parse_size
from dformerpp.training.optimizers import create_optimizer
from dformerpp.training.settings import Settings
from dformerpp.weights.format import Config, Weights

CLASSES, TRAINING_FRAMES, WARM_UP_CALLS = 40, 2, 2
Job = Callable[[], object]


def baseline(options: argparse.Namespace) -> torch.nn.Module:
    sys.path.insert(0, str(options.baseline.parent))
    return runpy.run_path(str(options.baseline))["Yardstick"](options.model)


def batch(options: argparse.Namespace, frames: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(frames, 3, *options.size), torch.randn(frames, 1, *options.size)


def prediction(options: argparse.Namespace, ours: bool) -> Job:
    """Ours goes from raw arrays to labels. The baseline only goes from tensors to logits."""
    if not ours:
        model, inputs = baseline(options).eval(), batch(options, 1)
        return torch.inference_mode()(lambda: model(*inputs))
    labels = Classes(classes={number: str(number) for number in range(CLASSES)})
    config = Config(model=options.model, reference_size=(480, 640), preprocessing=Preprocessing(), labels=labels)
    segmenter = dformerpp.Segmenter(Weights("random", config, config.create_model().state_dict()), "cpu")
    scene = render_scene(0, options.size)
    return lambda: segmenter.predict(scene.rgb, scene.depth).labels


def training_step(options: argparse.Namespace, ours: bool) -> Job:
    """Forward, loss, backward and the same AdamW for both."""
    model = dformerpp.create_model(options.model, CLASSES) if ours else baseline(options)
    optimizer = create_optimizer(model, Settings())
    for group in optimizer.param_groups:
        group["lr"] = 6e-5
    inputs, labels = batch(options, TRAINING_FRAMES), torch.randint(CLASSES, (TRAINING_FRAMES, *options.size))

    def step() -> None:
        if ours:
            loss = resized_cross_entropy(model.coarse_logits(*inputs), labels, IGNORED) / labels.numel()
        else:
            loss = F.cross_entropy(model(*inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def median_seconds(jobs: list[Job], repeats: int) -> list[float]:
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(WARM_UP_CALLS + repeats):
        for job, seconds in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds[WARM_UP_CALLS:]) for seconds in times]


def peak_gigabytes(options: argparse.Namespace, ours: bool) -> float:
    """Of the whole process, PyTorch included, over three steps."""
    step = training_step(options, ours)
    for _ in range(3):
        step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def report(title: str, unit: str, ours: float, theirs: float | None = None) -> None:
    against = f", baseline {theirs:.3f} {unit}: {theirs / ours:.2f}x, or {ours / theirs:.0%}" if theirs else ""
    print(f"{title}: {ours:.3f} {unit}{against}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="dformerpp-tiny", choices=dformerpp.list_models())
    parser.add_argument("--size", default="480x640", type=parse_size)
    parser.add_argument("--repeats", default=5, type=int)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--no-training", action="store_true")
    options = parser.parse_args()
    sides = [True, False] if options.baseline else [True]

    report("build", "s", *median_seconds([lambda: dformerpp.create_model(options.model)], options.repeats))
    if not options.no_training:
        # First, because a new process inherits its parent's peak.
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            report("training memory", "GB", *(pool.apply(peak_gigabytes, (options, ours)) for ours in sides))
    report("predict", "s", *median_seconds([prediction(options, ours) for ours in sides], options.repeats))
    if not options.no_training:
        report("training step", "s", *median_seconds([training_step(options, ours) for ours in sides], options.repeats))


if __name__ == "__main__":
    main()
