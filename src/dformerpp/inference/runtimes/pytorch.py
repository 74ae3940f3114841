"""Running a model in PyTorch."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from dformerpp.data.frames import Frame
from dformerpp.data.mirroring import mirrored_numbers
from dformerpp.devices import DTYPES, INFERENCE_MEGABYTES, has_bf16, keep_freed_memory, tensor_float32
from dformerpp.inference.passes import Passes, run_passes, working_size
from dformerpp.inference.runtimes.cuda_graph import GraphReplay
from dformerpp.inference.score_map import ScoreMap
from dformerpp.inference.token_cache import TokenCache, digest
from dformerpp.models import Preprocessor
from dformerpp.models.dino import DinoDFormerPP
from dformerpp.models.sizes import QUICKER_IN_BF16
from dformerpp.weights.format import Weights

# Raise it with any change to the code that alters a bit of the tokens, so that cached ones are not used.
ENCODING_VERSION = "0.3.0"


class TorchRuntime:
    def __init__(
        self,
        weights: Weights,
        device: torch.device,
        precision: str = "auto",
        cache: TokenCache | None = None,
        *,
        compile: bool = False,
    ) -> None:
        if precision == "auto":
            precision = "bf16" if weights.config.model in QUICKER_IN_BF16 and has_bf16(device) else "fp32"
        self.config, self.precision = weights.config, precision
        self.device, self.dtype, self.cache = device, DTYPES[precision], cache
        if device.type == "cpu":
            keep_freed_memory(INFERENCE_MEGABYTES)
        self.preprocessor = Preprocessor(weights.config.preprocessing).to(device)
        self.model = weights.create_model().freeze(self.dtype).to(device)
        if cache and isinstance(self.model, DinoDFormerPP):
            label = f"{weights.config.model} {precision} {device.type} {torch.__version__} {ENCODING_VERSION}"
            self._encoder_digest = digest(label, self.model.encoder.parameters())
        if compile:
            self.model.compile_blocks()
        else:
            self.model.pack(self.dtype)
        self._replay = GraphReplay(self.coarse_logits) if compile and device.type == "cuda" else None

    def scores(self, frame: Frame, passes: Passes) -> ScoreMap:
        inputs = self.encode(frame.resized(working_size(self.config, frame.size, passes)))
        mirrored = mirrored_numbers(self.config.labels.names) if passes.scales and self.config.labels else None
        model = self._replay or self.coarse_logits
        return run_passes(model, inputs, passes, self.config.reference_size, frame.size, mirrored)

    def encode(self, frame: Frame) -> Tensor:
        return frame.encoded(self.preprocessor)

    def coarse_logits(self, inputs: Tensor) -> Tensor:
        """float32 logits for (batch, 4, H, W) encoded frames, before their resize to (H, W)."""
        rgb, depth = inputs[:, :3], inputs[:, 3:]
        with self._precision(), tensor_float32(self.device, allowed=False):
            if self.cache and isinstance(self.model, DinoDFormerPP):
                return self.model.decode(torch.cat([self.tokens(image[None]) for image in rgb]), rgb, depth)
            return self.model.coarse_logits(rgb, depth).float()

    def tokens(self, rgb: Tensor) -> Tensor:
        """The encoder's tokens for one image, through the cache if there is one."""
        assert isinstance(self.model, DinoDFormerPP)
        with self._precision():
            return (
                self.cache.tokens(self._encoder_digest, rgb, self.model.tokens)
                if self.cache
                else self.model.tokens(rgb)
            )

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)
