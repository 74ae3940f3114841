"""What runs a model: PyTorch, ONNX Runtime or OpenVINO."""

from typing import Protocol

from dformerpp.data.frames import Frame
from dformerpp.inference.passes import Passes
from dformerpp.inference.score_map import ScoreMap


class Runtime(Protocol):
    @property
    def device(self) -> str:
        """Where it really runs, such as `cpu` or `cuda:1`."""

    @property
    def precision(self) -> str: ...

    def scores(self, frame: Frame, passes: Passes) -> ScoreMap:
        """Several threads may call it at once."""
