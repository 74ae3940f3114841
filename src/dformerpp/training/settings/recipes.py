"""Recipes: named sets of settings, ours or in a user's YAML file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from dformerpp.errors import InputError, unknown
from dformerpp.files import StrPath
from dformerpp.schema import read_yaml
from dformerpp.training.settings.fields import ObjectiveName, Settings

RECIPES = Path(__file__).parents[1] / "recipes"


class Recipe(Settings):
    """Settings, and what depends on the model that they are used with."""

    objective: ObjectiveName | None = None
    needs_init: bool = False
    default_model: str | None = None
    by_model: dict[str, Settings] = Field(default_factory=dict)

    def for_model(self, model: str) -> dict[str, Any]:
        """The settings that this recipe gives, and no others."""
        general = {key: value for key, value in self.given().items() if key in Settings.model_fields}
        own = self.by_model.get(model, Settings()).given()
        # Those two decide which model it is, so they cannot depend on it.
        return overlay(general, {key: value for key, value in own.items() if key not in ("model", "init")})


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
    # A general setting of this recipe overrides what the parent sets for one model.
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
