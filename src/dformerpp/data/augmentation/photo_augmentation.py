"""ImageNet's augmentation for a photo and its depth: geometry moves both, and colour changes leave depth alone."""

import math
import random
import threading
from typing import Any

import numpy as np
from PIL import Image

from dformerpp.schema import Size

Pair = tuple[Image.Image, Image.Image]
"""An RGB photo, and its encoded depth as floats. The depth covers the photo, whatever its own size."""

AREAS, ASPECTS = (0.08, 1.0), (3 / 4, 4 / 3)
ERASED_AREAS, ERASED_ASPECTS = (0.02, 1 / 3), (0.3, 1 / 0.3)
TRIES = 10
CENTRE_SHARE = 0.875
OPERATIONS, OPERATION_PROBABILITY, MAGNITUDE_DEVIATION = 2, 0.5, 0.5
GEOMETRIC = ("Rotate", "Shear", "Translate")
MEAN_COLOUR = (124, 116, 104)
FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)

_global_random = threading.Lock()


def random_crop(pair: Pair, size: Size, rng: np.random.Generator, *, flip: bool) -> Pair:
    width, height = pair[0].size
    top, left, rows, columns = _random_box((height, width), AREAS, ASPECTS, rng) or _widest_box(height, width)
    box = left / width, top / height, (left + columns) / width, (top + rows) / height
    colour, depth = _cut(pair, box, size, FILTERS[rng.integers(2)])
    if flip and rng.random() < 0.5:
        return colour.transpose(Image.Transpose.FLIP_LEFT_RIGHT), depth.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return colour, depth


def centre_crop(pair: Pair, size: Size) -> Pair:
    width, height = pair[0].size
    scale = CENTRE_SHARE * min(height / size[0], width / size[1])
    down, across = scale * size[0] / height / 2, scale * size[1] / width / 2
    return _cut(pair, (0.5 - across, 0.5 - down, 0.5 + across, 0.5 + down), size, Image.Resampling.BICUBIC)


def _cut(pair: Pair, box: tuple[float, float, float, float], size: Size, resample: Image.Resampling) -> Pair:
    """`box` is in shares of the image, so that it fits depth of any shape."""
    left, top, right, bottom = box

    def cut(image: Image.Image) -> Image.Image:
        width, height = image.size
        return image.resize(size[::-1], resample, (left * width, top * height, right * width, bottom * height))

    return cut(pair[0]), cut(pair[1])


def _random_box(
    size: Size, areas: tuple[float, float], aspects: tuple[float, float], rng: np.random.Generator
) -> tuple[int, int, int, int] | None:
    """Top, left, rows and columns."""
    for _ in range(TRIES):
        area, aspect = rng.uniform(*areas) * math.prod(size), math.exp(rng.uniform(*np.log(aspects)))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= size[0] and 0 < columns <= size[1]:
            return int(rng.integers(size[0] - rows + 1)), int(rng.integers(size[1] - columns + 1)), rows, columns
    return None


def _widest_box(height: int, width: int) -> tuple[int, int, int, int]:
    rows, columns = min(height, round(width / ASPECTS[0])), min(width, round(height * ASPECTS[1]))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def rand_augment(pair: Pair, magnitude: float, rng: np.random.Generator) -> Pair:
    """timm's RandAugment with its `increasing` operations. A magnitude of zero turns it off."""
    from timm.data import auto_augment  # takes seconds

    if not magnitude:
        return pair
    colour, depth = pair
    names = auto_augment.rand_augment_choices("", increasing=True)
    for _ in range(OPERATIONS):
        name = names[rng.integers(len(names))]
        if rng.random() >= OPERATION_PROBABILITY:
            continue
        level = min(max(rng.normal(magnitude, MAGNITUDE_DEVIATION), 0), 10)
        arguments = _arguments(auto_augment.LEVEL_TO_ARG[name], level, rng)
        apply: Any = auto_augment.NAME_TO_OP[name]
        resample = FILTERS[rng.integers(2)]
        colour = apply(colour, *arguments, fillcolor=MEAN_COLOUR, resample=resample)
        if name.startswith(GEOMETRIC):
            depth = apply(depth, *arguments, fillcolor=0.0, resample=resample)
    return colour, depth


def _arguments(for_level: Any, level: float, rng: np.random.Generator) -> tuple[Any, ...]:
    # timm draws the signs from Python's global generator, which neither threads nor a resumed run could repeat.
    with _global_random:
        state = random.getstate()
        random.seed(int(rng.integers(1 << 62)))
        arguments = for_level(level, {}) if for_level else ()
        random.setstate(state)
    return arguments


def erase(colour: np.ndarray, rng: np.random.Generator) -> None:
    """Fills one box of normalised (3, H, W) colour with noise."""
    if box := _random_box((colour.shape[1], colour.shape[2]), ERASED_AREAS, ERASED_ASPECTS, rng):
        top, left, rows, columns = box
        colour[:, top : top + rows, left : left + columns] = rng.standard_normal((3, rows, columns), np.float32)
