"""The rules of defaults.yaml."""

import math
from functools import cache, cached_property
from pathlib import Path
from typing import Any, get_args

from pydantic import PositiveInt

from dformerpp.schema import Schema, read_yaml
from dformerpp.training.settings.fields import ObjectiveName, Settings
from dformerpp.training.settings.recipes import RECIPES

MANY_CLASSES, MANY_VALIDATION_FRAMES = 20, 20
CONDITIONS = {
    "from_weights": "from weights",
    "same_classes": "from weights of the same classes",
    "many_classes": f"with {MANY_CLASSES} classes or more",
    "one_sided_class": "if a class has a side and no opposite",
    "many_validation_frames": f"with {MANY_VALIDATION_FRAMES} validation frames or more",
    "token_cache": "with the token cache",
}
"""Each condition that a rule may name, in the words of `--dry-run` and of the manual."""
GENERAL_SECTIONS = ("all", *get_args(ObjectiveName))


class Length(Schema):
    epochs: PositiveInt
    samples: PositiveInt

    def __str__(self) -> str:
        return f"{self.epochs} epochs and at least {self.samples:,} samples"


class Rule(Schema):
    section: str
    when: tuple[str, ...] = ()
    frames: tuple[PositiveInt, PositiveInt] | None = None
    set: Settings = Settings()
    recipe: str | None = None
    length: Length | None = None

    @cached_property
    def values(self) -> dict[str, Any]:
        if self.recipe is None:
            return self.set.given()
        own_lines = read_yaml(RECIPES / f"{self.recipe}.yaml")
        own_lines.pop("extends", None)
        return Settings.parse(own_lines, self.recipe).given()

    def strength(self, frames: int) -> float:
        """From 1, where it holds fully, to 0. It falls linearly with the logarithm of `frames`."""
        if self.frames is None:
            return 1
        full, none = self.frames
        return min(max(math.log(none / frames) / math.log(none / full), 0), 1)

    def circumstances(self) -> str:
        """Such as "for dino with the token cache up to 100 frames"."""
        phrases = [] if self.section in GENERAL_SECTIONS else [f"for {self.section}"]
        phrases += [CONDITIONS[condition] for condition in self.when]
        if self.frames:
            phrases.append(f"up to {self.frames[0]:,} frames (fading out by {self.frames[1]:,})")
        return " ".join(phrases)


@cache
def default_rules() -> list[Rule]:
    path = Path(__file__).with_suffix(".yaml")
    return [
        Rule.parse({"section": section, **rule}, path) for section, rules in read_yaml(path).items() for rule in rules
    ]
