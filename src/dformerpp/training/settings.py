"""Training settings, and the recipes that supply them."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, field_validator

from dformerpp.devices import Precision
from dformerpp.errors import InputError, unknown
from dformerpp.files import StrPath
from dformerpp.inference.token_cache import DEFAULT_GIGABYTES
from dformerpp.models import Variant
from dformerpp.models.preprocessing import ChannelOrder, DepthEncoding
from dformerpp.schema import Schema, SizeField, format_size, parse_size, read_yaml

RECIPES = Path(__file__).with_name("recipes")
NO_INIT, TIMM_INIT, OWN_SIZE = "none", "timm", "own"
OWN_SIZE_IN_FORMAT_1 = "oxw"  # as runs of that format spell it
ObjectiveName = Literal["segment", "classify", "distill"]
# These change how a run uses the machine and not what it computes, so a resumed run may change them.
FREE_ON_RESUME = frozenset({"workers", "cache_gb", "save_minutes", "checkpoint_activations"})
# The objectives that use each of these. All use the others.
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


class Settings(Schema):
    """docs/training.md explains each. None is a choice left to `plan`, which fills it in before work starts."""

    model: str | None = None
    init: str | None = None
    teacher: str | None = None
    inputs: Literal["rgbd", "rgb", "depth"] | None = None
    decoder: Literal["rgb", "fused", "both"] | None = None
    fusion: Literal["dense", "sparse"] | None = None
    depth_width: float | None = None
    window: int | None = None
    attention: Literal["both", "local", "global"] | None = None
    softmax: Literal["joint", "separate"] | None = None
    pool: int | None = None
    freeze_depth: bool = False
    steps: int | None = Field(default=None, ge=1)
    epochs: int | None = Field(default=None, ge=1)
    batch_size: int = Field(default=8, ge=1, le=65536)
    accumulate: int = Field(default=1, ge=1)
    optimizer: Literal["adamw", "muon"] = "adamw"
    lr: float | None = Field(default=None, gt=0)
    encoder_lr: float = Field(default=1, ge=0)
    weight_decay: float = Field(default=0.01, ge=0)
    warmup: float = Field(default=0.05, ge=0, le=1)
    schedule: Literal["poly", "cosine"] = "poly"
    decay_power: float = Field(default=0.9, ge=0)
    clip: float = Field(default=1.0, ge=0)
    token_dropout: float = Field(default=0.2, ge=0, lt=1)
    ema: float = Field(default=0, ge=0, lt=1)
    drop_path: float = Field(default=0.1, ge=0, lt=1)
    size: WorkingSize | None = None
    crop: SizeField | None = None
    scales: Scales = Field(default=(0.75, 1.0, 1.25, 1.5), min_length=1)
    flip: bool = True
    views: int | None = Field(default=None, ge=0)
    jitter: float = Field(default=0, ge=0, le=1)
    rand_augment: float = Field(default=0, ge=0, le=10)
    mixup: float = Field(default=0, ge=0)
    cutmix: float = Field(default=0, ge=0)
    erasing: float = Field(default=0, ge=0, le=1)
    sensor_noise: float = Field(default=0, ge=0, le=1)
    coarse_loss: bool = False
    dice: float = Field(default=0, ge=0)
    smoothing: float | None = Field(default=None, ge=0, lt=1)
    balance: float | None = Field(default=None, ge=0, le=1)
    teacher_share: float = Field(default=0.5, ge=0, le=1)
    channel_order: ChannelOrder | None = None
    depth_encoding: DepthEncoding | None = None
    holdout: float = Field(default=0.1, ge=0, le=0.5)
    validations: int = Field(default=10, ge=1)
    keep: Literal["best", "last"] | None = None
    seed: int = Field(default=0, ge=0)
    precision: Precision | None = None
    checkpoint_activations: bool = False
    compile: bool = False
    workers: int | None = Field(default=None, ge=0, le=256)
    cache_gb: float = Field(default=DEFAULT_GIGABYTES, ge=0)
    save_minutes: float = Field(default=5, ge=0)

    @field_validator("*", mode="before")
    @classmethod
    def _auto(cls, value: Any) -> Any:
        return None if isinstance(value, str) and value in ("auto", "null") else value

    @field_validator("init", "teacher", mode="before")
    @classmethod
    def _path(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    def variant_changes(self) -> dict[str, Any]:
        """What these settings say about the model."""
        return {field.name: value for field in fields(Variant) if (value := getattr(self, field.name)) is not None}

    def as_recipe(self, objective: str) -> dict[str, Any]:
        """Plain values that give these settings again."""
        return {"objective": objective} | self.model_dump(
            mode="json", exclude_none=True, exclude=foreign_settings(objective)
        )


def foreign_settings(objective: str) -> set[str]:
    return {name for name, objectives in _USED_BY.items() if objective not in objectives}


class Recipe(Settings):
    """Settings, and what depends on the model that they are used with."""

    objective: ObjectiveName | None = None
    needs_init: bool = False
    default_model: str | None = None
    by_model: dict[str, Settings] = Field(default_factory=dict)

    def for_model(self, model: str) -> dict[str, Any]:
        """The settings that this recipe gives, and no others."""
        general = {key: value for key, value in given(self).items() if key in Settings.model_fields}
        return overlay(general, given(self.by_model.get(model, Settings())))


def given(settings: Settings) -> dict[str, Any]:
    return {key: getattr(settings, key) for key in settings.model_fields_set}


def read_recipe(recipe: StrPath | None) -> Recipe:
    """A recipe by its name, or from a YAML file."""
    return Recipe() if recipe is None else Recipe.parse(_read_values(recipe), recipe)


def _read_values(recipe: StrPath) -> dict[str, Any]:
    named = {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}
    path = named.get(str(recipe), Path(recipe))
    if not path.is_file():
        raise InputError(f"{unknown('recipe', str(recipe), named)} No file has that name either.")
    values = read_yaml(path)
    if not (parent := values.pop("extends", None)):
        return values
    if str(parent) not in named:
        raise InputError(f"{path}: {unknown('recipe to extend', str(parent), named)}")
    inherited = _read_values(parent)
    # What the child says of all models counts for more than what its parent says of one.
    by_model = {
        model: {key: value for key, value in own.items() if key not in values}
        for model, own in inherited.get("by_model", {}).items()
    }
    own = values.get("by_model") or {}
    return overlay(inherited, values) | {"by_model": by_model | own if isinstance(own, dict) else own}


def overlay(recipe: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` win. `steps` and `epochs` say the same thing, so either one replaces both."""
    length = {"steps": None, "epochs": None} if {"steps", "epochs"} & overrides.keys() else {}
    return {**recipe, **length, **overrides}
