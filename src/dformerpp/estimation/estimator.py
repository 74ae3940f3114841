"""Any of transformers' depth estimators, behind one kind of output."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dformerpp.console import log
from dformerpp.data.readers.colour import read_upright
from dformerpp.data.readers.images import ImageSource, name_of
from dformerpp.descriptions.preprocessing import UNITLESS_DEPTH_RATIO
from dformerpp.devices import pick_device
from dformerpp.errors import InputError, listing, root_cause, unknown
from dformerpp.files import StrPath
from dformerpp.schema import Size

DEFAULT_ESTIMATOR = "depth-anything/Depth-Anything-V2-Small-hf"
OUTPUTS = ("inverse", "metric")
LONGEST_SIDE = 1024
WIDEST_ASPECT = 4
FARTHEST, STEP = 65280, 32
"""A map runs from a fifth of `FARTHEST` to it. The coarse step halves a file, and is 0.25% of the distance at most."""


@dataclass(frozen=True)
class Photo:
    """A photo as the estimator takes it."""

    name: str
    size: Size
    """Of its depth map."""
    source_size: Size
    pixels: Tensor


class DepthEstimator:
    """Estimates depth from colour.

    Args:
        estimator: a transformers model, by its name on the Hugging Face hub or as a folder.
        output: what that model predicts: "inverse" or "metric" depth. By default it follows from the architecture.
    """

    def __init__(
        self, estimator: StrPath | None = None, device: str | torch.device = "auto", output: str | None = None
    ) -> None:
        if output not in (None, *OUTPUTS):
            raise InputError(unknown("estimator output", str(output), OUTPUTS))
        self.device = pick_device(device)
        self.name = str(estimator or DEFAULT_ESTIMATOR)
        self._processor, model = _load(self.name)
        self.output = output or _output_of(model.config, self.name)
        self._model = model.eval().to(self.device)

    def estimate(self, rgb: ImageSource, channel_order: str = "rgb") -> np.ndarray:
        """uint16 `relative` depth of the upright image: near is small. It is at most 1,024 pixels a side."""
        (depth,) = self.estimate_batch([self.prepare(rgb, channel_order)])
        if isinstance(depth, InputError):
            raise depth
        return depth

    def prepare(self, rgb: ImageSource, channel_order: str = "rgb") -> Photo:
        """The part of the work that needs no model, and can run in other threads."""
        colour = read_upright(rgb, channel_order)
        scale = min(1, LONGEST_SIDE / max(colour.shape))
        height, width = (max(1, round(scale * side)) for side in colour.shape[:2])
        # A processor that keeps the aspect would make a thin strip enormous.
        source = max(height, width // WIDEST_ASPECT, 8), max(width, height // WIDEST_ASPECT, 8)
        image = Image.fromarray(cv2.resize(colour, source[::-1], interpolation=cv2.INTER_AREA))
        processed = self._processor(images=image, return_tensors="pt")["pixel_values"]
        return Photo(name_of(rgb, "colour"), (height, width), source, processed)

    @torch.inference_mode()
    def estimate_batch(self, photos: Sequence[Photo], most: int = 1) -> list[np.ndarray | InputError]:
        """Only photos of one shape share a batch, of up to `most`: padding would change their depth."""
        by_shape, maps = defaultdict(list), dict[int, np.ndarray | InputError]()
        for index, photo in enumerate(photos):
            by_shape[photo.pixels.shape].append(index)
        for indices in by_shape.values():
            for start in range(0, len(indices), most):
                batch = indices[start : start + most]
                maps |= zip(batch, self._run([photos[index] for index in batch]), strict=True)
        return [maps[index] for index in range(len(photos))]

    def _run(self, photos: Sequence[Photo]) -> list[np.ndarray | InputError]:
        # fp16, because bf16 would put visible steps on a wall.
        with torch.autocast(self.device.type, torch.float16, enabled=self.device.type == "cuda"):
            outputs = self._model(pixel_values=torch.cat([photo.pixels for photo in photos]).to(self.device))
        outputs.predicted_depth = outputs.predicted_depth.float()
        sizes = {"target_sizes": [photo.source_size for photo in photos]}
        if self._model.config.model_type == "zoedepth":  # it must know how much padding to remove
            sizes["source_sizes"] = sizes["target_sizes"]
        results = self._processor.post_process_depth_estimation(outputs, **sizes)
        pairs = zip(photos, results, strict=True)
        return [self._stored(photo, result["predicted_depth"].float().cpu().numpy()) for photo, result in pairs]

    def _stored(self, photo: Photo, predicted: np.ndarray) -> np.ndarray | InputError:
        if not np.isfinite(predicted).all():
            return InputError(f"The depth that {self.name} gives {photo.name} is not finite. Use the device cpu.")
        predicted = cv2.resize(predicted, photo.size[::-1], interpolation=cv2.INTER_AREA)
        return as_relative(predicted if self.output == "inverse" else 1 / predicted.clip(1e-6))


def as_relative(inverse: np.ndarray) -> np.ndarray:
    """Inverse depth of unknown scale and shift as depth that spans a room's ratio from near to far.

    Every estimator goes this way, so the sky cannot crush the rest of a metric map. A program that takes the
    numbers for millimetres still sees no holes, and the same ratios.
    """
    low, high = np.percentile(inverse, [0.1, 99.9])
    nearness = ((inverse - low) / max(high - low, 1e-12)).clip(0, 1)
    depth = FARTHEST / (1 + (UNITLESS_DEPTH_RATIO - 1) * nearness)
    stored: np.ndarray = (np.rint(depth / STEP) * STEP).astype(np.uint16)
    return stored


def _output_of(config: Any, name: str) -> str:
    """What the processor's `post_process_depth_estimation` gives."""
    if config.model_type == "depth_anything":
        return "metric" if config.depth_estimation_type == "metric" else "inverse"
    if config.model_type == "dpt":  # MiDaS predicts inverse depth. The heads on DINOv2 learnt NYU's or KITTI's metres.
        return "metric" if getattr(config.backbone_config, "model_type", None) == "dinov2" else "inverse"
    if config.model_type in ("depth_pro", "zoedepth", "glpn"):
        return "metric"
    raise InputError(
        f"It is not known whether {name}, a {config.model_type} model, predicts inverse or metric depth. "
        "Say which with `estimate-depth --estimator-output`."
    )


def _load(name: str) -> tuple[Any, Any]:
    offline = _is_at_hand(name)
    import transformers  # takes seconds

    showed_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {"local_files_only": offline, "trust_remote_code": False}
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, **options)
        model, loading = transformers.AutoModelForDepthEstimation.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **options
        )
    except Exception as error:  # transformers passes on the errors of the hub, of JSON and of each weights format
        raise InputError(
            f"{name} is not a whole depth estimator for transformers: {str(error).splitlines()[0]}"
        ) from error
    finally:
        if showed_bars:
            transformers.logging.enable_progress_bar()
    # DPT's first fusion layer has a branch that is never run, and that Intel's files leave out.
    if missing := sorted(key for key in loading["missing_keys"] if "fusion_stage.layers.0.residual_layer1" not in key):
        raise InputError(f"{name} lacks the tensors {listing(missing, 3)}. Use a model that is trained for depth.")
    return processor, model


def _is_at_hand(name: str) -> bool:
    """Whether it is a folder or in the cache. If neither, the hub must answer now: its client would retry for long."""
    if Path(name).is_dir():
        return True
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or Path(name).parent.is_dir():
        raise InputError(f"The estimator {name} is not a folder. Check the path, or give a name such as OWNER/MODEL.")
    import huggingface_hub as hub

    if any(
        isinstance(hub.try_to_load_from_cache(name, file), str) for file in ("model.safetensors", "pytorch_model.bin")
    ):
        return True
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=5)
    except Exception as error:  # the hub passes on the errors of whichever HTTP client it uses
        raise InputError(
            f"The estimator {name} is not in the cache and could not be downloaded ({root_cause(error)}). "
            "Check its name and the network, or download it elsewhere and give its folder as --estimator."
        ) from error
    log.info(f"Downloading the estimator {name}, once.")
    return False
