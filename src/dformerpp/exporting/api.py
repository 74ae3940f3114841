"""`export`: from weights to a file for another runtime, checked against PyTorch."""

import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from dformerpp.claims import claimed
from dformerpp.console import log
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.datasets.splits import evenly
from dformerpp.data.frames import Frame
from dformerpp.data.readers.depth import DepthStorage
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
from dformerpp.inference.runtimes.exported import export_inputs
from dformerpp.inference.runtimes.onnx_runtime import OnnxRuntime
from dformerpp.inference.runtimes.openvino_runtime import OpenVinoRuntime
from dformerpp.schema import format_size
from dformerpp.weights.config import Config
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

    def __fspath__(self) -> str:
        return str(self.path)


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
        size: of its input, which the graph scales to the weights' working size. By default that size.
        precision: of the encoder: "fp32", "fp16", or for OpenVINO "int8".
        calibration: a dataset folder, whose training frames calibrate int8 and serve for the check.
        depth_kind: what its depth input holds: "metric", "relative" or "inverse". By default the weights' own.
    """
    if format not in PRECISIONS:
        raise InputError(unknown("format", format, PRECISIONS))
    precision = precision or ("int8" if calibration and format == "openvino" else PRECISIONS[format][0])
    if precision not in PRECISIONS[format]:
        raise InputError(unknown(f"precision for {format}", precision, PRECISIONS[format]))
    if precision == "int8" and calibration is None:
        raise InputError("int8 is calibrated on your frames. Give a folder with RGB/ and Depth/ as --calibration.")
    loaded, path = load_weights(weights), _target(Path(out), format)
    if format == "onnx":
        library("onnxruntime")  # for the check: better to miss it now than after the conversion
    with claimed(path.parent, path.stem):
        _refuse_existing(path, format, overwrite)
        dataset = _calibration_set(calibration, loaded) if calibration else None
        if dataset and dataset.depth_unit is not None and not loaded.config.usual_depth:
            storage = DepthStorage(unit=dataset.depth_unit)  # which weights of earlier formats do not record
            loaded = replace(loaded, config=loaded.config.model_copy(update={"depth_storage": storage}))
        interface = _interface(loaded, size, depth_kind, precision)
        frames = (
            _frames(dataset, loaded, interface) if dataset else [rendered_frame(interface.size, interface.depth_kind)]
        )
        log.info(f"Exporting {loaded.source} to {format} at {format_size(interface.size)} in {precision}.")
        return Export(path, _write_checked(format, loaded, interface, path, frames))


def _write_checked(
    format: str, weights: Weights, interface: Interface, path: Path, frames: list[Frame]
) -> float | None:
    # int8 is checked on frames that did not calibrate it, where there are enough.
    checked = frames[:CHECKED_FRAMES]
    calibrating = frames[CHECKED_FRAMES:] if len(frames) > 3 * CHECKED_FRAMES else frames
    # Under a fixed name, so that what a killed export leaves goes with the next.
    staging = path.with_name(f".{path.stem}.exporting")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        with quietly():
            run = _write(format, weights, interface, staging / path.name, calibrating)
        error = None if run is None else probability_error(weights, interface, checked, run)
        if error is not None and not error <= (tolerance := TOLERANCES[interface.precision]):
            raise InputError(
                f"The export's probabilities are {error:.2%} off PyTorch's, where {tolerance:.1%} is "
                "allowed, so it was not kept. Use a higher precision."
            )
        del run  # it may hold the files open
        for file in staging.iterdir():
            if (target := path.with_name(file.name)).is_dir():
                shutil.rmtree(target)
            file.replace(target)
        return error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _interface(
    weights: Weights, size: str | tuple[int, int] | None, depth_kind: str | None, precision: str
) -> Interface:
    weights.require_classes()
    config = weights.config
    values = {"size": size or _usual_size(config), "depth_kind": depth_kind or config.usual_depth_kind}
    interface = Interface.parse(values | {"precision": precision}, "Settings")
    if config.preprocessing.raw != (interface.depth_kind == "raw"):
        raise InputError(f"{weights.source} was not trained on {interface.depth_kind} data. Leave out --depth-kind.")
    if interface.size[0] * interface.size[1] > MOST_PIXELS:
        raise InputError(
            f"An export takes up to {MOST_PIXELS:,} pixels. Choose a smaller --size, and scale frames to it."
        )
    working = working_size(config, interface.size)
    return interface if working == interface.size else interface.model_copy(update={"scaled_to": working})


def _usual_size(config: Config) -> tuple[int, int]:
    """The training frames at the working size. Where they are not recorded, the crop, unless it is a part of one."""
    if config.frame_size:
        return working_size(config, config.frame_size)
    is_whole = working_size(config, config.reference_size) == config.reference_size
    return config.reference_size if is_whole or config.size is None else config.size


def _target(out: Path, format: str) -> Path:
    suffix = SUFFIXES[format]
    if out.suffix != suffix and (out.suffix in SUFFIXES.values() or out.is_file()):
        raise InputError(f"{out} is no name for {format}. End it in {suffix}, or name a folder.")
    return out if out.suffix == suffix else out / f"model{suffix}"


def _refuse_existing(path: Path, format: str, overwrite: bool) -> None:
    companions = {"openvino": [path.with_suffix(".bin")], "tensorrt": [path.with_name(f"{path.name}.json")]}
    for file in path, *companions.get(format, []):
        if file.is_dir() and not (file / "Manifest.json").exists():
            raise InputError(f"{file} is a folder, and no earlier export. Choose another --out.")
        if file.exists() and not overwrite:
            raise InputError(f"{file} exists. Choose another --out, or ask for --overwrite.")


def _calibration_set(folder: StrPath, weights: Weights) -> Dataset:
    config = weights.config
    return Dataset(folder, needs_depth=config.variant.uses_depth, labelled=False, trained_on=config.usual_depth)


def _frames(dataset: Dataset, weights: Weights, interface: Interface) -> list[Frame]:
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
        return OnnxRuntime(read_export(path), "cpu", whole=True).logits
    if format == "openvino":
        write_openvino(weights, interface, path, calibration)
        precision = "auto" if interface.precision == "int8" else "fp32"
        return OpenVinoRuntime(read_export(path), precision, whole=True).logits
    if format == "coreml":
        write_coreml(weights, interface, path)
        return partial(run_coreml, path) if sys.platform == "darwin" else None
    write_tensorrt(weights, interface, path)
    return partial(run_tensorrt, path)
