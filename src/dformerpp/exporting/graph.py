"""The graph that every export holds: from raw colour and depth at the working size to labels at the input's size."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dformerpp.console import quiet_loggers
from dformerpp.models import Preprocessor
from dformerpp.weights.exports import Interface
from dformerpp.weights.format import Weights

CONVERTER_LOGGERS = ("torch.onnx", "torch.export", "torch.utils.cpp_extension", "onnxscript", "onnx_ir", "coremltools")


class WholeModel(nn.Module):
    def __init__(self, weights: Weights, interface: Interface, *, autocast: bool = False) -> None:
        """With `autocast`, the encoder computes in fp16. The head never does: its factorisation would overflow."""
        super().__init__()
        self.interface, self.autocast = interface, autocast
        self.preprocessor = Preprocessor(weights.config.preprocessing)
        self.model = weights.create_model().freeze()
        self.model.prepare_for_export(interface.working_size)
        for module in self.model.modules():
            # In ONNX, a norm's input must have the type of its weights.
            if autocast and isinstance(module, nn.LayerNorm | nn.BatchNorm2d):
                module.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        self.values: Tensor
        self.register_buffer("values", torch.from_numpy(weights.require_classes().values.astype("int32")))
        self.eval()

    def example(self, batch: int) -> tuple[Tensor, Tensor]:
        """After `FrameScaling`, colour comes as floats."""
        dtype = torch.float32 if self.interface.scaled_to else torch.uint8
        return example_inputs(batch, self.interface.working_size, dtype)

    def forward(self, rgb: Tensor, depth: Tensor) -> tuple[Tensor, ...]:
        """Labels and logits, then the tensors at the encoder's two ends."""
        # TensorRT takes uint8 only if the first thing done to it is a cast.
        rgb, depth = self.preprocessor(rgb.float().permute(0, 3, 1, 2), depth[:, None], self.interface.depth_kind)
        with torch.autocast("cpu", torch.float16) if self.autocast else nullcontext():
            features = self.model.encode(rgb, depth)
        features = [each.float() for each in features]
        logits = self.model.decode(features, rgb, depth)
        numbers = F.interpolate(logits, self.interface.size, mode="bilinear").argmax(1)
        return self.values[numbers], logits, rgb, depth, *features


def example_inputs(batch: int, size: tuple[int, int], colour_type: torch.dtype) -> tuple[Tensor, Tensor]:
    return torch.zeros(batch, *size, 3, dtype=colour_type), torch.ones(batch, *size)


@contextmanager
def quietly() -> Iterator[None]:
    """Converters say much about their own insides, and nothing that a user could act on."""
    with quiet_loggers(*CONVERTER_LOGGERS), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        yield
