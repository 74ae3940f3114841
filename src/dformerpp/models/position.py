"""The learned position bias: an MLP of the offset between a query and a key."""

import torch
from torch import Tensor, nn

from dformerpp.models.geometry import Geometry
from dformerpp.models.layers import Linear
from dformerpp.ops import SeparableBias

CACHE_BYTES = 1 << 30


class PositionBias(nn.Module):
    def __init__(self, heads: int, hidden: int) -> None:
        super().__init__()
        self.hidden = Linear(2, hidden)
        self.output = Linear(hidden, heads)

    def forward(self, geometry: Geometry) -> SeparableBias:
        table = self.table(geometry.rows.offsets, geometry.columns.offsets)
        return SeparableBias(table, geometry.rows.lookup, geometry.columns.lookup)

    def table(self, rows: Tensor, columns: Tensor) -> Tensor:
        """output(relu(hidden(row, column))) for every pair of offsets, as (heads, rows, columns).

        Along one row, a hidden unit is a straight line that is switched on or off at a single column. So a
        running sum of the switches gives the row, without the (rows, columns, hidden) activations, which
        take 150 MB a block in the first stage.
        """
        row_weight, slope = self.hidden.weight.unbind(1)
        intercept = rows[:, None] * row_weight + self.hidden.bias
        with torch.no_grad():
            rising = slope >= 0
            root = -intercept / torch.where(slope == 0, torch.finfo(slope.dtype).tiny, slope)
            switch_at = torch.searchsorted(columns, root, right=True)
        # (intercept or slope, heads, rows, hidden)
        lines = torch.stack([intercept, slope.expand_as(intercept)])[:, None] * self.output.weight[:, None]
        switches = lines.new_zeros(*lines.shape[:-1], len(columns) + 1)
        switches.scatter_add_(-1, switch_at.expand_as(lines), torch.where(rising, lines, -lines))
        on_from_start = (lines * ~rising).sum(-1, keepdim=True)
        intercepts, slopes = on_from_start + switches[..., :-1].cumsum(-1)
        return intercepts + slopes * columns + self.output.bias[:, None, None]


class FrozenPositionBias(nn.Module):
    """A `PositionBias` whose weights no longer change.

    It expands and keeps the bias once a size comes twice in a row, as a camera's frames do. A single frame,
    or sizes that keep changing, would pay for the memory and never use it.
    """

    def __init__(self, table: Tensor, peers: list["FrozenPositionBias"]) -> None:
        """`peers` is one list for the whole model. Together they keep at most `CACHE_BYTES`."""
        super().__init__()
        self.table: Tensor
        self.register_buffer("table", table)
        self.latest: SeparableBias | None = None
        self.peers = peers
        peers.append(self)

    def forward(self, geometry: Geometry) -> SeparableBias:
        bias = SeparableBias(self.table, geometry.rows.lookup, geometry.columns.lookup)
        if torch.compiler.is_compiling():
            return bias
        latest = self.latest
        if latest is None or latest.rows is not bias.rows:
            self.latest = bias
            return bias
        if not latest.keep:
            kept = sum(other.nbytes for peer in self.peers if (other := peer.latest) and other.keep)
            latest.keep = kept + latest.nbytes <= CACHE_BYTES
        return latest
