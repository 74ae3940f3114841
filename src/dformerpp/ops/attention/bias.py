"""A position bias kept as three small factors, because the whole of it can take gigabytes."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dformerpp.ops.bands import band_length
from dformerpp.ops.constants import cached_constant
from dformerpp.ops.linear import product

COLUMN_MULTIPLE = 16


@dataclass
class SeparableBias:
    """bias[h, (y, x), (ky, kx)] = sum over i, j of rows[y, ky, i] * table[h, i, j] * columns[x, kx, j]."""

    table: Tensor
    rows: Tensor
    columns: Tensor
    keep: bool = False
    """Whether the bands are stored for the next call. Only for a table that no longer changes."""
    _kept: tuple[tuple[int, torch.dtype], list[Tensor]] | None = None
    _by_column: Tensor | None = None

    @property
    def nbytes(self) -> int:
        """The size of the whole bias."""
        pairs = self.rows.shape[:2].numel() * self.columns.shape[:2].numel()
        return len(self.table) * pairs * self.table.element_size()

    def bands(self, width: int, dtype: torch.dtype) -> Iterator[Tensor]:
        """The bias for a few rows of queries at a time, as (heads, queries, keys zero-padded to `width`)."""
        if not self.keep:
            return self._expand(width, dtype)
        if self._kept is None or self._kept[0] != (width, dtype):
            self._kept = (width, dtype), list(self._expand(width, dtype))
        return iter(self._kept[1])

    def by_column(self) -> Tensor:
        """The table with the columns' factor applied, as `Operands` has it. It is a small part of the whole bias."""
        if self._by_column is not None:
            return self._by_column
        lookup = _padded_columns(self.columns)
        with torch.autocast(self.table.device.type, enabled=False):
            applied = product(self.table.flatten(0, 1)[None].float(), lookup.flatten(0, 1).T[None])
        applied = applied.reshape(*self.table.shape[:2], *lookup.shape[:2]).contiguous()
        self._by_column = applied if self.keep else None
        return applied

    def row_taps(self) -> tuple[Tensor, Tensor]:
        """The indices and the weights that are not zero in `rows`: one at the reference size, else up to four."""
        return _taps(self.rows)

    def _expand(self, width: int, dtype: torch.dtype) -> Iterator[Tensor]:
        heads, (columns, key_columns), key_rows = len(self.table), self.columns.shape[:2], self.rows.shape[1]
        by_column = (self.table.transpose(0, 1) @ self.columns.flatten(0, 1).T).flatten(1)
        step = min(band_length(self.table, heads * columns * width), len(self.rows))
        for top in range(0, len(self.rows), step):
            rows = self.rows[top : top + step]
            band = (rows @ by_column).to(dtype).view(len(rows), key_rows, heads, columns, key_columns)
            band = band.permute(2, 0, 3, 1, 4).reshape(heads, len(rows) * columns, -1)
            yield F.pad(band, (0, width - band.shape[-1])) if width > band.shape[-1] else band


# Tensors hash by identity, and the blocks of a stage share theirs.
@cached_constant
def _padded_columns(columns: Tensor) -> Tensor:
    return F.pad(columns.transpose(0, 1), (0, 0, 0, -len(columns) % COLUMN_MULTIPLE)).contiguous()


@cached_constant
def _taps(rows: Tensor) -> tuple[Tensor, Tensor]:
    indices = rows.abs().topk(int(rows.count_nonzero(-1).max())).indices
    return indices.int(), rows.gather(-1, indices)
