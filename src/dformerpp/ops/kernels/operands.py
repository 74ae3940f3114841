"""What the fused attention kernels take."""

from typing import NamedTuple

from torch import Tensor

# The kernels are written for the released attention: heads of 24 channels, and a 3x3 window.
CHANNELS, CELLS = 24, 9
# A shorter vector is normalised as if it had this length, as in the authors' code.
SHORTEST = 1e-12


class Operands(NamedTuple):
    """All contiguous. The bias of the query at (y, x) and the pooled key at (ky, kx) is the sum over taps of
    tap_weights[y, ky, tap] * by_column[head, tap_rows[y, ky, tap], kx, x]."""

    query: Tensor
    key: Tensor
    value: Tensor
    """Each (batch, rows, columns, heads, 24)."""
    pooled_key: Tensor
    pooled_value: Tensor
    """Each (batch, heads, pooled tokens, 24)."""
    window_bias: Tensor
    """(heads, 9)."""
    extra: Tensor
    """(batch, rows, columns, heads, 9)."""
    by_column: Tensor
    """(heads, row offsets, key columns, columns padded to a multiple of 16)."""
    tap_rows: Tensor
    tap_weights: Tensor

    def sizes(self) -> tuple[int, ...]:
        """Batch, rows, columns, heads, key rows, key columns, row offsets, taps and padded columns."""
        (_, offsets, key_columns, padded), (_, key_rows, taps) = self.by_column.shape, self.tap_rows.shape
        return *self.query.shape[:4], key_rows, key_columns, offsets, taps, padded
