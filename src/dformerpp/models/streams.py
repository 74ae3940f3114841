"""What every encoder has in common: a colour stream and a depth stream."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from dformerpp.descriptions.variant import Variant

HEAD_STAGES = 3
"""A head takes the last so many of an encoder's maps."""


class RGBDEncoder(nn.Module, ABC):
    """Subclass this for an encoder of your own. Have `depth` in the names of the depth stream's parts."""

    widths: tuple[int, ...]
    """The channels of each map that `features` gives."""

    def __init__(self, variant: Variant) -> None:
        super().__init__()
        self.variant = variant

    def forward(self, rgb: Tensor, depth: Tensor) -> list[Tensor]:
        """With one input only, the other stream sees that one too."""
        if self.variant.inputs == "rgb":
            return self.features(rgb, rgb)
        return self.features(depth.expand(-1, 3, -1, -1) if self.variant.inputs == "depth" else rgb, depth)

    @abstractmethod
    def features(self, rgb: Tensor, depth: Tensor) -> list[Tensor]:
        """Channels-last maps, finest first, of which the head takes the last three.

        `rgb` is (batch, 3, H, W), and `depth` has `variant.depth_stem_channels` channels.
        """
