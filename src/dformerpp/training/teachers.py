"""A frozen model whose output a student learns to match.

The teacher sees each frame once, whole and at its own working size. A view's geometry is then replayed on that
map, so the student can have new views for ever and the teacher costs next to nothing.
"""

import threading
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.data.dataset import Dataset
from dformerpp.data.frames import fitted
from dformerpp.errors import InputError, unknown
from dformerpp.inference.passes import working_size
from dformerpp.inference.runtimes.pytorch import TorchRuntime
from dformerpp.inference.token_cache import TokenCache
from dformerpp.models import Preprocessing
from dformerpp.models.dino import LAYERS
from dformerpp.training.loading import side_by_side
from dformerpp.weights.encoders import ENCODERS
from dformerpp.weights.format import Config, Weights

ENCODER_TEACHERS = {"dinov2-small": "dformerpp-dino-small", "dinov2-base": "dformerpp-dino-base"}
LARGEST_ENCODER_SIZE = (480, 640)
MAP_CACHE_BYTES = 4 << 30


def encoder_teacher(name: str) -> Weights:
    """A public encoder, as weights without a head."""
    if name not in ENCODER_TEACHERS:
        raise InputError(unknown("teacher", name, ENCODER_TEACHERS))
    model, size = ENCODER_TEACHERS[name], LARGEST_ENCODER_SIZE
    config = Config(
        model=model, reference_size=size, preprocessing=Preprocessing(), labels=None, encoder=ENCODERS[model]
    )
    return Weights(name, config, {})


class Teacher:
    """Its maps are the last layer's tokens for an encoder, and the logits for a segmenter."""

    def __init__(
        self, weights: Weights, dataset: Dataset, device: torch.device, cache: TokenCache | None, processes: int
    ) -> None:
        self.config, self.dataset = weights.config, dataset
        self.runtime = TorchRuntime(weights, device, cache=cache)
        self._maps: dict[str, Tensor] = {}
        self._room, self._lock = MAP_CACHE_BYTES // processes, threading.Lock()

    def targets(self, names: Sequence[str], views: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The frames' maps as (batch, 2, 3) `views` see them at `size`, and where those see the frame at all."""
        missing = list(dict.fromkeys(name for name in names if name not in self._maps))
        fresh = dict(zip(missing, side_by_side(self._compute, missing, self.runtime.device), strict=True))
        with torch.autocast(views.device.type, enabled=False):
            grids = F.affine_grid(views, [len(views), 1, *size], align_corners=False)
            wholes = ((fresh[name] if name in fresh else self._maps[name]).to(views.device).float() for name in names)
            maps = [
                F.grid_sample(whole, grid[None], padding_mode="border", align_corners=False)
                for whole, grid in zip(wholes, grids, strict=True)
            ]
        return torch.cat(maps), grids.abs().amax(-1) < 1

    @torch.no_grad()
    def _compute(self, name: str) -> Tensor:
        frame = self.dataset.read(name)
        if self.config.labels:
            whole = self.runtime.coarse_logits(
                self.runtime.encode(frame.resized(working_size(self.config, frame.size)))
            )
        else:
            rgb = frame.resized(min(frame.size, fitted(frame.size, LARGEST_ENCODER_SIZE))).rgb
            colour = self.runtime.preprocessor.colour(
                torch.from_numpy(rgb).to(self.runtime.device).permute(2, 0, 1)[None]
            )
            whole = self.runtime.tokens(colour).chunk(len(LAYERS), -1)[-1].permute(0, 3, 1, 2)
        whole = whole.to("cpu", torch.float16, copy=True)
        with self._lock:
            if whole.nbytes <= self._room:
                self._room -= whole.nbytes
                self._maps[name] = whole
        return whole
