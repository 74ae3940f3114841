"""Running a model in PyTorch."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from dformerpp.data.augmentation.mirroring import mirrored_numbers
from dformerpp.data.frames import Frame
from dformerpp.device_names import check_precision
from dformerpp.devices import DTYPES, has_bf16, pick_device, tensor_float32
from dformerpp.inference.passes import ONE_PASS, Passes, working_size
from dformerpp.inference.runtimes.pytorch.cuda_graph import GraphReplay
from dformerpp.inference.runtimes.pytorch.inputs import encode_frame
from dformerpp.inference.runtimes.pytorch.run_passes import run_passes
from dformerpp.inference.score_map import ScoreMap
from dformerpp.models import Preprocessor
from dformerpp.models.record import ModelRecord
from dformerpp.models.registry import find_record
from dformerpp.token_cache import TokenCache, digest
from dformerpp.weights.format import Weights

# Raise it with any change to the code that alters a bit of the tokens, so that cached ones are not used.
ENCODING_VERSION = "0.3.0"


def default_precision(record: ModelRecord, device: torch.device) -> str:
    return "bf16" if record.quicker_in_bf16 and has_bf16(device) else "fp32"


class TorchRuntime:
    def __init__(
        self,
        weights: Weights,
        device: str | torch.device,
        precision: str = "auto",
        cache: TokenCache | None = None,
        *,
        compile: bool = False,
    ) -> None:
        """`cache` is used only if the model's encoder sees nothing but colour."""
        self.config, record, chosen = weights.config, find_record(weights.config.model), pick_device(device)
        check_precision(precision, chosen.type)
        self.precision = default_precision(record, chosen) if precision == "auto" else precision
        self.device, self._device, self._dtype = str(chosen), chosen, DTYPES[self.precision]
        self.cache = cache if record.encodes_colour_alone else None
        self.preprocessor = Preprocessor(weights.config.preprocessing).to(chosen)
        self.model = weights.create_model().freeze(self._dtype).to(chosen)
        if self.cache:
            label = f"{record.name} {self.precision} {chosen.type} {torch.__version__} {ENCODING_VERSION}"
            self._encoder_digest = digest(label, self.model.encoder.parameters())
        if compile:
            self.model.compile_blocks()
        else:
            self.model.pack(self._dtype)
        self._replay = GraphReplay(self.coarse_logits) if compile and chosen.type == "cuda" else None

    @torch.inference_mode()
    def scores(self, frame: Frame, passes: Passes) -> ScoreMap:
        mirrored = mirrored_numbers(self.config.labels.names) if passes.scales and self.config.labels else None
        model = self._replay or self.coarse_logits
        return run_passes(model, self.inputs(frame, passes), passes, self.config.reference_size, frame.size, mirrored)

    def inputs(self, frame: Frame, passes: Passes = ONE_PASS) -> Tensor:
        """The frame at the working size, encoded."""
        return encode_frame(frame.resized(working_size(self.config, frame.size, passes)), self.preprocessor)

    def coarse_logits(self, inputs: Tensor) -> Tensor:
        """float32 logits for (batch, 4, H, W) encoded frames, before their resize to (H, W)."""
        rgb, depth = inputs[:, :3], inputs[:, 3:]
        with self._autocast(), tensor_float32(self._device, allowed=False):
            if self.cache:
                features = [torch.cat([self.tokens(image[None]) for image in rgb])]
            else:
                features = self.model.encode(rgb, depth)
            return self.model.decode(features, rgb, depth).float()

    def tokens(self, rgb: Tensor) -> Tensor:
        """The model's `encode_colour` for one image, through the cache if there is one."""
        with self._autocast():
            if self.cache:
                return self.cache.tokens(self._encoder_digest, rgb, self.model.encode_colour)
            return self.model.encode_colour(rgb)

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32)
