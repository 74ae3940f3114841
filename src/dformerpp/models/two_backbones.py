"""The usual baseline: one image encoder for colour and a second for depth, added together at each stride."""

from typing import Any

import torch
from torch import Tensor, nn

from dformerpp.descriptions.variant import Variant
from dformerpp.errors import InputError, root_cause, unknown
from dformerpp.models.layers import as_tokens
from dformerpp.models.streams import RGBDEncoder

LEVELS = 4
PROBE_SIZE = (96, 128)


def _create_backbone(name: str, channels: int, drop_path: float = 0, *, pretrained: bool = False) -> Any:
    import timm  # takes seconds

    # Only timm's own names: it would fetch an `hf-hub:` one, whichever weights file gave it.
    if ":" in name or not timm.is_model(name):
        raise InputError(unknown("timm model", name, timm.list_models(), most=8))
    options: dict[str, Any] = {"drop_path_rate": drop_path} if drop_path else {}
    try:
        return timm.create_model(name, pretrained, features_only=True, in_chans=channels, **options)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise InputError(f"timm's {name} cannot be a backbone here: {error}. Choose another.") from error


class TwoBackbones(RGBDEncoder):
    def __init__(self, name: str, drop_path: float, variant: Variant) -> None:
        super().__init__(variant)
        self.rgb = _create_backbone(name, 3, drop_path)
        self.depth = _create_backbone(name, variant.depth_stem_channels, drop_path)
        self.widths = tuple(self.rgb.feature_info.channels()[-LEVELS:])
        self.channels_last = "NHWC" in str(getattr(self.rgb, "output_fmt", ""))
        try:
            with torch.no_grad():
                self.rgb.eval()(torch.zeros(1, 3, *PROBE_SIZE))
        except (AssertionError, RuntimeError) as error:
            raise InputError(f"timm's {name} works at one input size only. Choose one that takes any.") from error
        self.rgb.train()

    def features(self, rgb: Tensor, depth: Tensor) -> list[Tensor]:
        sums = [of_rgb + of_depth for of_rgb, of_depth in zip(self.rgb(rgb), self.depth(depth), strict=True)][-LEVELS:]
        return sums if self.channels_last else [as_tokens(image) for image in sums]


def load_imagenet_weights(name: str, encoder: nn.Module) -> None:
    assert isinstance(encoder, TwoBackbones)
    for stream, channels in (encoder.rgb, 3), (encoder.depth, encoder.variant.depth_stem_channels):
        try:
            pretrained = _create_backbone(name, channels, pretrained=True)
        except InputError:
            raise
        except Exception as error:  # the hub passes on the errors of whichever HTTP client it uses
            raise InputError(
                f"timm's weights for {name} are not in the cache and could not be downloaded "
                f"({root_cause(error)}). Mend the connection, or point HF_HOME at a copy of a cache that has them."
            ) from error
        stream.load_state_dict(pretrained.state_dict())
