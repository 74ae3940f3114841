"""Training settings, and the recipes that supply them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from dformerpp.devices import Precision
from dformerpp.errors import InputError, unknown
from dformerpp.files import StrPath
from dformerpp.models.preprocessing import ChannelOrder, DepthEncoding
from dformerpp.schema import Schema, SizeField, parse_size, read_yaml

RECIPES = Path(__file__).with_name("recipes")
NO_INIT, OWN_SIZE = "none", "own"
# These change how a run uses the machine and not what it computes, so a resumed run may change them.
FREE_ON_RESUME = frozenset({"workers", "cache_gb", "save_minutes", "checkpoint_activations"})


def _parse_scales(scales: Any) -> Any:
    if isinstance(scales, str):
        return scales.strip("[]() ").replace(",", " ").split()
    return [scales] if isinstance(scales, int | float) else scales


def _check_working_size(size: Any) -> Any:
    return size if size == OWN_SIZE else parse_size(size)


Scales = Annotated[tuple[Annotated[float, Field(ge=0.1, le=4)], ...], BeforeValidator(_parse_scales)]


class Settings(Schema):
    """docs/training.md explains each. None is a choice left to `plan`, which fills it in before work starts."""

    model: str | None = None
    init: str | None = None
    steps: int | None = Field(default=None, ge=1)
    epochs: int | None = Field(default=None, ge=1)
    batch_size: int = Field(default=8, ge=1, le=65536)
    accumulate: int = Field(default=1, ge=1)
    optimizer: Literal["adamw", "muon"] = "adamw"
    lr: float | None = Field(default=None, gt=0)
    encoder_lr: float = Field(default=1, ge=0)
    weight_decay: float = Field(default=0.01, ge=0)
    warmup: float = Field(default=0.05, ge=0, le=1)
    decay_power: float = Field(default=0.9, ge=0)
    clip: float = Field(default=1.0, ge=0)
    drop_path: float = Field(default=0.1, ge=0, lt=1)
    size: Annotated[SizeField | Literal["own"], BeforeValidator(_check_working_size)] | None = None
    crop: SizeField | None = None
    scales: Scales = Field(default=(0.75, 1.0, 1.25, 1.5), min_length=1)
    flip: bool = True
    views: int | None = Field(default=None, ge=0)
    sensor_noise: float = Field(default=0, ge=0, le=1)
    coarse_loss: bool = False
    dice: float = Field(default=0, ge=0)
    smoothing: float | None = Field(default=None, ge=0, lt=1)
    balance: float | None = Field(default=None, ge=0, le=1)
    channel_order: ChannelOrder | None = None
    depth_encoding: DepthEncoding | None = None
    holdout: float = Field(default=0.1, ge=0, le=0.5)
    validations: int = Field(default=10, ge=1)
    keep: Literal["best", "last"] | None = None
    seed: int = Field(default=0, ge=0)
    precision: Precision | None = None
    checkpoint_activations: bool = False
    workers: int | None = Field(default=None, ge=0, le=256)
    cache_gb: float = Field(default=20, ge=0)
    save_minutes: float = Field(default=5, ge=0)

    @field_validator("*", mode="before")
    @classmethod
    def _auto(cls, value: Any) -> Any:
        return None if isinstance(value, str) and value in ("auto", "null") else value

    @field_validator("init", mode="before")
    @classmethod
    def _path(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value


class Recipe(Settings):
    """Settings, and what depends on the model that they are used with."""

    needs_init: bool = False
    default_model: str | None = None
    by_model: dict[str, Settings] = Field(default_factory=dict)

    def for_model(self, model: str) -> dict[str, Any]:
        """The settings that this recipe gives, and no others."""
        general = {key: value for key, value in given(self).items() if key in Settings.model_fields}
        return general | given(self.by_model.get(model, Settings()))


def given(settings: Settings) -> dict[str, Any]:
    return {key: getattr(settings, key) for key in settings.model_fields_set}


def read_recipe(recipe: StrPath | None) -> Recipe:
    """A recipe by its name, or from a YAML file."""
    if recipe is None:
        return Recipe()
    named = {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}
    path = named.get(str(recipe), Path(recipe))
    if not path.is_file():
        raise InputError(f"{unknown('recipe', str(recipe), named)} No file has that name either.")
    return Recipe.parse(read_yaml(path), path)


def overlay(recipe: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` win. `steps` and `epochs` say the same thing, so either one replaces both."""
    length = {"steps": None, "epochs": None} if {"steps", "epochs"} & overrides.keys() else {}
    return {**recipe, **length, **overrides}
