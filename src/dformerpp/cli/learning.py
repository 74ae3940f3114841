"""The commands that train."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import dformerpp
from dformerpp.cli.options import Assignments, Dataset, Device, Devices, parse_assignments
from dformerpp.cli.printing import is_main_process, print_scores, say

if TYPE_CHECKING:
    from dformerpp.training.job import TrainingResult

STOPPED = 130
Recipe = Annotated[str | None, Option(help="A recipe's name, such as paper-nyu or imagenet-rgb, or a YAML file.")]
Resume = Annotated[bool, Option("--resume", help="Continue the run, or start it if there is none.")]


def demo(
    out: Annotated[Path, Option(help="A new folder for everything that the demo makes.")] = Path("dformerpp-demo"),
    device: Device = "auto",
) -> None:
    """Render scenes, train, evaluate and predict, offline."""
    scores = dformerpp.demo(out, device=device)
    print_scores(scores)
    say(f"Report: {out / 'evaluation' / 'report.html'}\nLabelled frames: {out / 'predictions'}\nWeights: {out / 'run'}")


def train(
    dataset: Dataset,
    out: Annotated[Path, Option(help="The run folder. Afterwards it is usable as --weights.")],
    model: Annotated[str | None, Option(help="By default dformerpp-dino-small. See `dformerpp models`.")] = None,
    init: Annotated[
        str | None, Option(help="Weights to start from, or none. By default the bundled ones, for classes like theirs.")
    ] = None,
    teacher: Annotated[str | None, Option(help="Weights with these classes, whose predictions it also learns.")] = None,
    recipe: Recipe = None,
    assignments: Assignments = None,
    device: Device = "auto",
    devices: Devices = 1,
    resume: Resume = False,
) -> None:
    """Train or fine-tune a model on a dataset folder."""
    options = {"model": model, "init": init, "teacher": teacher, "recipe": recipe, "resume": resume}
    _run(partial(dformerpp.train, dataset, out, device=device, devices=devices), options, assignments)


def pretrain(
    data: Annotated[Path, Argument(help="Class folders of photos, or for distill a dataset folder.")],
    out: Annotated[Path, Option(help="The run folder. Afterwards it is usable as --init.")],
    objective: Annotated[str | None, Option(help="classify (the default) or distill.")] = None,
    depth: Annotated[
        Path | None, Option(help="The photos' depth. By default DATA/depth, or Depth_DATA beside it.")
    ] = None,
    depth_unit: Annotated[str | None, Option(help="Of --depth: relative (the default), inverse, mm or m.")] = None,
    model: Annotated[str | None, Option(help="By default dformerpp-tiny. See `dformerpp models`.")] = None,
    init: Annotated[str | None, Option(help="Weights whose encoder to start from.")] = None,
    teacher: Annotated[str | None, Option(help="For distill: dinov2-small (the default) or dinov2-base.")] = None,
    recipe: Recipe = None,
    assignments: Assignments = None,
    device: Device = "auto",
    devices: Devices = 1,
    resume: Resume = False,
) -> None:
    """Pretrain an RGB-D encoder."""
    options = {"model": model, "init": init, "teacher": teacher, "recipe": recipe, "resume": resume}
    call = partial(dformerpp.pretrain, data, out, objective=objective, depth=depth, depth_unit=depth_unit)
    _run(partial(call, device=device, devices=devices), options, assignments)


def _run(call: "Callable[..., TrainingResult]", options: dict[str, Any], assignments: list[str] | None) -> None:
    try:
        result = call(settings=parse_assignments(assignments), **options)
    except dformerpp.Interrupted as stop:
        print(stop, file=sys.stderr)
        raise typer.Exit(STOPPED) from None
    if is_main_process():
        metrics = {key[4:]: value for key, value in result.metrics.items() if key.startswith("val_")}
        metrics = {"mIoU": result.scores.miou} if result.scores else metrics
        score = "".join(f"Validation {name} {value:.2f}. " for name, value in metrics.items())
        say(f"{score}Weights: {result.run}  Report: {result.run / 'report.html'}")
        for caveat in result.scores.flattery() if result.scores else ():
            say(caveat)
