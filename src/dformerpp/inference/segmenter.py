"""The object that labels frames."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from dformerpp.console import log
from dformerpp.data import estimated
from dformerpp.data.depth import DepthUnit, interpret
from dformerpp.data.frames import Frame, read_frame
from dformerpp.data.images import ImageSource
from dformerpp.devices import pick_device
from dformerpp.errors import InputError, listing
from dformerpp.estimation.estimator import DepthEstimator
from dformerpp.files import StrPath
from dformerpp.inference.passes import ONE_PASS, TILED, Passes
from dformerpp.inference.point_cloud import Intrinsics, IntrinsicsSource
from dformerpp.inference.result import Result
from dformerpp.inference.runtimes.choice import open_runtime
from dformerpp.inference.token_cache import TokenCache
from dformerpp.weights.format import Weights
from dformerpp.weights.sources import load_weights


def warn_of_blank_depth(names: Sequence[str]) -> None:
    if names:
        log.warning(f"The depth of {listing(names)} is all holes or one value, so those labels rest on colour alone.")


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
        weights: StrPath | Weights | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
        *,
        estimate_depth: bool | StrPath | DepthEstimator = False,
        compile: bool = False,
        token_cache: TokenCache | None = None,
    ) -> None:
        chosen, loaded = pick_device(device), load_weights(weights)
        self.config, self.provenance, self._classes = loaded.config, loaded.provenance, loaded.require_classes()
        self._runtime = open_runtime(loaded, chosen, precision, token_cache, compile=compile)
        self.device, self.precision = self._runtime.device, self._runtime.precision
        self._estimator = estimate_depth if isinstance(estimate_depth, DepthEstimator) else None
        if estimate_depth and not isinstance(estimate_depth, DepthEstimator):
            self._estimator = DepthEstimator(None if estimate_depth is True else estimate_depth, self.device)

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
            depth_unit: "mm", "m", the metres per step, "relative", "inverse" or "raw". By default 16-bit integers
                are millimetres, floats are metres and 8-bit images are relative.
            channel_order: "bgr" for an array from OpenCV or ROS.
            intrinsics: (fx, fy, cx, cy) or the camera matrix of the colour image, for `Result.point_cloud`.
                `depth_unit` must then be given.
            tile: work at the frame's full resolution, window by window, and not at the weights' working size.
        """
        camera = None if intrinsics is None else Intrinsics.parse(intrinsics, depth_unit)
        frame = self.read(rgb, depth, depth_unit, channel_order)
        warn_of_blank_depth([frame.name] * self.misses_depth(frame))
        return self.segment(frame, TILED if tile else ONE_PASS, camera)

    def read(
        self, rgb: ImageSource, depth: ImageSource | None, depth_unit: DepthUnit | None, channel_order: str = "rgb"
    ) -> Frame:
        """The first half of `predict`."""
        needs_depth = self.config.variant.inputs != "rgb" and self._estimator is None
        frame = read_frame(rgb, depth, depth_unit=depth_unit, channel_order=channel_order, needs_depth=needs_depth)
        if depth is None and self._estimator:
            return replace(frame, depth=interpret(self._estimator.estimate(frame.rgb), estimated.UNIT))
        return frame

    def misses_depth(self, frame: Frame) -> bool:
        return self.config.variant.inputs != "rgb" and frame.depth.is_blank()

    def segment(self, frame: Frame, passes: Passes = ONE_PASS, intrinsics: Intrinsics | None = None) -> Result:
        """Labels a frame that has been read."""
        if intrinsics:
            intrinsics.check_fit(frame)
        with torch.inference_mode():
            scores = self._runtime.scores(frame, passes)
            if not scores.is_finite():
                raise InputError(f"The model's output for {frame.name} is not finite. Use the precision fp32.")
            return Result(frame, scores, self._classes, intrinsics)
