"""A frame's class scores, kept at the model's coarse size and enlarged a few rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from typing_extensions import Self

from dformerpp.bilinear import bilinear_taps
from dformerpp.schema import Size

# So many numbers stay in a processor's cache, and memory does not grow with the number of classes.
BAND_NUMBERS = 1 << 19


@dataclass(frozen=True)
class Tile:
    rows: slice
    columns: slice
    scores: np.ndarray
    """float32 (classes, any height, any width), to be stretched over those rows and columns."""

    def resized_rows(self, top: int, bottom: int) -> np.ndarray:
        """Those rows of the frame, as (rows, classes, columns), by a bilinear resize."""
        wanted = slice(top - self.rows.start, bottom - self.rows.start)
        (above, above_weights), (below, below_weights) = ((at[wanted], weights[wanted]) for at, weights in self._taps)
        first, classes, width = above[0], len(self.scores), self.columns.stop - self.columns.start
        narrow = self.scores[:, first : below[-1] + 1].transpose(1, 0, 2).reshape(-1, self.scores.shape[2])
        wide = cv2.resize(narrow, (width, len(narrow))).reshape(-1, classes, width)
        band = np.empty((bottom - top, classes, width), np.float32)
        for row, out in enumerate(band):
            upper, lower = wide[above[row] - first], wide[below[row] - first]
            cv2.addWeighted(upper, above_weights[row], lower, below_weights[row], 0, dst=out)
        return band

    @cached_property
    def _taps(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return bilinear_taps(self.scores.shape[1], self.rows.stop - self.rows.start)


@dataclass(frozen=True)
class ScoreMap:
    """Where tiles overlap, their scores are averaged."""

    size: Size
    tiles: Sequence[Tile]
    are_logits: bool = True
    known_winners: np.ndarray | None = None
    """The result of `winners`, if the runtime has it already."""

    @classmethod
    def whole(cls, scores: np.ndarray, size: Size, *, are_logits: bool = True) -> Self:
        return cls(size, [Tile(slice(0, size[0]), slice(0, size[1]), scores)], are_logits)

    @property
    def classes(self) -> int:
        return len(self.tiles[0].scores)

    def is_finite(self) -> bool:
        return all(np.isfinite(tile.scores).all() for tile in self.tiles)

    def winners(self) -> np.ndarray:
        """int16 (H, W): the class with the highest score, and of equal ones the first."""
        if self.known_winners is not None:
            return self.known_winners
        # np.argmax over a middle axis takes many times as long as these maxima.
        countdown = np.arange(self.classes, 0, -1, dtype=np.min_scalar_type(self.classes))[:, None]
        winners = np.empty(self.size, np.int16)
        for rows, band in self.bands():
            is_highest = band == band.max(1, keepdims=True)
            winners[rows] = self.classes - (is_highest * countdown).max(1)
        return winners

    def confidence(self) -> np.ndarray:
        """float32 (H, W): the highest probability."""
        confidence = np.empty(self.size, np.float32)
        for rows, band in self._probability_bands():
            confidence[rows] = band.max(1)
        return confidence

    def probabilities(self) -> np.ndarray:
        """float32 (classes, H, W)."""
        probabilities = np.empty((self.classes, *self.size), np.float32)
        for rows, band in self._probability_bands():
            probabilities[:, rows] = band.transpose(1, 0, 2)
        return probabilities

    def bands(self) -> Iterator[tuple[slice, np.ndarray]]:
        """From the top: some rows, and their scores as (rows, classes, W). In that order, NumPy reduces fastest."""
        height, width = self.size
        step = max(1, BAND_NUMBERS // (self.classes * width))
        for top in range(0, height, step):
            bottom = min(top + step, height)
            band = self.tiles[0].resized_rows(top, bottom) if len(self.tiles) == 1 else self._averaged(top, bottom)
            yield slice(top, bottom), band

    def _averaged(self, top: int, bottom: int) -> np.ndarray:
        total = np.zeros((bottom - top, self.classes, self.size[1]), np.float32)
        visits = np.zeros_like(total[:, :1])
        for tile in self.tiles:
            first, last = max(top, tile.rows.start), min(bottom, tile.rows.stop)
            if first < last:
                total[first - top : last - top, :, tile.columns] += tile.resized_rows(first, last)
                visits[first - top : last - top, :, tile.columns] += 1
        total /= visits
        return total

    def _probability_bands(self) -> Iterator[tuple[slice, np.ndarray]]:
        for rows, band in self.bands():
            if self.are_logits:
                band -= band.max(1, keepdims=True)
                np.exp(band, out=band)
                band /= band.sum(1, keepdims=True)
            yield rows, band
