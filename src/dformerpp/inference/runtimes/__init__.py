"""What runs a model: PyTorch, ONNX Runtime or OpenVINO."""

from typing import Protocol

import torch

from dformerpp.data.frames import Frame
from dformerpp.inference.passes import Passes
from dformerpp.inference.score_map import ScoreMap


class Runtime(Protocol):
    device: torch.device
    precision: str

    def scores(self, frame: Frame, passes: Passes) -> ScoreMap:
        """Several threads may call it at once."""
