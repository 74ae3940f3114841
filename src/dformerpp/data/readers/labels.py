"""Classes, keyed by their value in the label files, and the step between those values and class numbers."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import BeforeValidator, Field, StringConstraints, field_validator, model_validator
from typing_extensions import Self

from dformerpp.data.readers.decoding import decode_numbers
from dformerpp.data.readers.images import as_array, opened
from dformerpp.errors import InputError, listing
from dformerpp.schema import Schema

IGNORED = -1
"""The class number of pixels that are neither trained nor scored."""
LARGEST_VALUE = 65535
MOST_CLASSES = 4096


def _parse_value(value: Any) -> int | str:
    text = str(value).strip().lower()
    if re.fullmatch("#[0-9a-f]{6}", text):
        return text
    if text.isdecimal() and int(text) <= LARGEST_VALUE:
        return int(text)
    raise ValueError(f'a label value is a whole number from 0 to {LARGEST_VALUE}, or a colour such as "#804080"')


LabelValue = Annotated[int | str, BeforeValidator(_parse_value)]
ClassName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def _number(value: int | str) -> int:
    return int(value[1:], 16) if isinstance(value, str) else value


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


class Classes(Schema):
    """Class number n is the one with the n-th smallest value, whatever order they were written in."""

    classes: dict[LabelValue, ClassName] = Field(min_length=1, max_length=MOST_CLASSES)
    ignore: tuple[LabelValue, ...] = ()

    @field_validator("classes", mode="before")
    @classmethod
    def _keyed_by_value(cls, classes: Any) -> Any:
        if not isinstance(classes, dict):
            raise ValueError('it needs one indented `value: name` line a class, with colours quoted: "#804080": road')
        counts = Counter(str(value).strip().lower().lstrip("0") for value in classes)
        if twice := [value or "0" for value, count in counts.items() if count > 1]:
            raise ValueError(f"the value {listing(twice)} is given twice. Keep one")
        return classes

    @field_validator("ignore", mode="before")
    @classmethod
    def _one_or_many(cls, ignore: Any) -> Any:
        if isinstance(ignore, list | tuple):
            return ignore
        return [] if ignore in ("", "null", "~", None) else [ignore]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({type(value) for value in (*self.classes, *self.ignore)}) > 1:
            raise ValueError("classes and ignore mix numbers with colours. Use one or the other")
        if both := set(self.classes) & set(self.ignore):
            raise ValueError(f"{listing(both)} is both a class and ignored. Remove it from one of the two")
        return self

    @property
    def coloured(self) -> bool:
        return isinstance(next(iter(self.classes)), str)

    @cached_property
    def keys(self) -> list[int | str]:
        return sorted(self.classes, key=_number)

    @cached_property
    def names(self) -> list[str]:
        return [self.classes[key] for key in self.keys]

    @property
    def values(self) -> np.ndarray:
        """Each class's value, in the smallest type that holds them all. A colour is 0xRRGGBB."""
        values = [_number(key) for key in self.keys]
        return np.array(values, np.uint32 if self.coloured else np.min_scalar_type(values[-1]))

    def names_by_value(self) -> dict[int, str]:
        return dict(zip(self.values.tolist(), self.names, strict=True))

    def difference(self, other: "Classes") -> str:
        """How the classes differ in value or name, or "" if they do not. Case and spacing do not count."""
        pairs = ((key, self.classes.get(key, ""), other.classes.get(key, "")) for key in self.classes | other.classes)
        return listing(
            f"{key} is {repr(ours) if ours else 'unused'} against {repr(theirs) if theirs else 'unused'}"
            for key, ours, theirs in pairs
            if _plain(ours) != _plain(theirs)
        )

    def matches(self, other: "Classes") -> dict[int, int]:
        """For each of these class numbers whose name `other` has too, its number there.

        Among classes of one name, that of the same value goes first.
        """
        by_name: dict[str, int] = {}
        by_name_and_value = {}
        for number, (key, name) in enumerate(zip(other.keys, other.names, strict=True)):
            by_name.setdefault(_plain(name), number)
            by_name_and_value[_plain(name), key] = number
        return {
            number: by_name_and_value.get((_plain(name), key), by_name[_plain(name)])
            for number, (key, name) in enumerate(zip(self.keys, self.names, strict=True))
            if _plain(name) in by_name
        }

    def strays(self, mask: "Mask") -> list[int | str]:
        """The values in `mask` that are neither a class nor ignored."""
        return [format_value(value, self.coloured) for value in mask.values.tolist() if value not in self._numbers]

    def read(self, path: Path) -> np.ndarray:
        """A label file as int16 class numbers, with `IGNORED` for the values in `ignore`."""
        mask = read_mask(path, self)
        if strays := self.strays(mask):
            raise InputError(stray_message(path, strays))
        return mask.mapped(np.array([self._numbers[value] for value in mask.values.tolist()], np.int16))

    @cached_property
    def _numbers(self) -> dict[int, int]:
        return {_number(key): n for n, key in enumerate(self.keys)} | {_number(key): IGNORED for key in self.ignore}

    def image(self, values: np.ndarray) -> Image.Image:
        """Label values as the image that `read` would take."""
        return Image.fromarray(unpack_colours(values) if self.coloured else values)


BY_COLOUR = Classes(classes={"#000000": "any"})
"""Makes `read_mask` read colours, whichever they are."""


@dataclass(frozen=True)
class Mask:
    """A label file as runs of one value. They are long, so this is far quicker to count and look up than pixels."""

    shape: tuple[int, ...]
    values: np.ndarray
    """The distinct values, ascending. A colour is 0xRRGGBB."""
    runs: np.ndarray
    """Indices into `values`."""
    lengths: np.ndarray
    coloured: bool
    palette: dict[int, int]
    """The colour of each value, if the file has a palette."""

    def counts(self) -> dict[int, int]:
        return dict(zip(self.values.tolist(), np.bincount(self.runs, self.lengths).astype(int).tolist(), strict=True))

    def mapped(self, table: np.ndarray) -> np.ndarray:
        """The image with `table[n]` in place of `values[n]`."""
        return table[self.runs].repeat(self.lengths).reshape(self.shape)


def read_mask(path: Path, classes: Classes | None = None) -> Mask:
    """By colour or by number, as `classes` are keyed. Without them, by colour only if the file has no numbers."""
    coloured, colours = bool(classes and classes.coloured), np.zeros(0, np.uint32)
    stored = None
    if coloured or _is_indexed(path):
        with opened(path) as image:
            if coloured:
                stored = _packed(np.asarray(image.convert("RGBA")))
            elif image.mode == "1":  # a one-bit mask serves both 0/1 and 0/255
                stored = np.asarray(image) * np.uint8(255 if classes and 255 in classes._numbers else 1)
            else:
                stored, colours = np.asarray(image), _packed(np.reshape(image.getpalette() or [], (-1, 3)))
    if stored is None:
        channels = as_array(decode_numbers(path), str(path))
        stored = channels[..., 0]
        if channels.shape[2] >= 3 and (channels[..., 1:3] != channels[..., :1]).any():
            if classes:
                raise InputError(
                    f"{path} is a colour mask, but the classes in dataset.yaml are numbers. "
                    'Key them by colour, as in "#804080": road.'
                )
            return read_mask(path, BY_COLOUR)
    flat = stored.ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    values, runs = np.unique(flat[starts], return_inverse=True)
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == values.round())).all():
        raise InputError(f"{path} holds fractions, so it is no label file. Save whole numbers, without smoothing.")
    values = values.astype(np.int64)
    palette = {value: int(colours[value]) for value in values.tolist() if 0 <= value < len(colours)}
    return Mask(stored.shape, values, runs, np.diff(starts, append=len(flat)), coloured, palette)


def _is_indexed(path: Path) -> bool:
    with suppress(InputError), opened(path) as image:  # a file that Pillow cannot open may still hold numbers
        return image.mode in ("1", "P")
    return False


def format_value(value: int, coloured: bool) -> int | str:
    """As dataset.yaml has it."""
    return f"#{value:06x}" if coloured else value


def stray_message(files: object, values: Sequence[int | str]) -> str:
    return (
        f"There are values in {files} that dataset.yaml lists under neither classes nor ignore: {listing(values, 12)}. "
        "Add them there, or save the labels as PNG without smoothing."
    )


def _packed(colours: np.ndarray) -> np.ndarray:
    red, green, blue = (colours[..., channel].astype(np.uint32) for channel in range(3))
    return red << 16 | green << 8 | blue


def unpack_colours(values: np.ndarray) -> np.ndarray:
    """0xRRGGBB numbers as uint8 with a last axis of three."""
    return np.stack([(values >> shift).astype(np.uint8) for shift in (16, 8, 0)], -1)
