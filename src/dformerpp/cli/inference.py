"""The commands that label frames."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import dformerpp
from dformerpp.cli.options import (
    Dataset,
    DepthUnit,
    Device,
    Devices,
    Estimator,
    Json,
    Limit,
    Precision,
    Protocol,
    Split,
    Weights,
)
from dformerpp.cli.printing import print_scores, prints_results, say


def predict(
    rgb: Annotated[Path, Argument(help="A colour image, or a folder of them.")],
    out: Annotated[Path, Option(help="The folder for <stem>.png (labels) and <stem>_overlay.jpg.")],
    depth: Annotated[Path | None, Argument(help="Its depth, or a folder of depth with the same names.")] = None,
    weights: Weights = None,
    depth_unit: DepthUnit = None,
    intrinsics: Annotated[
        str | None,
        Option(metavar="FX,FY,CX,CY", help="Also write <stem>.ply, the labelled points. It needs the depth's unit."),
    ] = None,
    confidence: Annotated[bool, Option("--confidence", help="Also write <stem>_confidence.png.")] = False,
    tile: Annotated[bool, Option("--tile", help="Work at full resolution, window by window.")] = False,
    estimate_depth: Annotated[bool, Option("--estimate-depth", help="Estimate the depth, in place of DEPTH.")] = False,
    estimator: Estimator = None,
    device: Device = "auto",
    precision: Precision = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Also replace files that dformerpp did not write.")] = False,
) -> None:
    """Label a frame, or a folder of frames."""
    written = dformerpp.predict(
        rgb,
        depth,
        out=out,
        weights=weights,
        depth_unit=depth_unit,
        intrinsics=intrinsics,
        confidence=confidence,
        tile=tile,
        estimate_depth=estimator or estimate_depth,
        device=device,
        precision=precision,
        overwrite=overwrite,
    )
    say(f"Labelled 1 frame: {written[0]}" if len(written) == 1 else f"Labelled {len(written)} frames: {out}")


def evaluate(
    dataset: Dataset,
    weights: Weights = None,
    split: Split = None,
    protocol: Protocol = "single",
    limit: Limit = None,
    out: Annotated[Path | None, Option(help="A folder for report.html, scores.json and a CSV.")] = None,
    as_json: Json = False,
    device: Device = "auto",
    devices: Devices = 1,
    precision: Precision = "auto",
) -> None:
    """Score weights on a dataset: mIoU, accuracy and IoU per class."""
    scores = dformerpp.evaluate(
        dataset,
        weights,
        split=split,
        protocol=protocol,
        limit=limit,
        out=out,
        device=device,
        devices=devices,
        precision=precision,
    )
    if not prints_results():
        return
    if as_json:
        print(json.dumps(scores.as_dict(), indent=2))
        return
    print_scores(scores)
    say(f"Report: {out / 'report.html'}" if out else "For a report with pictures, add --out DIR.")
