"""Heads that serve only to pretrain an encoder."""

from collections.abc import Sequence

from torch import Tensor, nn

from dformerpp.models.layers import Linear, as_image, sum_at_finest
from dformerpp.models.streams import HEAD_STAGES, RGBDEncoder


class ClassifierHead(nn.Module):
    """(batch, classes) logits from the last stage's colour features, averaged over the image."""

    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.classifier = Linear(widths[-1], classes)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self.classifier(features[-1].mean((1, 2), keepdim=True)).flatten(1)


class TokenHead(nn.Module):
    """(batch, channels, rows, columns) tokens. It is linear, so that all that is learnt stays in the encoder."""

    def __init__(self, widths: Sequence[int], channels: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(Linear(width, channels) for width in widths[-HEAD_STAGES:])

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.projections, features[-HEAD_STAGES:], strict=True)
        return sum_at_finest([as_image(project(tokens)) for project, tokens in pairs])


class PretrainingModel(nn.Module):
    def __init__(self, encoder: RGBDEncoder, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, rgb: Tensor, depth: Tensor) -> Tensor:
        return self.head(self.encoder(rgb, depth))
