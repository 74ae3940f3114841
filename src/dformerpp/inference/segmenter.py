"""The object that labels frames."""

from dataclasses import replace
from typing import TYPE_CHECKING

from dformerpp.console import log
from dformerpp.data.checks.registration import FEWEST_FRAMES_FOR_NO_MATCH, Registration
from dformerpp.data.datasets import estimated
from dformerpp.data.datasets.description import declared_unit
from dformerpp.data.frames import Frame, read_frame
from dformerpp.data.readers.depth import DepthUnit, interpret
from dformerpp.data.readers.images import ImageSource
from dformerpp.errors import InputError
from dformerpp.extras import require_pytorch
from dformerpp.files import StrPath
from dformerpp.inference.depth_notes import DepthNotes
from dformerpp.inference.passes import ONE_PASS, TILED, Passes
from dformerpp.inference.point_cloud import Intrinsics, IntrinsicsSource
from dformerpp.inference.result import Result
from dformerpp.inference.runtimes.choice import open_runtime
from dformerpp.weights.config import WeightsInfo
from dformerpp.weights.sources import open_weights

if TYPE_CHECKING:
    import torch

    from dformerpp.estimation.estimator import DepthEstimator
    from dformerpp.token_cache import TokenCache


class Segmenter:
    """Labels every pixel of colour + depth frames.

    Args:
        weights: "nyu-small" (the default), "nyu-base", a run folder, a weights folder, one of the authors'
            checkpoint files, an ONNX or OpenVINO export, or "hf:owner/repository".
        device: "auto", "cpu", "cuda", "cuda:1" or "mps".
        precision: "fp32", "bf16" or, on a GPU, "fp16". "auto" is bf16 for the dino models and the paper's Tiny,
            Small and Base, on hardware that has it, and else fp32.
        estimate_depth: estimate the depth of frames that come without it. True takes the default estimator. It may
            also be another one's name or folder, or a `DepthEstimator`.
        compile: for long streams of one size: compile the blocks and, on CUDA, replay them as a graph.
        token_cache: for training, which labels the same validation frames many times.
    """

    def __init__(
        self,
        weights: StrPath | WeightsInfo | None = None,
        device: "str | torch.device" = "auto",
        precision: str = "auto",
        *,
        estimate_depth: "bool | StrPath | DepthEstimator" = False,
        compile: bool = False,
        token_cache: "TokenCache | None" = None,
    ) -> None:
        opened = open_weights(weights)
        self.config, self.provenance, self._classes = opened.config, opened.provenance, opened.require_classes()
        self._runtime = open_runtime(opened, str(device), precision, token_cache, compile=compile)
        self.device, self.precision = self._runtime.device, self._runtime.precision
        self._notes = DepthNotes(self.config)
        self._registration: Registration | None = Registration()
        self._estimator = _open_estimator(estimate_depth, self.device) if estimate_depth else None

    @property
    def classes(self) -> dict[int, str]:
        """Each value that `Result.labels` can hold, and its name."""
        return self._classes.names_by_value()

    def predict(
        self,
        rgb: ImageSource,
        depth: ImageSource | None = None,
        *,
        depth_unit: DepthUnit | None = None,
        channel_order: str = "rgb",
        intrinsics: IntrinsicsSource | None = None,
        tile: bool = False,
    ) -> Result:
        """Labels one frame, given as paths, NumPy arrays or PIL images.

        Args:
            depth_unit: "mm", "m", the metres per step, "relative", "inverse" or "raw". By default that of a
                dataset.yaml above the depth file, else that which the weights were trained on. Failing both,
                16-bit integers are millimetres, floats are metres and 8-bit images are relative.
            channel_order: "bgr" for an array from OpenCV or ROS.
            intrinsics: (fx, fy, cx, cy) or the camera matrix of the colour image, for `Result.point_cloud`.
                `depth_unit` must then be given, here or by a dataset.yaml.
            tile: work at the frame's full resolution, window by window, and not at the weights' working size.
        """
        camera = None if intrinsics is None else Intrinsics.parse(intrinsics, depth_unit or declared_unit(depth))
        frame = self.read(rgb, depth, depth_unit, channel_order)
        self._notes.add(frame)
        self._notes.tell()
        if camera:
            self._measure_registration(frame)
        return self.segment(frame, TILED if tile else ONE_PASS, camera)

    def read(
        self, rgb: ImageSource, depth: ImageSource | None, depth_unit: DepthUnit | None, channel_order: str = "rgb"
    ) -> Frame:
        """The first half of `predict`."""
        needs_depth = self.config.variant.uses_depth and self._estimator is None
        frame = read_frame(
            rgb,
            depth,
            depth_unit=declared_unit(depth) if depth_unit is None else depth_unit,
            channel_order=channel_order,
            needs_depth=needs_depth,
            trained_on=self.config.usual_depth,
        )
        if depth is None and self._estimator:
            return replace(frame, depth=interpret(self._estimator.estimate(frame.rgb), estimated.UNIT))
        return frame

    def _measure_registration(self, frame: Frame) -> None:
        """On the first frame and, unless that settles it, on the first few together. Later ones cost nothing."""
        registration = self._registration
        if registration and registration.add(frame) and len(registration.edges) in (1, FEWEST_FRAMES_FOR_NO_MATCH):
            offset, warning = registration.judge()
            if warning:
                log.warning(warning)
            if offset or warning:
                self._registration = None

    def segment(self, frame: Frame, passes: Passes = ONE_PASS, intrinsics: Intrinsics | None = None) -> Result:
        """Labels a frame that has been read."""
        if intrinsics:
            intrinsics.check_fit(frame)
        scores = self._runtime.scores(frame, passes)
        if not scores.is_finite():
            raise InputError(f"The model's output for {frame.name} is not finite. Use the precision fp32.")
        return Result(frame, scores, self._classes, intrinsics)


def _open_estimator(given: "bool | StrPath | DepthEstimator", device: str) -> "DepthEstimator":
    require_pytorch("Estimating depth")
    from dformerpp.estimation.estimator import DepthEstimator

    if isinstance(given, DepthEstimator):
        return given
    return DepthEstimator(None if isinstance(given, bool) else given, device)
