"""The commands that convert weights."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import dformerpp
from dformerpp.cli.options import (
    Weights,
)
from dformerpp.cli.printing import say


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
