"""The paper's augmentation: a flip, one of a few scales, a crop, and centred padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from dformerpp.data.readers.labels import IGNORED
from dformerpp.schema import Size


@dataclass(frozen=True)
class View:
    """One draw of the augmentation. It applies alike to any map of the frame."""

    flip: bool
    scaled: Size
    corner: tuple[int, int]
    crop: Size

    @classmethod
    def draw(cls, rng: np.random.Generator, size: Size, crop: Size, scales: Sequence[float], flip: bool) -> "View":
        scale = scales[int(rng.integers(len(scales)))]
        height, width = (max(1, int(side * scale)) for side in size)
        top, left = rng.integers([max(height - crop[0], 0) + 1, max(width - crop[1], 0) + 1]).tolist()
        return cls(flip and rng.random() < 0.5, (height, width), (top, left), crop)

    def of_image(self, image: np.ndarray) -> np.ndarray:
        """For normalised (H, W, channels) input. It is padded with zeros, the mean."""
        return self._apply(image, cv2.INTER_LINEAR, 0)

    def of_labels(self, labels: np.ndarray) -> np.ndarray:
        return self._apply(labels, cv2.INTER_NEAREST_EXACT, IGNORED)

    def transform(self) -> np.ndarray:
        """The (2, 3) matrix from places in the crop to places in the frame, both as (x, y) from -1 to 1."""
        matrix = np.zeros((2, 3), np.float32)
        for row, scaled, corner, crop in zip((1, 0), self.scaled, self.corner, self.crop, strict=True):
            first = corner - max(crop - scaled, 0) // 2
            matrix[row, row], matrix[row, 2] = crop / scaled, (2 * first + crop) / scaled - 1
        matrix[0] *= -1 if self.flip else 1
        return matrix

    def _apply(self, array: np.ndarray, interpolation: int, fill: int) -> np.ndarray:
        array = cv2.resize(cv2.flip(array, 1) if self.flip else array, self.scaled[::-1], interpolation=interpolation)
        top, left = self.corner
        array = array[top : top + self.crop[0], left : left + self.crop[1]]
        rows, columns = self.crop[0] - array.shape[0], self.crop[1] - array.shape[1]
        margins = rows // 2, rows - rows // 2, columns // 2, columns - columns // 2
        return cv2.copyMakeBorder(array, *margins, cv2.BORDER_CONSTANT, value=[fill] * 4)


def jittered(rgb: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """uint8 colour with brightness, contrast and saturation changed by up to `strength`, and a slight cast."""
    brightness, contrast, saturation = 1 + strength * rng.uniform(-1, 1, 3)
    gains = brightness * (1 + strength / 3 * rng.uniform(-1, 1, (3, 1)))
    mixing = contrast * (saturation * np.eye(3) + (1 - saturation) / 3)
    return cv2.transform(rgb, gains * np.hstack([mixing, np.full((3, 1), (1 - contrast) * rgb[::8, ::8].mean())]))
