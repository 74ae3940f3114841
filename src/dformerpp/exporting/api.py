"""`export`: from weights to a file for another runtime, checked against PyTorch."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from dformerpp.console import log
from dformerpp.data.dataset import Dataset
from dformerpp.data.frames import Frame
from dformerpp.data.splits import evenly
from dformerpp.errors import InputError, unknown
from dformerpp.exporting.check import TOLERANCES, probability_error, rendered_frame
from dformerpp.exporting.graph import quietly
from dformerpp.exporting.to_coreml import run_coreml, write_coreml
from dformerpp.exporting.to_onnx import write_onnx
from dformerpp.exporting.to_openvino import write_openvino
from dformerpp.exporting.to_tensorrt import run_tensorrt, write_tensorrt
from dformerpp.extras import library
from dformerpp.files import StrPath
from dformerpp.inference.passes import working_size
from dformerpp.inference.runtimes.exported import OnnxRuntime, OpenVinoRuntime, export_inputs
from dformerpp.schema import format_size
from dformerpp.weights.exports import SUFFIXES, Interface, read_export
from dformerpp.weights.format import Weights
from dformerpp.weights.sources import load_weights

PRECISIONS = {
    "onnx": ("fp32", "fp16"),
    "openvino": ("fp32", "int8"),
    "coreml": ("fp16", "fp32"),
    "tensorrt": ("fp16", "fp32"),
}
"""The first is the default."""
CALIBRATION_FRAMES, CHECKED_FRAMES = 32, 3
MOST_PIXELS = 2_200_000


@dataclass(frozen=True)
class Export:
    path: Path
    error: float | None
    """The relative error of its probabilities against PyTorch's in fp32. None if its runtime cannot run here."""


def export(
    weights: StrPath | Weights | None = None,
    *,
    out: StrPath,
    format: str = "onnx",
    size: str | tuple[int, int] | None = None,
    precision: str | None = None,
    calibration: StrPath | None = None,
    depth_kind: str | None = None,
    overwrite: bool = False,
) -> Export:
    """Writes a model that takes raw colour and depth. An export that disagrees with PyTorch is not kept.

    Args:
        out: the file. Without the format's suffix, it is a folder for one called `model`.
        format: "onnx", "openvino", "coreml" or "tensorrt".
        size: of its input. By default the weights' training crop.
        precision: of the encoder: "fp32", "fp16", or for OpenVINO "int8".
        calibration: a dataset folder, whose training frames calibrate int8 and serve for the check.
        depth_kind: what its depth input holds: "metric" (the default), "relative" or "inverse".
    """
    if format not in PRECISIONS:
        raise InputError(unknown("format", format, PRECISIONS))
    precision = precision or ("int8" if calibration and format == "openvino" else PRECISIONS[format][0])
    if precision not in PRECISIONS[format]:
        raise InputError(unknown(f"precision for {format}", precision, PRECISIONS[format]))
    if precision == "int8" and calibration is None:
        raise InputError("int8 is calibrated on your frames. Give a folder with RGB/ and Depth/ as --calibration.")
    loaded = load_weights(weights)
    interface = _interface(loaded, size, depth_kind, precision)
    path = _target(Path(out), format, overwrite)
    if format == "onnx":
        library("onnxruntime")  # for the check: better to miss it now than after the conversion
    frames = (
        _frames(calibration, loaded, interface)
        if calibration
        else [rendered_frame(interface.size, interface.depth_kind)]
    )
    # int8 is checked on frames that did not calibrate it, where there are enough.
    checked = frames[:CHECKED_FRAMES]
    calibrating = frames[CHECKED_FRAMES:] if len(frames) > 3 * CHECKED_FRAMES else frames

    log.info(f"Exporting {loaded.source} to {format} at {format_size(interface.size)} in {precision}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
        with quietly():
            run = _write(format, loaded, interface, Path(folder, path.name), calibrating)
        error = None if run is None else probability_error(loaded, interface, checked, run)
        if error is not None and not error <= TOLERANCES[precision]:
            raise InputError(
                f"The export's probabilities are {error:.2%} off PyTorch's, where {TOLERANCES[precision]:.1%} is "
                "allowed, so it was not kept. Use a higher precision."
            )
        del run  # it may hold the files open
        for file in Path(folder).iterdir():
            if (target := path.with_name(file.name)).is_dir():
                shutil.rmtree(target)
            file.replace(target)
    return Export(path, error)


def _interface(
    weights: Weights, size: str | tuple[int, int] | None, depth_kind: str | None, precision: str
) -> Interface:
    weights.require_classes()
    config, raw = weights.config, weights.config.preprocessing.raw
    values = {"size": size or config.reference_size, "depth_kind": depth_kind or ("raw" if raw else "metric")}
    interface = Interface.parse(values | {"precision": precision}, "Settings")
    if raw != (interface.depth_kind == "raw"):
        raise InputError(f"{weights.source} was not trained on {interface.depth_kind} data. Leave out --depth-kind.")
    if interface.size[0] * interface.size[1] > MOST_PIXELS:
        raise InputError(
            f"An export takes up to {MOST_PIXELS:,} pixels. Choose a smaller --size, and scale frames to it."
        )
    if (usual := working_size(config, interface.size)) != interface.size:
        log.warning(
            f"These weights work best at {format_size(usual)}. An export sees its input at the size that it has."
        )
    return interface


def _target(out: Path, format: str, overwrite: bool) -> Path:
    suffix = SUFFIXES[format]
    if out.suffix != suffix and (out.suffix in SUFFIXES.values() or out.is_file()):
        raise InputError(f"{out} is no name for {format}. End it in {suffix}, or name a folder.")
    path = out if out.suffix == suffix else out / f"model{suffix}"
    companions = {"openvino": [path.with_suffix(".bin")], "tensorrt": [path.with_name(f"{path.name}.json")]}
    for file in path, *companions.get(format, []):
        if file.exists() and not overwrite:
            raise InputError(f"{file} exists. Choose another --out, or ask for --overwrite.")
    return path


def _frames(folder: StrPath, weights: Weights, interface: Interface) -> list[Frame]:
    dataset = Dataset(folder, needs_depth=weights.config.variant.inputs != "rgb", labelled=False)
    names = evenly(dataset.listed_for_training() or list(dataset.colour_files), CALIBRATION_FRAMES + CHECKED_FRAMES)
    dataset.require_files(names)
    spread = evenly(names, CHECKED_FRAMES)
    frames = [dataset.read(name).resized(interface.size) for name in dict.fromkeys([*spread, *names])]
    export_inputs(frames[0], weights.config, interface)  # refuses depth of another kind before the long work
    return frames


def _write(
    format: str, weights: Weights, interface: Interface, path: Path, calibration: Sequence[Frame]
) -> Callable[[dict[str, np.ndarray]], np.ndarray] | None:
    """Returns what gives the export's logits, if that can run here."""
    if format == "onnx":
        write_onnx(weights, interface, path)
        return OnnxRuntime(read_export(path), torch.device("cpu")).logits
    if format == "openvino":
        write_openvino(weights, interface, path, calibration)
        return OpenVinoRuntime(read_export(path), "auto" if interface.precision == "int8" else "fp32").logits
    if format == "coreml":
        write_coreml(weights, interface, path)
        return partial(run_coreml, path) if sys.platform == "darwin" else None
    write_tensorrt(weights, interface, path)
    return partial(run_tensorrt, path)
