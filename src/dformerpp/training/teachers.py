"""A frozen model whose output a student learns to match.

The teacher sees each frame once, whole and at its own working size. A view's geometry is then replayed on that
map, so the student can have new views for ever and the teacher costs next to nothing.
"""

import threading
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.frames import fitted
from dformerpp.errors import InputError, unknown
from dformerpp.inference.runtimes.pytorch.runtime import TorchRuntime
from dformerpp.models import Preprocessing
from dformerpp.models.registry import find_record, registered_records
from dformerpp.token_cache import TokenCache
from dformerpp.training.loading import side_by_side
from dformerpp.weights.config import Config
from dformerpp.weights.format import Weights

LARGEST_ENCODER_SIZE = (480, 640)
MAP_CACHE_BYTES = 4 << 30


def encoder_teacher(name: str) -> Weights:
    """A public encoder, as weights without a head."""
    records = {record.teacher.name: record for record in registered_records() if record.teacher}
    if name not in records:
        raise InputError(unknown("teacher", name, records))
    config = Config(
        model=records[name].name,
        reference_size=LARGEST_ENCODER_SIZE,
        preprocessing=Preprocessing(),
        labels=None,
        encoder=records[name].pretrained_encoder,
    )
    return Weights(name, config, {})


def token_width(teacher: Weights) -> int:
    """The channels of an encoder teacher's maps."""
    role = find_record(teacher.config.model).teacher
    assert role is not None
    return role.width


class Teacher:
    """Its maps are the last layer's tokens for an encoder, and the logits for a segmenter."""

    def __init__(
        self, weights: Weights, dataset: Dataset, device: torch.device, cache: TokenCache | None, processes: int
    ) -> None:
        self.weights, self.dataset, self.device = weights, dataset, device
        self.runtime = TorchRuntime(weights, device, cache=cache)
        self._maps: dict[str, Tensor] = {}
        self._room, self._lock = MAP_CACHE_BYTES // processes, threading.Lock()

    def targets(self, names: Sequence[str], views: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The frames' maps at `size`, moved by the (batch, 2, 3) `views`, and a mask of the cells inside the frame."""
        missing = list(dict.fromkeys(name for name in names if name not in self._maps))
        fresh = dict(zip(missing, side_by_side(self._compute, missing, self.device), strict=True))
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
        if self.weights.config.labels:
            whole = self.runtime.coarse_logits(self.runtime.inputs(frame))
        else:
            rgb = frame.resized(min(frame.size, fitted(frame.size, LARGEST_ENCODER_SIZE))).rgb
            image = torch.from_numpy(rgb).to(self.device).permute(2, 0, 1)[None]
            tokens = self.runtime.tokens(self.runtime.preprocessor.colour(image))
            whole = tokens[..., -token_width(self.weights) :].permute(0, 3, 1, 2)
        whole = whole.to("cpu", torch.float16, copy=True)
        with self._lock:
            if whole.nbytes <= self._room:
                self._room -= whole.nbytes
                self._maps[name] = whole
        return whole
