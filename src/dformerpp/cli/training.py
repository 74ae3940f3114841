"""The commands that train."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import dformerpp
from dformerpp.cli.options import Assignments, Dataset, Device, Devices, parse_assignments
from dformerpp.cli.printing import format_setting, print_scores, print_table, prints_results, say

if TYPE_CHECKING:
    from dformerpp.training.runner import TrainingResult

STOPPED = 130
Recipe = Annotated[str | None, Option(help="A recipe's name, such as paper-nyu or imagenet-rgb, or a YAML file.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print each setting and where it came from, and write nothing.")]
Resume = Annotated[bool, Option("--resume", help="Continue the run, or start it if there is none.")]


def demo(
    out: Annotated[Path, Option(help="A new folder for everything that the demo makes.")] = Path("dformerpp-demo"),
    device: Device = "auto",
) -> None:
    """Render scenes, train, evaluate and predict, offline."""
    with _training_process():
        scores = dformerpp.demo(out, device=device)
    print_scores(scores)
    say(f"Report: {out / 'evaluation' / 'report.html'}\nLabelled frames: {out / 'predictions'}\nWeights: {out / 'run'}")


def train(
    dataset: Dataset,
    out: Annotated[Path | None, Option(help="The run folder. Afterwards it is usable as --weights.")] = None,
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
    dry_run: DryRun = False,
) -> None:
    """Train or fine-tune a model on a dataset folder."""
    with _training_process():
        result = dformerpp.train(
            dataset,
            out,
            model=model,
            init=init,
            teacher=teacher,
            recipe=recipe,
            settings=parse_assignments(assignments),
            device=device,
            devices=devices,
            resume=resume,
            dry_run=dry_run,
        )
    _print_result(result, dry_run)


def pretrain(
    data: Annotated[Path, Argument(help="Class folders of photos, or for distill a dataset folder.")],
    out: Annotated[Path | None, Option(help="The run folder. Afterwards it is usable as --init.")] = None,
    objective: Annotated[str | None, Option(help="classify (the default) or distill.")] = None,
    depth: Annotated[
        Path | None, Option(help="The photos' depth. By default DATA/depth, or Depth_DATA beside it.")
    ] = None,
    depth_unit: Annotated[str | None, Option(help="Of --depth: relative (the default), inverse, mm or m.")] = None,
    model: Annotated[str | None, Option(help="By default dformerpp-tiny. See `dformerpp models`.")] = None,
    init: Annotated[str | None, Option(help="Weights whose encoder to start from.")] = None,
    teacher: Annotated[str | None, Option(help="For distill: dinov2-small (the default) or a larger one.")] = None,
    recipe: Recipe = None,
    assignments: Assignments = None,
    device: Device = "auto",
    devices: Devices = 1,
    resume: Resume = False,
    dry_run: DryRun = False,
) -> None:
    """Pretrain an RGB-D encoder."""
    with _training_process():
        result = dformerpp.pretrain(
            data,
            out,
            objective=objective,
            depth=depth,
            depth_unit=depth_unit,
            model=model,
            init=init,
            teacher=teacher,
            recipe=recipe,
            settings=parse_assignments(assignments),
            device=device,
            devices=devices,
            resume=resume,
            dry_run=dry_run,
        )
    _print_result(result, dry_run)


@contextmanager
def _training_process() -> Iterator[None]:
    dformerpp.keep_freed_memory()
    try:
        yield
    except dformerpp.Interrupted as stop:
        print(stop, file=sys.stderr)
        raise typer.Exit(STOPPED) from None


def _print_result(result: "TrainingResult", dry_run: bool) -> None:
    if not prints_results():
        return
    if dry_run:
        rows = ((name, format_setting(value), origin) for name, (value, origin) in result.settings.items())
        print_table(headings := ["setting", "value", "from"], rows, text=headings)
        return
    if result.scores:
        metrics = {"mIoU": result.scores.miou}
    else:
        metrics = {key.removeprefix("val_"): value for key, value in result.metrics.items() if key.startswith("val_")}
    score = "".join(f"Validation {name} {value:.2f}. " for name, value in metrics.items())
    say(f"{score}Weights: {result.run}  Report: {result.run / 'report.html'}")
    if result.scores:
        for caveat in result.scores.leak_caveats() + result.scores.unlearnt_caveats():
            say(caveat)
