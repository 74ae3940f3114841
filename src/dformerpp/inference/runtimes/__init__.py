"""What runs a model: PyTorch, ONNX Runtime or OpenVINO."""

from typing import Protocol

import torch

from dformerpp.data.frames import Frame
from dformerpp.devices import has_bf16
from dformerpp.inference.passes import Passes
from dformerpp.inference.score_map import ScoreMap
from dformerpp.models.sizes import DINO_MODELS

# Nano would gain nothing, and the others' gain has not been measured.
QUICKER_IN_BF16 = (*DINO_MODELS, "dformerpp-tiny", "dformerpp-small", "dformerpp-base")


class Runtime(Protocol):
    device: torch.device
    precision: str

    def scores(self, frame: Frame, passes: Passes) -> ScoreMap:
        """Several threads may call it at once."""


def default_precision(model: str, device: torch.device, *, quantised: bool = False) -> str:
    """A quantised model has already given up fp32's exactness."""
    return "bf16" if (quantised or model in QUICKER_IN_BF16) and has_bf16(device) else "fp32"
