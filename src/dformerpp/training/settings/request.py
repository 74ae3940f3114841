"""What a user asked for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from typing_extensions import Self

from dformerpp.devices import pick_device
from dformerpp.files import StrPath
from dformerpp.processes import process_count
from dformerpp.training.settings.fields import ObjectiveName, Settings
from dformerpp.training.settings.recipes import Recipe, overlay, read_recipe
from dformerpp.weights.sources import DEFAULT, bundled_models

GIVEN = "given"
OBJECTIVE_RECIPES = {"classify": "imagenet", "distill": "distill"}
"""These recipes apply wherever the user's is silent."""


class Choice(NamedTuple):
    """A setting's value, and where it came from."""

    value: Any
    origin: str


@dataclass(frozen=True)
class Request:
    objective: ObjectiveName
    recipe: Recipe
    recipe_name: str
    overrides: Mapping[str, Any]
    device: torch.device
    processes: int

    @classmethod
    def parse(
        cls,
        objective: ObjectiveName,
        recipe: StrPath | None = None,
        settings: Mapping[str, Any] | None = None,
        device: str = "auto",
        devices: int = 1,
        **options: StrPath | None,
    ) -> Self:
        """`options` are the settings that have an option of their own, such as `model`."""
        named = {key: str(value) for key, value in options.items() if value is not None}
        overrides = Settings.parse({**(settings or {}), **named}, "Settings").given()
        chosen = pick_device(device)
        return cls(objective, read_recipe(recipe), str(recipe), overrides, chosen, process_count(devices, chosen))

    def asked(self, model: str = "") -> dict[str, Any]:
        """What the user's recipe and overrides set for `model`. `auto` takes back the recipe's value."""
        values = overlay(self.recipe.for_model(model), self.overrides)
        return {name: value for name, value in values.items() if value is not None}

    def choices(self, model: str) -> dict[str, Choice]:
        """`asked`, over the objective's own recipe."""
        base, asked = OBJECTIVE_RECIPES.get(self.objective), self.asked(model)
        choices = {}
        for name, value in overlay(read_recipe(base).for_model(model), asked).items():
            origin = GIVEN if name in self.overrides else f"recipe {self.recipe_name}"
            if value is not None:
                choices[name] = Choice(value, origin if name in asked else f"recipe {base}")
        return choices

    def default_model(self) -> str:
        base = read_recipe(OBJECTIVE_RECIPES.get(self.objective))
        return self.recipe.default_model or base.default_model or bundled_models()[DEFAULT]
