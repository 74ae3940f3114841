"""Reading settings that people type, and telling them every mistake at once."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, ValidationError
from typing_extensions import Self

from dformerpp.errors import InputError, listing, unknown

SMALLEST_SIDE, LARGEST_SIDE = 32, 8192
LARGEST_YAML_BYTES = 4 << 20


def parse_size(value: Any) -> tuple[int, int]:
    text = "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if not (match := re.fullmatch(r"\s*(\d+)\s*[xX\u00d7]\s*(\d+)\s*", text)):
        raise ValueError("write a size as HEIGHTxWIDTH, such as 240x320")
    size = int(match[1]), int(match[2])
    if not SMALLEST_SIDE <= min(size) <= max(size) <= LARGEST_SIDE:
        raise ValueError(f"each side must be between {SMALLEST_SIDE} and {LARGEST_SIDE}")
    return size


def format_size(size: tuple[int, ...]) -> str:
    return f"{size[0]}x{size[1]}"


SizeField = Annotated[tuple[int, int], BeforeValidator(parse_size), PlainSerializer(format_size, when_used="json")]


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
            return unknown("setting", name, cls.model_fields)
        if fault["type"] == "missing":
            return f"{name} is missing. Add it."
        advice = fault["msg"].removeprefix("Value error, ")
        advice = re.sub("^(Input|String) should", "it should", advice)
        if not name or isinstance(fault["input"], dict):
            return f"{name}: {advice}." if name else f"{advice}."
        return f"{name} is {fault['input']!r}, but {advice}."


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as text, for the schema to type. YAML's own guesses turn `no` into False,
    `010` into 8 and `6e-5` into a string."""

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
        values = yaml.load(text.replace("\t", min(re.findall(r"(?m)^( +)[^\s#]", text), default="  ")), _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}. Correct the YAML there.") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no settings. Write one `name: value` to a line.")
    return values
