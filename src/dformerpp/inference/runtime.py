"""The part of inference that depends on what runs the model."""

import torch
from torch import Tensor

from dformerpp.data.frames import Frame
from dformerpp.devices import DTYPES, tensor_float32
from dformerpp.models import Preprocessor
from dformerpp.weights.format import Weights


class TorchRuntime:
    def __init__(self, weights: Weights, device: torch.device, precision: str) -> None:
        self.device, self.dtype = device, DTYPES[precision]
        self.preprocessor = Preprocessor(weights.config.preprocessing).to(device)
        self.model = weights.create_model().freeze().to(device)

    def encode(self, frame: Frame) -> Tensor:
        return frame.encoded(self.preprocessor)

    def coarse_logits(self, inputs: Tensor) -> Tensor:
        """float32 logits for (batch, 4, H, W) encoded frames, before their resize to (H, W)."""
        mixed = torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)
        with mixed, tensor_float32(self.device, allowed=False):
            return self.model.coarse_logits(inputs[:, :3], inputs[:, 3:]).float()
