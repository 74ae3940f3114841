"""The commands that use weights."""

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
from dformerpp.cli.printing import is_main_process, print_scores, say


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
    say(f"Labelled {len(written)} frame{'s' * (len(written) > 1)}: {written[0] if len(written) == 1 else out}")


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
    if not is_main_process():
        return
    if as_json:
        print(json.dumps(scores.as_dict(), indent=2))
        return
    print_scores(scores)
    say(f"Report: {out / 'report.html'}" if out else "For a report with pictures, add --out DIR.")


def import_checkpoint(
    checkpoint: Annotated[Path, Argument(help="One of the authors' .pth or .pth.tar files.")],
    out: Annotated[Path, Option(help="A new weights folder.")],
    classes: Annotated[Path | None, Option(help="A dataset.yaml with the checkpoint's classes.")] = None,
    reference_size: Annotated[str | None, Option(help="The training crop, such as 480x640.")] = None,
    channel_order: Annotated[str | None, Option(help="rgb or bgr.")] = None,
    depth_encoding: Annotated[str | None, Option(help="nyu-grey, sun-grey or linear-grey.")] = None,
) -> None:
    """Convert a checkpoint of the authors' code.

    Those for NYU Depth v2, SUN RGB-D and pretraining work as they are. Any other needs all four settings.
    """
    dformerpp.import_checkpoint(
        checkpoint,
        out,
        classes=classes,
        reference_size=reference_size,
        channel_order=channel_order,
        depth_encoding=depth_encoding,
    )
    say(f"Weights: {out}")


def export(
    out: Annotated[Path, Option(help="The file, or a folder for it.")],
    weights: Weights = None,
    format: Annotated[str, Option(help="onnx, openvino, coreml or tensorrt.")] = "onnx",
    size: Annotated[str | None, Option(help="Of its input, such as 480x640. By default the working size.")] = None,
    precision: Annotated[str | None, Option(help="Of the encoder: fp32, fp16, or for OpenVINO int8.")] = None,
    calibration: Annotated[Path | None, Option(help="A folder with RGB/ and Depth/, for int8 and the check.")] = None,
    depth_kind: Annotated[
        str | None, Option(help="metric, relative or inverse. By default as the weights say.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
) -> None:
    """Write the model for another runtime, and check it against PyTorch."""
    done = dformerpp.export(
        weights,
        out=out,
        format=format,
        size=size,
        precision=precision,
        calibration=calibration,
        depth_kind=depth_kind,
        overwrite=overwrite,
    )
    if done.error is None:
        say(f"Export: {done.path}  UNCHECKED: its runtime cannot run on this machine.")
    else:
        say(f"Export: {done.path}  Its probabilities are within {done.error:.1e} of PyTorch's.")
