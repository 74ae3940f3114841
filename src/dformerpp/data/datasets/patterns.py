"""The `paths` of dataset.yaml: where the files of each role lie, in any layout."""

import re
import string
from collections.abc import Collection, Iterator
from pathlib import Path

from pydantic import AliasChoices, Field, model_validator
from typing_extensions import Self

from dformerpp.data.datasets.pairing import normal_name, walk
from dformerpp.schema import Schema

_WILDCARD = re.compile(r"(\*\*/|\*|\{\w+\})")
# More would make matching slow, and could split a name in several ways.
MOST_IN_A_NAME, MOST_ANY_FOLDERS = 3, 2


class Pattern:
    """`*` and `{name}` stand for part of one name, and `**/` for any folders. Without them it is a folder."""

    def __init__(self, text: str) -> None:
        text = normal_name(text.strip()).replace("\\", "/")
        if not _WILDCARD.search(text):
            text = f"{text.rstrip('/')}/**/*"
        start = text.rfind("/", 0, len(_WILDCARD.split(text)[0])) + 1
        self.folder, rest = text[:start], text[start:].removesuffix(".*")
        most_in_a_name = max(len(_WILDCARD.findall(name)) for name in rest.split("/"))
        if most_in_a_name > MOST_IN_A_NAME or rest.count("**") > MOST_ANY_FOLDERS:
            raise ValueError(f"{text} has too many wildcards. A name may have {MOST_IN_A_NAME}")
        self.fields: list[str] = []
        expression = "".join(map(self._expression_of, _WILDCARD.split(rest)))
        has_suffix = re.search(r"\.[A-Za-z]{3,4}$", rest)
        self._expression = re.compile(expression if has_suffix else rf"{expression}\.\w+", re.IGNORECASE)

    def _expression_of(self, part: str) -> str:
        if not _WILDCARD.fullmatch(part):
            return re.escape(part)
        field = part
        if part.startswith("*"):  # stars have no names, so they correspond between patterns by their order
            field += str(sum(each.rstrip(string.digits) == part for each in self.fields))
        if field in self.fields:
            return f"(?P=g{self.fields.index(field)})"
        self.fields.append(field)
        return f"(?P<g{len(self.fields) - 1}>{'(?:[^/]+/)*' if part == '**/' else '[^/]+'})"

    def find(self, root: Path, suffixes: Collection[str], order: list[str]) -> Iterator[tuple[str, Path]]:
        """The files that match, each with its frame's name: what the wildcards stand for, in that `order`."""
        for path in walk(root / self.folder, suffixes):
            if found := self._expression.fullmatch(normal_name(path)):
                parts = (found[1 + self.fields.index(field)].strip("/") for field in order)
                yield "/".join(filter(None, parts)), root / self.folder / path


class Paths(Schema):
    rgb: str
    depth: str | None = None
    label: str | None = Field(default=None, validation_alias=AliasChoices("label", "labels"))

    def patterns(self) -> dict[str, Pattern]:
        texts = {"RGB": self.rgb, "Depth": self.depth, "Label": self.label}
        return {role: Pattern(text) for role, text in texts.items() if text}

    @model_validator(mode="after")
    def _correspond(self) -> Self:
        if not self.rgb or len({frozenset(pattern.fields) for pattern in self.patterns().values()}) > 1:
            raise ValueError("the patterns need the same wildcards, for those tell which files make one frame")
        return self
