"""The stream of samples for classification: augmented photos, mixed in pairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dformerpp.console import log
from dformerpp.data.augmentation import photo_augmentation as augmentation
from dformerpp.data.datasets.photos import Photos
from dformerpp.data.readers.depth import Depth
from dformerpp.errors import InputError
from dformerpp.models import Preprocessor
from dformerpp.training.loading import Mapper, SampleSource, side_by_side
from dformerpp.training.samples import MIXING_STREAM, VIEW_STREAM, Order
from dformerpp.training.settings.fields import Settings
from dformerpp.weights.config import Config

MOST_FAULTS_IN_A_ROW = 10
UNREADABLE = -1


@dataclass
class _PhotoDataset(SampleSource):
    photos: Photos
    config: Config
    settings: Settings

    def __post_init__(self) -> None:
        self._preprocessor = Preprocessor(self.config.preprocessing)
        self.order = Order(len(self.photos), self.settings)

    def _read(self, index: int) -> tuple[Image.Image, Image.Image]:
        """Depth is encoded before it is cropped, because the encodings depend on the whole map."""
        colour, depth = self.photos.read(index)
        depth = depth or Depth(np.zeros((1, 1), np.float32), "relative")
        encoded = self._preprocessor.depth(torch.from_numpy(depth.values)[None, None], depth.kind)
        return colour, Image.fromarray(encoded[0, 0].numpy())

    def _joined(self, colour: Image.Image, depth: Image.Image) -> Tensor:
        normalised = self._preprocessor.colour(torch.from_numpy(np.array(colour)).permute(2, 0, 1).contiguous()[None])
        return torch.cat([normalised[0], torch.from_numpy(np.array(depth))[None]])


class PhotoSamples(_PhotoDataset):
    """(4, H, W) inputs, two classes, and the first one's share of the image."""

    def __getitems__(self, positions: Sequence[int], mapper: Mapper = side_by_side) -> list[tuple[Tensor, ...]]:
        images, classes = zip(*mapper(self.__getitem__, positions), strict=True)
        rng = np.random.default_rng([self.settings.seed, MIXING_STREAM, positions[0]])
        share = torch.tensor(mix(images, self.settings.mixup, self.settings.cutmix, rng))
        pairs = zip(classes, reversed(classes), strict=True)
        return [(image, torch.stack(pair), share) for image, pair in zip(images, pairs, strict=True)]

    def __getitem__(self, position: int) -> tuple[Tensor, ...]:
        """An image and its class, before the mixing."""
        settings, index = self.settings, self.order.frame_at(position)
        rng = np.random.default_rng([settings.seed, VIEW_STREAM, position])
        for faults in range(1, MOST_FAULTS_IN_A_ROW + 1):
            try:
                pair = self._read(index)
                break
            except InputError as fault:  # one bad file in a million should not end a run of days
                if faults == MOST_FAULTS_IN_A_ROW:
                    raise
                log.warning(f"{fault} Another photo takes its place.")
                index = int(rng.integers(len(self.photos)))
        pair = augmentation.random_crop(pair, self.config.reference_size, rng, flip=settings.flip)
        image = self._joined(*augmentation.rand_augment(pair, settings.rand_augment, rng))
        if rng.random() < settings.erasing:
            augmentation.erase(image[:3].numpy(), rng)
        return image, torch.tensor(self.photos.classes[index])


class CentreCrops(_PhotoDataset):
    """(4, H, W) inputs and their classes, for validation."""

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        try:
            pair = augmentation.centre_crop(self._read(index), self.config.reference_size)
        except InputError as fault:
            log.warning(f"{fault} It is not scored.")
            return torch.zeros(4, *self.config.reference_size), torch.tensor(UNREADABLE)
        return self._joined(*pair), torch.tensor(int(self.photos.classes[index]))


def mix(images: Sequence[Tensor], mixup: float, cutmix: float, rng: np.random.Generator) -> float:
    """Mixes each image, in place and in all four channels, with the one opposite. Returns the share that it keeps."""
    if not mixup and not cutmix:
        return 1.0
    cuts = not mixup or (bool(cutmix) and rng.random() < 0.5)
    share = rng.beta(cutmix, cutmix) if cuts else rng.beta(mixup, mixup)
    (height, width), box = images[0].shape[1:], [slice(None)] * 3
    if cuts:
        for axis, side in (1, height), (2, width):
            centre, reach = int(rng.integers(side)), int(side * math.sqrt(1 - share)) // 2
            box[axis] = slice(max(centre - reach, 0), centre + reach)
        share = 1 - images[0][tuple(box)][0].numel() / (height * width)
    for first, second in zip(images[: len(images) // 2], reversed(images), strict=False):
        step = (second[tuple(box)] - first[tuple(box)]) * (1 if cuts else 1 - share)
        first[tuple(box)] += step
        second[tuple(box)] -= step
    return float(share)
