"""The object that labels frames."""

import math

import torch

from dformerpp.console import log
from dformerpp.data.depth import DepthUnit
from dformerpp.data.frames import Frame, fitted, read_frame, scaled
from dformerpp.data.images import ImageSource, Size
from dformerpp.devices import check_precision, pick_device
from dformerpp.errors import InputError
from dformerpp.files import StrPath
from dformerpp.inference.passes import Passes, run_passes
from dformerpp.inference.result import Result
from dformerpp.inference.runtime import TorchRuntime
from dformerpp.weights.format import Weights
from dformerpp.weights.sources import load_weights

# The model's cost grows with the square of the area, so frames taken at their own size stop here.
MOST_WORKING_PIXELS = 1_000_000
ONE_PASS = Passes()


class Segmenter:
    """Labels every pixel of colour + depth frames.

    Args:
        weights: a run folder, a weights folder, one of the authors' checkpoint files or "hf:owner/repository".
        device: "auto", "cpu", "cuda", "cuda:1" or "mps".
        precision: "fp32", "bf16" or, on a GPU, "fp16".
    """

    def __init__(
        self,
        weights: StrPath | Weights | None = None,
        device: str | torch.device = "auto",
        precision: str = "fp32",
    ) -> None:
        self.device = pick_device(device)
        check_precision(precision, self.device)
        loaded = load_weights(weights)
        self.config = loaded.config
        self._classes = loaded.require_classes()
        self._runtime = TorchRuntime(loaded, self.device, precision)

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
    ) -> Result:
        """Labels one frame, given as paths, NumPy arrays or PIL images.

        Args:
            depth_unit: "mm", "m", the metres per step, "relative", "inverse" or "raw". By default 16-bit integers
                are millimetres, floats are metres and 8-bit images are relative.
            channel_order: "bgr" for an array from OpenCV or ROS.
        """
        return self.segment(read_frame(rgb, depth, depth_unit=depth_unit, channel_order=channel_order))

    def segment(self, frame: Frame, passes: Passes = ONE_PASS) -> Result:
        """Labels a frame that has been read."""
        if frame.depth.is_blank():
            log.warning(f"The depth of {frame.name} is all holes or one value, so its labels rest on colour alone.")
        with torch.inference_mode():
            inputs = self._runtime.encode(frame.resized(self._working_size(frame.size, passes)))
            scores = run_passes(self._runtime.coarse_logits, inputs, passes, self.config.reference_size)
            if not scores.sum().isfinite():
                raise InputError(f"The model's output for {frame.name} is not finite. Use the precision fp32.")
            return Result(frame.rgb, scores, self._classes, are_logits=not passes.scales)

    def _working_size(self, size: Size, passes: Passes) -> Size:
        most = max(MOST_WORKING_PIXELS, 2 * math.prod(self.config.reference_size))
        if self.config.size is None and passes.limit_size and math.prod(size) > most:
            return scaled(size, math.sqrt(most / math.prod(size)))
        return fitted(size, self.config.size)
