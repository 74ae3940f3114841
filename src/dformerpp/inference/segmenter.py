"""The object that labels frames."""

import math
from collections.abc import Sequence

import torch

from dformerpp.console import log
from dformerpp.data.depth import DepthUnit
from dformerpp.data.frames import Frame, fitted, read_frame, scaled
from dformerpp.data.images import ImageSource, Size
from dformerpp.devices import check_precision, has_bf16, pick_device
from dformerpp.errors import InputError, listing
from dformerpp.files import StrPath
from dformerpp.inference.passes import TILED, Passes, run_passes
from dformerpp.inference.point_cloud import Intrinsics, IntrinsicsSource
from dformerpp.inference.result import Result
from dformerpp.inference.runtime import TorchRuntime
from dformerpp.inference.token_cache import TokenCache
from dformerpp.models.sizes import DINO_MODELS
from dformerpp.weights.format import Weights
from dformerpp.weights.sources import load_weights

# The model's cost grows with the square of the area, so frames taken at their own size stop here.
MOST_WORKING_PIXELS = 1_000_000
LONGEST_WORKING_SIDE = 4096
ONE_PASS = Passes()


def default_precision(model: str, device: torch.device) -> str:
    """The paper's models stay in fp32, in which they match the authors'."""
    return "bf16" if model in DINO_MODELS and has_bf16(device) else "fp32"


def warn_of_blank_depth(names: Sequence[str]) -> None:
    if names:
        log.warning(f"The depth of {listing(names)} is all holes or one value, so those labels rest on colour alone.")


class Segmenter:
    """Labels every pixel of colour + depth frames.

    Args:
        weights: "nyu-small" (the default), "nyu-base", a run folder, a weights folder, one of the authors'
            checkpoint files or "hf:owner/repository".
        device: "auto", "cpu", "cuda", "cuda:1" or "mps".
        precision: "fp32", "bf16" or, on a GPU, "fp16". "auto" is bf16 for a DINOv2 encoder on hardware that has it.
        token_cache: for training, which labels the same validation frames many times.
    """

    def __init__(
        self,
        weights: StrPath | Weights | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
        *,
        token_cache: TokenCache | None = None,
    ) -> None:
        self.device = pick_device(device)
        if precision != "auto":
            check_precision(precision, self.device)
        loaded = load_weights(weights)
        self.config, self.provenance = loaded.config, loaded.provenance
        self.precision = default_precision(self.config.model, self.device) if precision == "auto" else precision
        self._classes = loaded.require_classes()
        self._runtime = TorchRuntime(loaded, self.device, self.precision, token_cache)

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
        frame = read_frame(rgb, depth, depth_unit=depth_unit, channel_order=channel_order)
        warn_of_blank_depth([frame.name] * frame.depth.is_blank())
        return self.segment(frame, TILED if tile else ONE_PASS, camera)

    def segment(self, frame: Frame, passes: Passes = ONE_PASS, intrinsics: Intrinsics | None = None) -> Result:
        """Labels a frame that has been read."""
        if intrinsics:
            intrinsics.check_fit(frame)
        window = self.config.reference_size
        with torch.inference_mode():
            inputs = self._runtime.encode(frame.resized(self._working_size(frame.size, passes)))
            scores = run_passes(self._runtime.coarse_logits, inputs, passes, window, frame.size)
            if not scores.is_finite():
                raise InputError(f"The model's output for {frame.name} is not finite. Use the precision fp32.")
            return Result(frame, scores, self._classes, intrinsics)

    def _working_size(self, size: Size, passes: Passes) -> Size:
        if passes.full_resolution:
            return size
        most = max(MOST_WORKING_PIXELS, 2 * math.prod(self.config.reference_size))
        factor = min(math.sqrt(most / math.prod(size)), LONGEST_WORKING_SIDE / max(size))
        if self.config.size is None and passes.limit_size and factor < 1:
            return scaled(size, factor)
        return fitted(size, self.config.size)
