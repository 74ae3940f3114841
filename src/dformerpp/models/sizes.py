"""The table of named models. Stored weights refer to these names, so an entry never changes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dformerpp.errors import InputError, listing, unknown
from dformerpp.models.dformer import DFormerEncoder, DFormerShape
from dformerpp.models.dino import SMALLEST_REFERENCE, DinoDFormerPP, DinoShape
from dformerpp.models.encoder import POOLED_STRIDE, Encoder, EncoderShape
from dformerpp.models.hamburger import HamburgerHead
from dformerpp.models.layers import Size
from dformerpp.models.network import DFormerPP, SegmentationModel
from dformerpp.models.streams import RGBDEncoder
from dformerpp.models.two_backbones import PREFIX, TwoBackbones
from dformerpp.models.variants import Variant

HEAD_WIDTH, HEAD_RANK = 512, 64
EncoderFactory = Callable[[Variant], RGBDEncoder]


@dataclass(frozen=True)
class ModelShape:
    encoder: EncoderShape
    head_width: int = HEAD_WIDTH
    head_rank: int = HEAD_RANK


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
CONFERENCE_MODELS = {
    "dformer-tiny": DFormerShape(widths=(32, 64, 128, 256), blocks=(3, 3, 5, 2)),
    "dformer-small": DFormerShape(widths=(64, 128, 256, 512), blocks=(2, 2, 4, 2)),
    "dformer-base": DFormerShape(widths=(64, 128, 256, 512), blocks=(3, 3, 12, 2)),
    "dformer-large": DFormerShape(widths=(96, 192, 288, 576), blocks=(3, 3, 12, 2)),
}
DINO_MODELS = {
    "dformerpp-dino-small": DinoShape(encoder="vit_small_patch14_dinov2", token_width=384, width=144, blocks=2),
    "dformerpp-dino-base": DinoShape(encoder="vit_base_patch14_dinov2", token_width=768, width=144, blocks=2),
}
# They default to bf16 on a CPU that has it. Nano would gain nothing, and the others' gain has not been measured.
QUICKER_IN_BF16 = (*DINO_MODELS, "dformerpp-tiny", "dformerpp-small", "dformerpp-base")

_registered: dict[str, EncoderFactory] = {}


def list_models() -> list[str]:
    """The names that `create_model` and `train` take, besides `timm:NAME`."""
    return [*PAPER_MODELS, *DINO_MODELS, *CONFERENCE_MODELS, *_registered]


def register_encoder(name: str, create: EncoderFactory) -> None:
    """Makes `name` a model: your encoder under the Hamburger head. Call it in every process that uses the name."""
    if name in list_models() and name not in _registered:
        raise InputError(f"{name} is one of dformerpp's own models. Choose another name.")
    _registered[name] = create


def check_model(name: str) -> None:
    if name not in list_models() and not name.startswith(PREFIX):
        raise InputError(unknown("model", name, list_models()))


def create_model(
    name: str, num_classes: int = 40, *, reference_size: Size = (480, 640), drop_path: float = 0.0, **variant: Any
) -> SegmentationModel:
    """A randomly initialised model: `model(rgb, depth)` gives logits at the input's size.

    That includes the encoder of a dino model. `load_model` gives trained ones.

    Args:
        name: one of `list_models()`, or `timm:NAME` for two of timm's backbones.
        num_classes: the number of logits per pixel.
        reference_size: the (height, width) on which the position bias is defined, normally the training crop.
        drop_path: the rate of stochastic depth in the last block. It rises linearly from zero in the first.
        variant: the fields of `Variant`, such as `fusion="sparse"`.
    """
    check_model(name)
    chosen = Variant(**variant)
    allowed = chosen.changes().keys() if name in PAPER_MODELS else set() if name in DINO_MODELS else {"inputs"}
    if refused := chosen.changes().keys() - allowed:
        raise InputError(f"{name} has no setting {listing(sorted(refused))}. Use a model such as dformerpp-tiny.")
    if num_classes < 1:
        raise InputError(f"num_classes is {num_classes}. A model needs at least one class.")
    height, width = reference_size
    smallest = SMALLEST_REFERENCE if name in DINO_MODELS else POOLED_STRIDE
    if min(height, width) < smallest:
        raise InputError(f"The crop {height}x{width} is too small for {name}. Use {smallest} or more a side.")
    if name in DINO_MODELS:
        return DinoDFormerPP(DINO_MODELS[name], num_classes, (height, width), drop_path)
    encoder: RGBDEncoder
    if shape := PAPER_MODELS.get(name):
        encoder = Encoder(shape.encoder, (height, width), drop_path, chosen)
    elif name in CONFERENCE_MODELS:
        encoder = DFormerEncoder(CONFERENCE_MODELS[name], drop_path, chosen)
    elif name in _registered:
        encoder = _registered[name](chosen)
    else:
        encoder = TwoBackbones(name.removeprefix(PREFIX), drop_path, chosen)
    head_width, rank = (shape.head_width, shape.head_rank) if shape else (HEAD_WIDTH, HEAD_RANK)
    return DFormerPP(encoder, HamburgerHead(encoder.widths[-3:], head_width, rank, num_classes))
