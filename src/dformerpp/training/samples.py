"""The stream of training samples. Sample n depends on the seed and on n alone.

So a run resumes without stored random state, and sees the same global batches with any number of processes.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.console import log, progress
from dformerpp.data.augmentation.views import View, jittered
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.frames import Frame, fitted
from dformerpp.data.readers.labels import IGNORED
from dformerpp.data.sensor import degraded
from dformerpp.devices import CPU, one_thread_a_frame
from dformerpp.inference.runtimes.pytorch.inputs import encode_frame
from dformerpp.inference.runtimes.pytorch.runtime import TorchRuntime
from dformerpp.models import Preprocessor
from dformerpp.threads import read_ahead
from dformerpp.training.loading import SampleSource
from dformerpp.training.settings.fields import Settings, steps_per_epoch
from dformerpp.weights.config import Config

ORDER_STREAM, VIEW_STREAM, MODEL_STREAM, FIXED_VIEW_STREAM, MIXING_STREAM, COLOUR_STREAM = range(6)
BYTES_PER_PIXEL = 3 + 4 + 2  # colour, depth and label


class Order:
    """Which frame each sample shows: all of them in every epoch, shuffled anew."""

    def __init__(self, frames: int, settings: Settings) -> None:
        self.frames, self.seed = frames, settings.seed
        self.epoch_length = steps_per_epoch(frames, settings.batch_size) * settings.batch_size
        self._latest: tuple[int, np.ndarray] = -1, np.zeros(0)

    def frame_at(self, position: int) -> int:
        (epoch, offset), latest = divmod(position, self.epoch_length), self._latest
        if latest[0] != epoch:
            rng = np.random.default_rng([self.seed, ORDER_STREAM, epoch])
            latest = self._latest = epoch, rng.permutation(np.resize(rng.permutation(self.frames), self.epoch_length))
        return int(latest[1][offset])


@dataclass
class Samples(SampleSource):
    """Augmented (4, H, W) inputs, (H, W) class numbers, the index of the frame, and `View.transform`."""

    dataset: Dataset
    names: Sequence[str]
    config: Config
    settings: Settings
    cache_bytes: int = 0
    """Room for decoded frames, which saves reading them in every epoch."""
    mirrored: Sequence[int] | None = None
    """Each class's number in a flipped view."""
    _cache: dict[int, Frame] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._preprocessor = Preprocessor(self.config.preprocessing)
        self._order = Order(len(self.names), self.settings)

    def __getitem__(self, position: int) -> tuple[Tensor, ...]:
        frame, view, rng = self._draw(position)
        if rng.random() < self.settings.sensor_noise:
            frame = replace(frame, depth=degraded(frame.depth, rng))
        return self._sample(self._order.frame_at(position), frame, view)

    def _sample(self, index: int, frame: Frame, view: View) -> tuple[Tensor, ...]:
        # Depth is encoded before it is cropped, because the encodings depend on the whole frame.
        inputs = view.of_image(encode_frame(frame, self._preprocessor)[0].permute(1, 2, 0).contiguous().numpy())
        labels = np.zeros(0, np.int16) if frame.labels is None else view.of_labels(frame.labels)
        if view.flip and self.mirrored:
            labels = np.array([*self.mirrored, IGNORED], np.int16)[labels]
        transform = torch.from_numpy(view.transform())
        return torch.from_numpy(inputs).permute(2, 0, 1), torch.from_numpy(labels), torch.tensor(index), transform

    def colour(self, position: int) -> Tensor:
        """The first three channels of a sample, without the work on its depth."""
        frame, view, _ = self._draw(position)
        colour = self._preprocessor.colour(torch.from_numpy(frame.rgb).permute(2, 0, 1)[None])[0]
        # With a fourth channel, because OpenCV rounds three differently.
        return torch.from_numpy(view.of_image(F.pad(colour.permute(1, 2, 0), (0, 1)).numpy())).permute(2, 0, 1)[:3]

    def _draw(self, position: int) -> tuple[Frame, View, np.random.Generator]:
        settings, (index, number) = self.settings, self.view_at(position)
        frame, rng = self._frame(index), np.random.default_rng([settings.seed, VIEW_STREAM, position])
        if settings.jitter:  # a fixed view keeps its colours, or its tokens could not be cached
            view_key = [position] if number is None else [index, number]
            colours = np.random.default_rng([settings.seed, COLOUR_STREAM, *view_key])
            frame = replace(frame, rgb=jittered(frame.rgb, settings.jitter, colours))
        if number is None:
            return frame, View.draw(rng, frame.size, self.config.reference_size, settings.scales, settings.flip), rng
        return frame, self._fixed_view(index, frame, number), rng

    def view_at(self, position: int) -> tuple[int, int | None]:
        """The frame of a sample and, where each frame has only so many views, which of them."""
        index, views = self._order.frame_at(position), self.settings.views
        return index, (position // self._order.epoch_length + index) % views if views else None

    def _fixed_view(self, index: int, frame: Frame, number: int) -> View:
        """First the frame as it is, then flipped. A view is the same in every run with this seed."""
        settings = self.settings
        plain_views = 2 if settings.flip else 1
        rng = np.random.default_rng([settings.seed, FIXED_VIEW_STREAM, zlib.crc32(self.names[index].encode()), number])
        scales = [1] if number < plain_views else settings.scales
        view = View.draw(rng, frame.size, self.config.reference_size, scales, flip=False)
        return replace(view, flip=settings.flip and number % 2 == 1)

    def _frame(self, index: int) -> Frame:
        if index in self._cache:
            return self._cache[index]
        frame = self.dataset.read(self.names[index])
        frame = frame.resized(fitted(frame.size, self.config.size))
        if (needed := BYTES_PER_PIXEL * math.prod(frame.size)) <= self.cache_bytes:
            self.cache_bytes -= needed
            self._cache[index] = frame
        return frame


class WholeFrames(Samples):
    """Frame n without augmentation, for validation."""

    def __getitem__(self, position: int) -> tuple[Tensor, ...]:
        frame = self._frame(position)
        return self._sample(position, frame, View(False, frame.size, (0, 0), self.config.reference_size))


@dataclass
class WithTokens(SampleSource):
    """Samples with the frozen encoder's tokens as a last part."""

    samples: Samples
    runtime: TorchRuntime

    def __getitem__(self, position: int) -> tuple[Tensor, ...]:
        sample = self.samples[position]
        return *sample, self.runtime.tokens(sample[0][None, :3])[0]

    def fill(self, positions: Iterable[int], rank: int, processes: int, training_seconds: float) -> None:
        """Encodes each view that `positions` will need, so that the steps then all take the same time."""
        position_of_view = {self.samples.view_at(position): position for position in positions}
        mine = list(position_of_view.values())[rank::processes]
        with (
            one_thread_a_frame(CPU) as threads,
            progress("Encoding views", len(mine), followed_by=training_seconds) as advance,
        ):
            for encoding in read_ahead(lambda n: self.runtime.tokens(self.samples.colour(n)[None]), mine, threads):
                encoding.result()
                if self.runtime.cache and self.runtime.cache.full:
                    log.warning("The token cache is full, so the other views are encoded each time. Raise cache_gb.")
                    return
                advance()
