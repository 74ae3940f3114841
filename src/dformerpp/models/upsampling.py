"""Enlarging logits along the edges that colour and depth show."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dformerpp.models.layers import Conv, Linear, as_image, as_tokens

FACTOR = 4


def _neighbours(tokens: Tensor) -> Tensor:
    """(batch, rows, columns, 9, channels). The border repeats."""
    rows, columns = tokens.shape[1:3]
    padded = as_tokens(F.pad(as_image(tokens), (1, 1, 1, 1), mode="replicate"))
    return torch.stack([padded[:, y : y + rows, x : x + columns] for y in range(3) for x in range(3)], 3)


class GuidedUpsampler(nn.Module):
    """Each fine cell blends the logits of the nine tokens around it, by how much it resembles each.

    It knows no classes, so it carries over whole to weights with other ones.
    """

    def __init__(self, token_width: int, surface_width: int, width: int) -> None:
        super().__init__()
        self.from_image = Conv(4, width, 3, stride=2)
        self.guide = Conv(width + surface_width, width, 3)
        self.key = Linear(token_width, width)
        self.preference = Linear(token_width, FACTOR**2 * 9)
        offsets = ((torch.arange(FACTOR)[:, None] + 0.5) / FACTOR - 0.5 - torch.arange(-1, 2)).square()
        distances = (offsets[:, None, :, None] + offsets[None, :, None, :]).reshape(FACTOR**2, 9)
        self.nearness = nn.Parameter(-2 * distances)

    def forward(self, logits: Tensor, tokens: Tensor, image: Tensor, surfaces: Tensor) -> Tensor:
        """Channels-last `logits` and `tokens`; `surfaces` at `FACTOR` times their size, and `image` at twice that."""
        batch, rows, columns, _ = logits.shape
        guide = as_tokens(self.guide(torch.cat([F.gelu(self.from_image(image)), surfaces], 1)))
        cells = guide.reshape(batch * rows, FACTOR, columns, -1).transpose(1, 2)  # Core ML takes five axes at most
        cells = cells.reshape(batch, rows, columns, FACTOR**2, -1)
        keys = _neighbours(cells.mean(3) + self.key(tokens))
        likeness = cells @ keys.mT - keys.square().sum(-1)[..., None, :] / 2  # minus half the squared distance
        scores = likeness + self.preference(tokens).view_as(likeness) + self.nearness
        fine = (scores.softmax(-1) @ _neighbours(logits)).reshape(batch * rows, columns, FACTOR, -1).transpose(1, 2)
        return as_image(fine.reshape(batch, rows * FACTOR, columns * FACTOR, -1))
