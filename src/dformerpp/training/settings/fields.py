"""Every training setting, with its plain default and its meaning. The manual's table is made from this."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, field_validator

from dformerpp.descriptions.preprocessing import ChannelOrder, DepthEncoding
from dformerpp.device_names import Precision
from dformerpp.models import Variant
from dformerpp.schema import Schema, SizeField, format_size, parse_size
from dformerpp.token_cache import DEFAULT_GIGABYTES

NO_INIT, TIMM_INIT, OWN_SIZE = "none", "timm", "own"
OWN_SIZE_IN_FORMAT_1 = "oxw"  # as runs of that format spell it
ObjectiveName = Literal["segment", "classify", "distill"]
# These change how a run uses the machine and not what it computes, so a resumed run may change them.
FREE_ON_RESUME = frozenset({"workers", "cache_gb", "save_minutes", "checkpoint_activations"})
# The settings that only some objectives use, and those objectives.
_USED_BY = {
    **dict.fromkeys(("rand_augment", "mixup", "cutmix", "erasing"), ("classify",)),
    **dict.fromkeys(("coarse_loss", "dice", "balance", "teacher_share", "token_dropout", "freeze_depth"), ("segment",)),
    **dict.fromkeys(("scales", "views", "jitter", "sensor_noise", "teacher"), ("segment", "distill")),
    "smoothing": ("segment", "classify"),
}


def _parse_scales(scales: Any) -> Any:
    if isinstance(scales, str):
        return scales.strip("[]() ").replace(",", " ").split()
    return [scales] if isinstance(scales, int | float) else scales


def _check_working_size(size: Any) -> Any:
    return OWN_SIZE if size in (OWN_SIZE, OWN_SIZE_IN_FORMAT_1) else parse_size(size)


def _format_working_size(size: Any) -> str:
    return OWN_SIZE if size == OWN_SIZE else format_size(size)


WorkingSize = Annotated[
    tuple[int, int] | Literal["own"],
    BeforeValidator(_check_working_size),
    PlainSerializer(_format_working_size, when_used="json"),
]


Scales = Annotated[tuple[Annotated[float, Field(ge=0.1, le=4)], ...], BeforeValidator(_parse_scales)]


def _setting(default: Any, meaning: str, **limits: Any) -> Any:
    return Field(default=default, description=meaning, **limits)


class Settings(Schema):
    """Users write None as `auto`. It leaves the value to `resolve_settings`."""

    model: str | None = None
    init: str | None = None
    teacher: str | None = None

    # The fields of `Variant`.
    inputs: Literal["rgbd", "rgb", "depth"] | None = None
    decoder: Literal["rgb", "fused", "both"] | None = None
    fusion: Literal["dense", "sparse"] | None = None
    depth_width: float | None = None
    window: int | None = None
    attention: Literal["both", "local", "global"] | None = None
    softmax: Literal["joint", "separate"] | None = None
    pool: int | None = None

    steps: int | None = _setting(None, "the run's length", ge=1)
    epochs: int | None = _setting(
        None, "the length in epochs of frames // batch + 1 steps. If `steps` is given too, the two must agree", ge=1
    )
    batch_size: int = _setting(
        8,
        "the global batch, over all processes and accumulation steps. The default grows to a sample for each of those",
        ge=1,
        le=65536,
    )
    accumulate: int = _setting(1, "the number of parts in which each process takes its share of a batch", ge=1)
    optimizer: Literal["adamw", "muon"] = _setting(
        "adamw",
        "`muon` orthogonalises the updates of hidden matrices, and leaves the rest to AdamW. "
        "Short runs then learn rare classes far sooner",
    )
    lr: float | None = _setting(1e-3, "the highest learning rate", gt=0)
    encoder_lr: float = _setting(
        1.0,
        "the encoder's share of `lr`. 0 freezes it, BatchNorm's statistics too. To unfreeze a DINOv2, try 0.01",
        ge=0,
    )
    freeze_depth: bool = _setting(False, "leave the depth stream unchanged")
    weight_decay: float = _setting(0.01, "on the weights of linear layers and convolutions", ge=0)
    warmup: float = _setting(0.05, "the share of the steps in which the rate rises linearly", ge=0, le=1)
    schedule: Literal["poly", "cosine"] = _setting("poly", "how the rate then falls: `poly` or `cosine`")
    decay_power: float = _setting(0.9, "the power of `poly`: lr x (1 - step / steps) ^ power", ge=0)
    clip: float = _setting(1.0, "the largest gradient norm. 0 is no limit", ge=0)
    ema: float = _setting(
        0.0, "the decay of a running average of the weights, which is then what is validated and saved", ge=0, lt=1
    )
    drop_path: float = _setting(0.1, "the rate of stochastic depth", ge=0, lt=1)
    token_dropout: float = _setting(0.2, "the share of a dino encoder's channels that each sample loses", ge=0, lt=1)

    size: WorkingSize | None = _setting(
        (480, 640), "the working size: frames are scaled to fit it, for training and prediction. `own` leaves them be"
    )
    crop: SizeField | None = _setting(
        None, "cut from each scaled frame, with up to 2048x2048 pixels. It is the reference size of the position bias"
    )
    scales: Scales = _setting((0.75, 1.0, 1.25, 1.5), "one is drawn for each view", min_length=1)
    flip: bool = _setting(True, "mirror half of the views. Classes such as `left_hand` and `right_hand` swap in them")
    views: int | None = _setting(0, "how many fixed views each frame has. 0 draws a new one every time", ge=0)
    jitter: float = _setting(0.0, "the largest change of brightness, contrast and saturation", ge=0, le=1)
    sensor_noise: float = _setting(
        0.0, "the share of samples whose depth gets holes (up to 30%), smoothing and noise", ge=0, le=1
    )
    rand_augment: float = _setting(0.0, "RandAugment's magnitude", ge=0, le=10)
    mixup: float = _setting(0.0, "the alpha of Mixup", ge=0)
    cutmix: float = _setting(0.0, "the alpha of CutMix", ge=0)
    erasing: float = _setting(0.0, "the share of photos in which a box of the colour becomes noise", ge=0, le=1)
    channel_order: ChannelOrder | None = _setting("rgb", "`rgb` or `bgr`. The dino models take only their default")
    depth_encoding: DepthEncoding | None = _setting(
        None, "see [Encodings](data.md#encodings). The dino models take only their default"
    )

    coarse_loss: bool = _setting(False, "take the cross-entropy at the logits' size, not the labels'")
    dice: float = _setting(0.0, "the weight of a Dice loss over each image's classes, which favours small ones", ge=0)
    smoothing: float | None = _setting(0.0, "label smoothing", ge=0, lt=1)
    balance: float | None = _setting(0.0, "weighs each class by its frequency to the minus this power", ge=0, le=1)
    teacher_share: float = _setting(0.5, "the teacher's share of the loss", ge=0, le=1)

    holdout: float = _setting(
        0.1, "the share of training frames that is [held out](data.md#the-hold-out) if no split validates", ge=0, le=0.5
    )
    validations: int = _setting(10, "how often to validate, evenly over the run", ge=1)
    keep: Literal["best", "last"] | None = _setting(
        "last", "which weights stand for the run: the `best` on the validation frames, or the `last`"
    )
    seed: int = _setting(0, "of all that is random in the run", ge=0)

    precision: Precision | None = _setting(None, "`fp32`, `bf16` or `fp16`. On CUDA, fp32 training allows TF32")
    checkpoint_activations: bool = _setting(
        False, "run each block again in the backward pass, to save memory. Not for `timm:` models or your own encoders"
    )
    compile: bool = _setting(
        False,
        "compile the blocks, or an encoder without ours as a whole, with `torch.compile`, which is meant for GPUs. "
        "Filling the token cache is not compiled",
    )
    workers: int | None = _setting(
        None, "threads that make the next batches. Up to 3 GB of decoded frames stay in memory", ge=0, le=256
    )
    cache_gb: float = _setting(float(DEFAULT_GIGABYTES), "the token cache's limit", ge=0)
    save_minutes: float = _setting(5.0, "how often the state is saved, besides after each validation", ge=0)

    @field_validator("*", mode="before")
    @classmethod
    def _auto(cls, value: Any) -> Any:
        return None if isinstance(value, str) and value in ("auto", "null") else value

    @field_validator("init", "teacher", mode="before")
    @classmethod
    def _path(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    def given(self) -> dict[str, Any]:
        """The values that were set, without the defaults."""
        return {key: getattr(self, key) for key in self.model_fields_set}

    def variant(self) -> Variant:
        values = {field.name: getattr(self, field.name) for field in fields(Variant)}
        return Variant(**{name: value for name, value in values.items() if value is not None})

    def as_recipe(self, objective: str) -> dict[str, Any]:
        """Plain values that give these settings again."""
        values = self.model_dump(mode="json", exclude_none=True, exclude=foreign_settings(objective))
        return {"objective": objective} | values


def foreign_settings(objective: str) -> set[str]:
    return {name for name, objectives in _USED_BY.items() if objective not in objectives}


def steps_per_epoch(frames: int, batch_size: int) -> int:
    """The authors' count. Random repeats fill up the last batch."""
    return frames // batch_size + 1
