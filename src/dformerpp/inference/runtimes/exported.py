"""What the runtimes of exports have in common."""

from abc import ABC, abstractmethod

import numpy as np

from dformerpp.console import log
from dformerpp.data.frames import ASPECT_TOLERANCE, Frame, check_modality
from dformerpp.descriptions.preprocessing import unitless_distance
from dformerpp.errors import InputError
from dformerpp.inference.passes import ONE_PASS, Passes, working_size
from dformerpp.inference.score_map import ScoreMap
from dformerpp.schema import format_size
from dformerpp.weights.config import Config
from dformerpp.weights.exports import SCALED_INPUTS, ExportedWeights, Interface


def export_inputs(frame: Frame, config: Config, interface: Interface, *, scaled: bool = False) -> dict[str, np.ndarray]:
    """A frame as an export takes it: a batch of one, stretched to its size or, `scaled`, to its working size."""
    check_modality(frame.depth.kind == "raw", config.preprocessing.raw, frame.name)
    fitted = frame.resized(interface.working_size if scaled else interface.size)
    depth, kind = fitted.depth.values, frame.depth.kind
    if kind != interface.depth_kind and config.variant.uses_depth:
        if interface.depth_kind != "metric" or config.preprocessing.depth_encoding not in ("log", "standard"):
            raise InputError(
                f"{frame.name} has {kind} depth, and this export takes {interface.depth_kind}. "
                f"Export again with --depth-kind {kind}."
            )
        # Those encodings ignore the unit, so these distances encode just as the depth itself would.
        depth = 1 / unitless_distance(depth) if kind == "inverse" else unitless_distance(depth)
    if scaled:
        return dict(zip(SCALED_INPUTS, (fitted.rgb[None].astype(np.float32), depth[None]), strict=True))
    return {"rgb": fitted.rgb[None], "depth": depth[None]}


class ExportRuntime(ABC):
    def __init__(self, weights: ExportedWeights, whole: bool) -> None:
        """Unless `whole`, a graph's own scaling is left out: a frame of another size would be scaled twice."""
        self.weights, self.skips_scaling = weights, bool(weights.interface.scaled_to) and not whole
        self._has_warned = False

    @abstractmethod
    def logits(self, inputs: dict[str, np.ndarray]) -> np.ndarray: ...

    def scores(self, frame: Frame, passes: Passes) -> ScoreMap:
        if passes != ONE_PASS:
            raise InputError(f"{self.weights.source} runs once, at one size. For scales or tiles, use its weights.")
        config, interface = self.weights.config, self.weights.interface
        self._compare_sizes(frame)
        logits = self.logits(export_inputs(frame, config, interface, scaled=self.skips_scaling))
        return ScoreMap.whole(logits[0], frame.size)

    def _compare_sizes(self, frame: Frame) -> None:
        fixed, right = self.weights.interface.working_size, working_size(self.weights.config, frame.size)
        if not self._has_warned and not np.allclose(fixed, right, rtol=ASPECT_TOLERANCE):
            self._has_warned = True
            log.warning(
                f"{self.weights.source} sees every frame at {format_size(fixed)}, and its weights would see "
                f"{frame.name} at {format_size(right)}. For their labels, export with --size {format_size(right)}."
            )
