"""One function for each family of models, which makes the record of a member from its few numbers."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial

from dformerpp.descriptions.pretrained import PretrainedEncoder
from dformerpp.descriptions.variant import Variant
from dformerpp.models.dformer import DFormerEncoder, DFormerShape
from dformerpp.models.dino import DinoDFormerPP, DinoShape
from dformerpp.models.encoder import POOLED_STRIDE, Encoder, EncoderShape
from dformerpp.models.geometry import check_reference_size
from dformerpp.models.hamburger import HamburgerHead
from dformerpp.models.network import DFormerPP, SegmentationModel
from dformerpp.models.record import BuildOptions, EncoderTeacher, ModelRecord, StageSizes
from dformerpp.models.streams import HEAD_STAGES, RGBDEncoder
from dformerpp.models.two_backbones import TwoBackbones, load_imagenet_weights

HEAD_WIDTH, HEAD_RANK = 512, 64
DINO_INT8_SMOOTHING = 0.6
EncoderFactory = Callable[[Variant], RGBDEncoder]


def paper_model(
    name: str,
    shape: EncoderShape,
    *,
    head_width: int = HEAD_WIDTH,
    head_rank: int = HEAD_RANK,
    defaults: str | None = None,
    quicker_in_bf16: bool = True,
) -> ModelRecord:
    """DFormer++."""

    def build(options: BuildOptions) -> SegmentationModel:
        check_reference_size(options.reference_size, POOLED_STRIDE)
        encoder = Encoder(shape, options.reference_size, options.drop_path, options.variant)
        return _with_hamburger_head(encoder, options, head_width, head_rank)

    return ModelRecord(
        name=name,
        build=build,
        variants=frozenset(field.name for field in fields(Variant)),
        defaults=defaults,
        authors_sizes=StageSizes(shape.widths, shape.blocks),
        quicker_in_bf16=quicker_in_bf16,
    )


def conference_model(name: str, shape: DFormerShape) -> ModelRecord:
    """DFormer."""

    def build(options: BuildOptions) -> SegmentationModel:
        return _with_hamburger_head(DFormerEncoder(shape, options.drop_path, options.variant), options)

    return ModelRecord(name=name, build=build, authors_sizes=StageSizes(shape.widths, shape.blocks))


def dino_model(name: str, shape: DinoShape, source: PretrainedEncoder, teacher_name: str) -> ModelRecord:
    """The paper's blocks on a pretrained vision transformer."""
    return ModelRecord(
        name=name,
        build=partial(DinoDFormerPP, shape),
        needs_colour=True,
        defaults="dino",
        depth_encoding="log",
        needs_own_preprocessing=True,
        pretrained_encoder=source,
        teacher=EncoderTeacher(name=teacher_name, width=shape.token_width),
        encodes_colour_alone=True,
        has_token_dropout=True,
        quicker_in_bf16=True,
        int8_smoothing=DINO_INT8_SMOOTHING,
    )


def two_backbone_model(name: str, backbone: str) -> ModelRecord:
    """Two of timm's `backbone`."""

    def build(options: BuildOptions) -> SegmentationModel:
        return _with_hamburger_head(TwoBackbones(backbone, options.drop_path, options.variant), options)

    return ModelRecord(name=name, build=build, load_timm_weights=partial(load_imagenet_weights, backbone))


def custom_model(name: str, create: EncoderFactory) -> ModelRecord:
    """A user's encoder."""
    return ModelRecord(name=name, build=lambda options: _with_hamburger_head(create(options.variant), options))


def _with_hamburger_head(
    encoder: RGBDEncoder, options: BuildOptions, width: int = HEAD_WIDTH, rank: int = HEAD_RANK
) -> SegmentationModel:
    return DFormerPP(encoder, HamburgerHead(encoder.widths[-HEAD_STAGES:], width, rank, options.num_classes))
