"""`benchmark`: latency, throughput and peak memory, each configuration in a process of its own."""

import math
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field, field_validator

from dformerpp.allocator import INFERENCE_MEGABYTES, TRAINING_MEGABYTES, keep_freed_memory
from dformerpp.console import log
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.datasets.splits import evenly
from dformerpp.data.readers.labels import IGNORED, Classes
from dformerpp.data.rendering.scenes import render_dataset, render_scene
from dformerpp.device_names import check_precision
from dformerpp.devices import DTYPES, own_random_numbers, pick_device, seed_random_numbers, tensor_float32
from dformerpp.errors import InputError
from dformerpp.exporting.api import CHECKED_FRAMES, export
from dformerpp.exporting.check import TOLERANCES, relative_error, rendered_frame
from dformerpp.files import StrPath
from dformerpp.inference.runtimes.pytorch.cuda_graph import CALLS_BEFORE_CAPTURE
from dformerpp.inference.segmenter import Segmenter
from dformerpp.models import Preprocessing, Variant
from dformerpp.models.registry import find_record
from dformerpp.ops import resized_cross_entropy
from dformerpp.schema import LARGEST_CROP, Schema, Size, SizeField, format_size
from dformerpp.threads import Outcome
from dformerpp.training.optimizers import create_optimizer
from dformerpp.training.settings.fields import Settings
from dformerpp.training.settings.resolve import training_precision
from dformerpp.weights.config import Config
from dformerpp.weights.exports import ExportedWeights
from dformerpp.weights.format import Weights, build_model
from dformerpp.weights.sources import DEFAULT, load_weights, open_weights

CLASSES, WARM_UP_CALLS, RENDERED_CALIBRATION_FRAMES = 40, 2, 12
TimedCall = Callable[[], object]


class Case(Schema):
    model: str | None = None
    """A model's name, for random weights."""
    weights: str | None = None
    variant: Variant = Variant()
    backend: Literal["torch", "onnx", "openvino"] = "torch"
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = "auto"
    size: SizeField = (480, 640)
    training: bool = False
    batch_size: int = Field(default=1, ge=1)
    device: str = "auto"
    frames: str | None = None
    """A dataset folder for calibrating and checking, in place of rendered scenes."""
    compile: bool = False
    repeats: int = Field(default=5, ge=1)

    @field_validator("size")
    @classmethod
    def _fits_in_memory(cls, size: Size) -> Size:
        if math.prod(size) > LARGEST_CROP:
            raise ValueError(f"a model takes up to {LARGEST_CROP:,} pixels at once")
        return size

    def load(self) -> Weights:
        """The weights, set to see a frame at `size`."""
        if self.weights:
            loaded = open_weights(self.weights)
            if isinstance(loaded, ExportedWeights):  # there would be nothing to check it against
                raise InputError(f"{self.weights} is an export. Give the weights that it was made from, and --backend.")
            return replace(load_weights(loaded), config=loaded.config.model_copy(update={"size": self.size}))
        labels = Classes(classes={number: str(number) for number in range(CLASSES)})
        parts = {"reference_size": (480, 640), "size": self.size, "preprocessing": Preprocessing(), "labels": labels}
        config = Config.parse({"model": self.model, "variant": self.variant, **parts}, "Settings")
        with own_random_numbers():
            seed_random_numbers(0)
            return Weights(str(self.model), config, build_model(config).state_dict())

    def export_into(self, folder: Path) -> Path | None:
        if self.backend == "torch":
            return None
        precision = self.precision if self.precision in ("int8", "fp16") else None
        calibration: StrPath | None = self.frames
        if precision == "int8" and not calibration:
            calibration = folder / "scenes"
            render_dataset(calibration, {"train": RENDERED_CALIBRATION_FRAMES}, self.size)
        options: dict[str, Any] = {"calibration": calibration} if precision == "int8" else {}
        return export(self.load(), out=folder, format=self.backend, size=self.size, precision=precision, **options).path

    def segmenter(self, exported: Path | None = None) -> Segmenter:
        precision = "auto" if exported and self.precision in ("int8", "fp16") else self.precision
        return Segmenter(exported or self.load(), self.device, precision, compile=self.compile)


@dataclass(frozen=True)
class Timing:
    name: str
    mode: str
    backend: str
    precision: str
    size: str
    batch_size: int
    seconds: float
    """The median, for one frame from arrays to labels, or for one training step."""
    frames_per_second: float
    peak_megabytes: float
    """Of the whole process, or on CUDA of the tensors on the device."""
    error: float
    """The relative error of the probabilities, against PyTorch in fp32 on the CPU."""
    within_tolerance: bool


def benchmark(
    models: Sequence[str] = (),
    weights: Sequence[StrPath] = (),
    *,
    backends: Sequence[str] = ("torch",),
    precisions: Sequence[str] = ("auto",),
    sizes: Sequence[str | Size] = ("480x640",),
    training: bool = False,
    batch_size: int = 2,
    settings: Mapping[str, Any] | None = None,
    calibration: StrPath | None = None,
    compile: bool = False,
    repeats: int = 5,
    device: str = "auto",
) -> list[Timing]:
    """Times every combination. A script that calls this needs `if __name__ == "__main__":`.

    Args:
        models: names, which get random weights and 40 classes. With neither these nor `weights`, nyu-small is timed.
        batch_size: of a training step. Inference takes one frame at a time.
        settings: the variant of `models`.
        calibration: a dataset folder whose frames calibrate int8 and serve for the check. By default
            rendered scenes do.
    """
    variant = Settings.parse(settings or {}, "Settings").variant()
    subjects = [{"model": name} for name in models] + [{"weights": str(each)} for each in weights]
    common = {"training": training, "batch_size": batch_size if training else 1, "variant": variant}
    common |= {"device": device, "compile": compile, "repeats": repeats, "frames": calibration and str(calibration)}
    cases = [
        Case.parse({**subject, **common, "backend": backend, "precision": precision, "size": size}, "Settings")
        for subject, backend, precision, size in product(
            subjects or [{"weights": DEFAULT}], backends, precisions, sizes
        )
    ]
    if not (possible := [case for case in cases if _is_possible(case)]):
        raise InputError("No such combination exists. Only torch trains, int8 is OpenVINO's, and ONNX has no bf16.")
    timings = []
    for case in possible:
        log.info(f"Timing {case.model or case.weights}: {case.backend}, {case.precision}, {format_size(case.size)}.")
        with tempfile.TemporaryDirectory() as folder:
            timings.append(in_new_process(measure, case, case.export_into(Path(folder))))
    return timings


def _is_possible(case: Case) -> bool:
    lacking = {"torch": ("int8",), "onnx": ("int8", "bf16"), "openvino": ("fp16",)}[case.backend]
    return case.precision not in lacking and (case.backend == "torch" or not case.training)


def in_new_process(function: Callable[..., Outcome], *arguments: Any) -> Outcome:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(case: Case, exported: Path | None) -> Timing:
    device = pick_device(case.device)
    if case.training and case.precision == "auto":
        case = case.model_copy(update={"precision": training_precision(find_record(case.load().config.model), device)})
    segmenter = None if case.training else case.segmenter(exported)
    (seconds,) = median_seconds([prediction(case, segmenter) if segmenter else training_step(case)], case.repeats)
    peak = peak_megabytes(device)
    segmenter = segmenter or case.segmenter()
    error = error_against_fp32(case, segmenter)
    precision = segmenter.precision if case.precision == "auto" else case.precision
    name, mode = str(case.model or case.weights), "training" if case.training else "inference"
    return Timing(
        name=name,
        mode=mode,
        backend=case.backend,
        precision=precision,
        size=format_size(case.size),
        batch_size=case.batch_size,
        seconds=seconds,
        frames_per_second=case.batch_size / seconds,
        peak_megabytes=peak,
        error=error,
        within_tolerance=error <= TOLERANCES[precision],
    )


def prediction(case: Case, segmenter: Segmenter) -> TimedCall:
    """As in the command, the process keeps freed memory from here on."""
    keep_freed_memory(INFERENCE_MEGABYTES)
    scene, kind = render_scene(0, case.size), segmenter.config.usual_depth_kind
    predict = partial(segmenter.predict, scene.rgb, scene.depth, depth_unit="mm" if kind == "metric" else kind)
    if case.compile:
        for _ in range(CALLS_BEFORE_CAPTURE):
            predict()
    return lambda: predict().labels


def error_against_fp32(case: Case, segmenter: Segmenter) -> float:
    reference = Segmenter(case.load(), "cpu", "fp32")
    if case.frames:
        dataset = Dataset(case.frames, labelled=False, trained_on=segmenter.config.usual_depth)
        frames = [
            dataset.read(name).resized(case.size) for name in evenly(dataset.listed_for_training(), CHECKED_FRAMES)
        ]
    else:
        frames = [rendered_frame(case.size, segmenter.config.usual_depth_kind)]
    return relative_error(
        (segmenter.segment(frame).probabilities, reference.segment(frame).probabilities) for frame in frames
    )


def training_step(case: Case) -> TimedCall:
    """Forward, loss, backward and AdamW, on a batch that is already on the device."""
    device, weights = pick_device(case.device), case.load()
    check_precision(case.precision, device.type)
    keep_freed_memory(TRAINING_MEGABYTES)
    model = weights.create_model().to(device)
    model.encoder.requires_grad_(find_record(weights.config.model).pretrained_encoder is None)
    if case.compile:
        model.compile_blocks()
    inputs = torch.randn(case.batch_size, 4, *case.size, device=device)
    labels = torch.randint(len(weights.require_classes().names), (case.batch_size, *case.size), device=device)

    def loss() -> torch.Tensor:
        return (
            resized_cross_entropy(model.coarse_logits(inputs[:, :3], inputs[:, 3:]), labels, IGNORED) / labels.numel()
        )

    return optimised(model, loss, case.precision, device)


def optimised(
    model: torch.nn.Module, loss: Callable[[], torch.Tensor], precision: str, device: torch.device
) -> TimedCall:
    optimizer = create_optimizer(model, Settings())
    for group in optimizer.param_groups:
        group["lr"] = 6e-5

    def step() -> None:
        with tensor_float32(device, allowed=True):
            with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
                value = loss()
            value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def median_seconds(jobs: Sequence[TimedCall], repeats: int) -> list[float]:
    """The jobs take turns, so that whatever else the machine does falls on all alike."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(WARM_UP_CALLS + repeats):
        for job, seconds in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds[WARM_UP_CALLS:]) for seconds in times]


def peak_megabytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    if (status := Path("/proc/self/status")).exists():  # Linux's getrusage would count the parent's peak
        return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) * 1024 / 1e6
    if sys.platform == "win32":
        return math.nan
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
