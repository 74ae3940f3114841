"""The models that come with dformerpp. Stored weights refer to these names, so no architecture here changes."""

from dformerpp.descriptions.pretrained import PretrainedEncoder
from dformerpp.models.dformer import DFormerShape
from dformerpp.models.dino import DinoShape
from dformerpp.models.encoder import EncoderShape
from dformerpp.models.families import conference_model, dino_model, paper_model

BUILT_IN = (
    paper_model(
        "dformerpp-nano",
        EncoderShape(widths=(24, 48, 96, 192), blocks=(1, 1, 3, 1), mlp_ratios=(4, 4, 4, 4), bias_width=64),
        head_width=128,
        head_rank=16,
        defaults="nano",
        quicker_in_bf16=False,
    ),
    paper_model("dformerpp-tiny", EncoderShape(widths=(48, 96, 192, 384), blocks=(2, 2, 15, 2))),
    paper_model("dformerpp-small", EncoderShape(widths=(72, 144, 288, 576), blocks=(2, 2, 15, 2))),
    paper_model("dformerpp-base", EncoderShape(widths=(72, 144, 288, 576), blocks=(5, 5, 22, 5))),
    dino_model(
        "dformerpp-dino-small",
        DinoShape(encoder="vit_small_patch14_dinov2", token_width=384, layers=(5, 8, 11)),
        PretrainedEncoder(
            repository="timm/vit_small_patch14_dinov2.lvd142m",
            revision="4610ca143709d58a633b6397a74412c2c3842454",
            sha256="04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
        ),
        teacher_name="dinov2-small",
    ),
    dino_model(
        "dformerpp-dino-base",
        DinoShape(encoder="vit_base_patch14_dinov2", token_width=768, layers=(5, 8, 11)),
        PretrainedEncoder(
            repository="timm/vit_base_patch14_dinov2.lvd142m",
            revision="4685c99dabffe5affac90bd99dbffd25801ae58d",
            sha256="55cbb5d887b336d430e649c277b85a1429e724871f9d02ac16203235886d8c7b",
        ),
        teacher_name="dinov2-base",
    ),
    dino_model(
        "dformerpp-dino-large",
        DinoShape(encoder="vit_large_patch14_dinov2", token_width=1024, layers=(11, 17, 23)),
        PretrainedEncoder(
            repository="timm/vit_large_patch14_dinov2.lvd142m",
            revision="4741e1cafbf45415e77074bb0cb42dba76c8684a",
            sha256="0424a5d1b515278cba3c6640ccbeaacc41de59d3a93df0dd5e494285eea2b355",
        ),
        teacher_name="dinov2-large",
    ),
    conference_model("dformer-tiny", DFormerShape(widths=(32, 64, 128, 256), blocks=(3, 3, 5, 2))),
    conference_model("dformer-small", DFormerShape(widths=(64, 128, 256, 512), blocks=(2, 2, 4, 2))),
    conference_model("dformer-base", DFormerShape(widths=(64, 128, 256, 512), blocks=(3, 3, 12, 2))),
    conference_model("dformer-large", DFormerShape(widths=(96, 192, 288, 576), blocks=(3, 3, 12, 2))),
)
