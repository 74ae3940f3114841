"""Reading settings that people type, and telling them every mistake at once."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, ValidationError
from typing_extensions import Self

from dformerpp.errors import InputError, listing, unknown

Size = tuple[int, int]
"""Height, then width."""

SMALLEST_SIDE, LARGEST_SIDE = 32, 8192
LARGEST_AREA = 4096 * 4096
LARGEST_CROP = 2048 * 2048
"""The most pixels that a model trains on at once."""
LARGEST_YAML_BYTES = 4 << 20
DEEPEST_YAML, MOST_YAML_VALUES = 20, 100_000
LARGEST_JSON_BYTES = 2 << 30


def parse_size(value: Any) -> Size:
    text = "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if not (match := re.fullmatch(r"\s*(\d+)\s*[xX\u00d7]\s*(\d+)\s*", text)):
        raise ValueError("write a size as HEIGHTxWIDTH, such as 240x320")
    size = int(match[1]), int(match[2])
    if not SMALLEST_SIDE <= min(size) <= max(size) <= LARGEST_SIDE:
        raise ValueError(f"each side must be between {SMALLEST_SIDE} and {LARGEST_SIDE}")
    if size[0] * size[1] > LARGEST_AREA:
        raise ValueError(f"a size may have up to {LARGEST_AREA:,} pixels")
    return size


def format_size(size: tuple[int, ...]) -> str:
    return f"{size[0]}x{size[1]}"


SizeField = Annotated[Size, BeforeValidator(parse_size), PlainSerializer(format_size, when_used="json")]


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: object) -> Self:
        """Validates `values`, which came from `source`. A name without a value sets nothing."""
        optional = {name for name, field in cls.model_fields.items() if not field.is_required()}
        blank = {name for name, value in values.items() if isinstance(value, str) and not value} & optional
        try:
            return cls.model_validate({name: value for name, value in values.items() if name not in blank})
        except ValidationError as error:
            faults = [cls._describe(fault) for fault in error.errors()]
            raise InputError(f"{source}: " + listing(faults, 10, "\n  ")) from None

    @classmethod
    def _describe(cls, fault: Mapping[str, Any]) -> str:
        name = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            return unknown("setting", name, cls.model_fields) if len(fault["loc"]) == 1 else f"{name} is unknown."
        if fault["type"] == "missing":
            return f"{name} is missing. Add it."
        advice = fault["msg"].removeprefix("Value error, ")
        advice = re.sub("^(Input|String) should", "it should", advice)
        if not name or isinstance(fault["input"], dict):
            return f"{name}: {advice}." if name else f"{advice}."
        return f"{name} is {fault['input']!r:.200}, but {advice}."


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as text, for the schema to type. YAML's own guesses turn `no` into False,
    `010` into 8 and `6e-5` into a string."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth, self._values = 0, 0
        self._sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Refuses text that would unfold beyond reason. An alias counts as all that it stands for."""
        event, before = self.peek_event(), self._values
        self._depth += 1
        if self._depth > DEEPEST_YAML:
            raise yaml.MarkedYAMLError(problem="it is nested too deeply", problem_mark=event.start_mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._values += self._sizes.get(node, MOST_YAML_VALUES)  # no size yet: it lies inside its own anchor
        else:
            self._values += 1
            self._sizes[node] = self._values - before
        if self._values > MOST_YAML_VALUES:
            raise yaml.MarkedYAMLError(problem="it holds too many values", problem_mark=event.start_mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_YAML_BYTES:
        raise InputError(f"{path} is over {LARGEST_YAML_BYTES >> 20} MB, so it cannot be a settings file.")
    try:
        text = yaml.reader.Reader(path.read_bytes()).buffer.rstrip("\0")
        # Typed or pasted text has tabs, non-breaking spaces and the fences of a Markdown block.
        text = re.sub(r"(?m)^```.*", "", text.replace("\xa0", " "))
        smallest_indent = min(re.findall(r"(?m)^( +)[^\s#]", text), default="  ")
        values = yaml.load(text.replace("\t", smallest_indent), _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        quotes = " A value that starts with * or { needs quotes." if re.search(r": +[*{]", text) else ""
        raise InputError(f"{path}{line}: {error.problem}. Correct the YAML there.{quotes}") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no settings. Write one `name: value` to a line.")
    return values


def parse_json(text: bytes | str) -> Any:
    """`json.loads`, whose every refusal is a `ValueError`."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_json(path: Path, advice: str = "Copy it again.") -> Any:
    if path.stat().st_size > LARGEST_JSON_BYTES:
        raise InputError(f"{path} is over {LARGEST_JSON_BYTES >> 30} GB. Split it into parts.")
    try:
        return parse_json(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is cut short or damaged, and not whole JSON: {error}. {advice}") from None
