"""Writes the table of settings in docs/training.md from the code. A test fails while it is out of date."""

import re
from pathlib import Path

from dformerpp.cli.printing import format_setting
from dformerpp.training.settings.defaults import Rule, default_rules
from dformerpp.training.settings.fields import Settings, foreign_settings

PAGE = Path(__file__).parents[1] / "docs/training.md"
TABLE = re.compile(r"(?<=<!-- Written by `make docs`. -->\n)(\|.*\n)*")
# The defaults that `resolve_settings` computes, in place of taking them from a field or a rule.
COMPUTED = {
    "epochs": "none",
    "crop": "the first frame at the working size; with `own`, at most the crop of `--init`, or 480x640",
    "depth_encoding": "`standard`; `log` for dino",
    "precision": "on CUDA `bf16`, or `fp16` on older cards; elsewhere [as in predicting](predicting.md#precision)",
    "workers": "up to 8 for each CUDA device, else 0",
}


def defaults_of(name: str, rules: list[Rule]) -> list[str]:
    """The plain default, then each rule that changes it."""
    if name in COMPUTED:
        return [COMPUTED[name]]
    if name == "steps":
        return [f"{rule.length} {rule.circumstances()}" for rule in rules if rule.length]
    plain = shown(name, Settings())
    changes = [(shown(name, Settings(**rule.values)), rule.circumstances()) for rule in rules if name in rule.values]
    return [plain, *(f"{value} {when}" for value, when in changes if value != plain)]


def shown(name: str, settings: Settings) -> str:
    return f"`{format_setting(settings.model_dump(mode='json')[name])}`"


def table() -> str:
    rules = [rule for rule in default_rules() if rule.section != "classify"]
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for name, field in Settings.model_fields.items():
        if field.description and name not in foreign_settings("segment"):
            defaults = "<br>".join(default.strip() for default in defaults_of(name, rules))
            rows.append(f"| `{name}` | {defaults} | {field.description} |")
    return "".join(f"{row}\n" for row in rows)


def current_page() -> str:
    page, count = TABLE.subn(lambda _: table(), PAGE.read_text("utf-8"))
    assert count == 1, f"{PAGE} has lost the comment that marks its table"
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
