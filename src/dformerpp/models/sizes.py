"""The table of named models. Stored weights refer to these names, so an entry never changes."""

from dataclasses import dataclass

from dformerpp.errors import InputError, unknown
from dformerpp.models.dino import SMALLEST_REFERENCE, DinoDFormerPP, DinoShape
from dformerpp.models.encoder import POOLED_STRIDE, Encoder, EncoderShape
from dformerpp.models.hamburger import HamburgerHead
from dformerpp.models.layers import Size
from dformerpp.models.network import DFormerPP, SegmentationModel


@dataclass(frozen=True)
class ModelShape:
    encoder: EncoderShape
    head_width: int = 512
    head_rank: int = 64


PAPER_MODELS = {
    "dformerpp-nano": ModelShape(
        EncoderShape(widths=(24, 48, 96, 192), blocks=(1, 1, 3, 1), mlp_ratios=(4, 4, 4, 4), bias_width=64),
        head_width=128,
        head_rank=16,
    ),
    "dformerpp-tiny": ModelShape(EncoderShape(widths=(48, 96, 192, 384), blocks=(2, 2, 15, 2))),
    "dformerpp-small": ModelShape(EncoderShape(widths=(72, 144, 288, 576), blocks=(2, 2, 15, 2))),
    "dformerpp-base": ModelShape(EncoderShape(widths=(72, 144, 288, 576), blocks=(5, 5, 22, 5))),
}
DINO_MODELS = {
    "dformerpp-dino-small": DinoShape(encoder="vit_small_patch14_dinov2", width=144, blocks=2),
    "dformerpp-dino-base": DinoShape(encoder="vit_base_patch14_dinov2", width=144, blocks=2),
}


def list_models() -> list[str]:
    """The names that `create_model` and `train` take."""
    return [*PAPER_MODELS, *DINO_MODELS]


def create_model(
    name: str, num_classes: int = 40, *, reference_size: Size = (480, 640), drop_path: float = 0.0
) -> SegmentationModel:
    """A randomly initialised model: `model(rgb, depth)` gives logits at the input's size.

    That includes the encoder of a dino model. `load_model` gives trained ones.

    Args:
        name: one of `list_models()`.
        num_classes: the number of logits per pixel.
        reference_size: the (height, width) on which the position bias is defined, normally the training crop.
        drop_path: the rate of stochastic depth in the last block. It rises linearly from zero in the first.
    """
    if name not in list_models():
        raise InputError(unknown("model", name, list_models()))
    if num_classes < 1:
        raise InputError(f"num_classes is {num_classes}. A model needs at least one class.")
    height, width = reference_size
    smallest = SMALLEST_REFERENCE if name in DINO_MODELS else POOLED_STRIDE
    if min(height, width) < smallest:
        raise InputError(f"The crop {height}x{width} is too small for {name}. Use {smallest} or more a side.")
    if name in DINO_MODELS:
        return DinoDFormerPP(DINO_MODELS[name], num_classes, (height, width), drop_path)
    shape = PAPER_MODELS[name]
    encoder = Encoder(shape.encoder, (height, width), drop_path)
    return DFormerPP(encoder, HamburgerHead(encoder.widths[1:], shape.head_width, shape.head_rank, num_classes))
