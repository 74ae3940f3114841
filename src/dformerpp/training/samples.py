"""The stream of training samples. Sample n depends on the seed and on n alone.

So a run resumes without stored random state, and sees the same global batches with any number of processes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from dformerpp.data.augmentation import View
from dformerpp.data.dataset import Dataset
from dformerpp.data.frames import fitted
from dformerpp.models import Preprocessor
from dformerpp.training.settings import Settings
from dformerpp.weights.format import Config

ORDER_STREAM, VIEW_STREAM, MODEL_STREAM = range(3)


def steps_per_epoch(frames: int, batch_size: int) -> int:
    """The authors' count. Random repeats fill up the last batch."""
    return frames // batch_size + 1


@dataclass
class Samples(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """Augmented (4, H, W) inputs and (H, W) class numbers."""

    dataset: Dataset
    names: Sequence[str]
    config: Config
    settings: Settings
    cache_bytes: int = 0
    """Room for encoded frames, which saves decoding them in every epoch."""
    _cache: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    _order: tuple[int, np.ndarray] | None = None

    def __post_init__(self) -> None:
        self._preprocessor = Preprocessor(self.config.preprocessing)

    def __getitem__(self, position: int) -> tuple[Tensor, Tensor]:
        inputs, labels = self._encoded(self.frame_at(position))
        rng = np.random.default_rng([self.settings.seed, VIEW_STREAM, position])
        view = View.draw(rng, labels.shape, self.config.reference_size, self.settings.scales, self.settings.flip)
        return torch.from_numpy(view.of_image(inputs)).permute(2, 0, 1), torch.from_numpy(view.of_labels(labels))

    def frame_at(self, position: int) -> int:
        frames, batch_size = len(self.names), self.settings.batch_size
        length = steps_per_epoch(frames, batch_size) * batch_size
        epoch, offset = divmod(position, length)
        if self._order is None or self._order[0] != epoch:
            rng = np.random.default_rng([self.settings.seed, ORDER_STREAM, epoch])
            self._order = epoch, rng.permutation(np.resize(rng.permutation(frames), length))
        return int(self._order[1][offset])

    def _encoded(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        if index in self._cache:
            return self._cache[index]
        frame = self.dataset.read(self.names[index])
        frame = frame.resized(fitted(frame.size, self.config.size))
        assert frame.labels is not None
        # Depth is encoded before it is cropped, because the encodings depend on the whole frame.
        inputs = frame.encoded(self._preprocessor)[0].permute(1, 2, 0).contiguous().numpy()
        if (needed := inputs.nbytes + frame.labels.nbytes) <= self.cache_bytes:
            self.cache_bytes -= needed
            self._cache[index] = inputs, frame.labels
        return inputs, frame.labels
