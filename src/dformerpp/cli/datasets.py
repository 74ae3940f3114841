"""The commands that make and inspect data."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import dformerpp
from dformerpp.cli.options import (
    Dataset,
    DepthUnit,
    Device,
    Devices,
    Estimator,
    Json,
)
from dformerpp.cli.printing import print_dataset_report, prints_results, say


def prepare(
    name: Annotated[
        str, Argument(help="labelme, coco, nyu, sunrgbd, stanford, cityscapes, mfnet, kitti360, ade20k or scenenet.")
    ],
    source: Annotated[Path, Argument(help="The unpacked download, or the annotations and their images.")],
    out: Annotated[Path, Option(help="A new dataset folder.")],
    depth: Annotated[Path | None, Option(help="The depth folder. By default depth/, in or beside SOURCE.")] = None,
    depth_unit: DepthUnit = None,
    ignore_unlabelled: Annotated[
        bool, Option("--ignore-unlabelled", help="Pixels outside every region are ignored, and not background.")
    ] = False,
    skip_missing: Annotated[bool, Option("--skip-missing", help="Take a benchmark's partial download.")] = False,
) -> None:
    """Convert annotations, or a benchmark's download, into a dataset folder."""
    dformerpp.prepare(
        name,
        source,
        out,
        depth=depth,
        depth_unit=depth_unit,
        ignore_unlabelled=ignore_unlabelled,
        skip_missing=skip_missing,
    )
    say(f"Dataset: {out}  Next: dformerpp check {shlex.quote(str(out))}")


def check(
    dataset: Dataset,
    out: Annotated[Path, Option(help="The folder for the contact sheet.")] = Path(),
    as_json: Json = False,
) -> None:
    """Find every fault in a dataset folder. The exit status is 1 if there is one."""
    report = dformerpp.check(dataset, out)
    if as_json:
        print(json.dumps(report.as_dict(), indent=2))
    else:
        print_dataset_report(report, dataset)
    raise typer.Exit(1 if report.faults else 0)


def estimate_depth(
    images: Annotated[Path, Argument(help="A photo, or a folder of them at any depth.")],
    out: Annotated[Path, Option(help="The folder for the maps. The same command resumes in it.")],
    estimator: Estimator = None,
    estimator_output: Annotated[
        str | None, Option(help="inverse or metric: what it predicts. By default from its architecture.")
    ] = None,
    batch_size: Annotated[int | None, Option(help="By default 16 on a GPU, and 1 on a CPU.")] = None,
    shard: Annotated[str, Option(help="2/8 does the second of eight parts.")] = "1/1",
    device: Device = "auto",
    devices: Devices = 1,
) -> None:
    """Estimate depth for photos that have none."""
    dformerpp.estimate_depth(
        images,
        out,
        estimator=estimator,
        estimator_output=estimator_output,
        batch_size=batch_size,
        shard=shard,
        device=device,
        devices=devices,
    )
    if prints_results():
        say(f"Depth: {out}")


def render(
    out: Annotated[Path, Option(help="A new dataset folder.")],
    frames: int = 2000,
    size: str = "240x320",
    seed: int = 0,
) -> None:
    """Render labelled scenes, for synthetic pretraining."""
    say(f"Dataset: {dformerpp.render(out, frames, size=size, seed=seed)}")
