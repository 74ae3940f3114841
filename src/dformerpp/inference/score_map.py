"""A frame's class scores, kept at the model's coarse size and enlarged a few rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from typing_extensions import Self

from dformerpp.data.images import Size
from dformerpp.ops.bands import resized_rows, row_bands


@dataclass(frozen=True)
class Tile:
    rows: slice
    columns: slice
    scores: Tensor
    """(classes, any height, any width), to be stretched over those rows and columns."""


@dataclass(frozen=True)
class ScoreMap:
    """Where tiles overlap, their scores are averaged."""

    size: Size
    tiles: Sequence[Tile]
    are_logits: bool = True

    @classmethod
    def whole(cls, scores: Tensor, size: Size, *, are_logits: bool = True) -> Self:
        return cls(size, [Tile(slice(0, size[0]), slice(0, size[1]), scores)], are_logits)

    @property
    def classes(self) -> int:
        return len(self.tiles[0].scores)

    def bands(self) -> Iterator[Tensor]:
        """From the top, as (rows, classes, width)."""
        first = self.tiles[0].scores
        for band in row_bands(first, self.size):
            if len(self.tiles) == 1:
                yield resized_rows(first, self.size, band)
                continue
            total = first.new_zeros(band.stop - band.start, self.classes, self.size[1])
            visits = torch.zeros_like(total[:, :1])
            for tile in self.tiles:
                top, bottom = max(band.start, tile.rows.start), min(band.stop, tile.rows.stop)
                if top < bottom:
                    size = tile.rows.stop - tile.rows.start, tile.columns.stop - tile.columns.start
                    part = resized_rows(tile.scores, size, slice(top - tile.rows.start, bottom - tile.rows.start))
                    total[top - band.start : bottom - band.start, :, tile.columns] += part
                    visits[top - band.start : bottom - band.start, :, tile.columns] += 1
            yield total.div_(visits)

    def probability_bands(self) -> Iterator[Tensor]:
        return (band.softmax(1) if self.are_logits else band for band in self.bands())

    def dense(self) -> Tensor:
        """(classes, height, width)."""
        return torch.cat([band.transpose(0, 1) for band in self.bands()], 1)

    def is_finite(self) -> bool:
        return all(bool(tile.scores.sum().isfinite()) for tile in self.tiles)

    def on_cpu(self) -> Self:
        return replace(self, tiles=[replace(tile, scores=tile.scores.cpu()) for tile in self.tiles])
