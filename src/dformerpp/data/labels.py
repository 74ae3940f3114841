"""Classes, keyed by their value in the label files, and the step between those values and class numbers."""

import re
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from PIL import Image
from pydantic import BeforeValidator, Field, StringConstraints, field_validator, model_validator

from dformerpp.data.images import opened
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
        return ignore if isinstance(ignore, list | tuple) else [] if ignore in ("", "null", "~", None) else [ignore]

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

        def plain(name: str) -> str:
            return re.sub(r"[\s_-]", "", name).casefold()

        pairs = ((key, self.classes.get(key, ""), other.classes.get(key, "")) for key in self.classes | other.classes)
        return listing(
            f"{key} is {repr(ours) if ours else 'unused'} against {repr(theirs) if theirs else 'unused'}"
            for key, ours, theirs in pairs
            if plain(ours) != plain(theirs)
        )

    def read(self, path: Path) -> np.ndarray:
        """A label file as int16 class numbers, with `IGNORED` for the values in `ignore`."""
        stored = self._stored(path)
        known = np.array([*self.values, *map(_number, self.ignore)], np.int64)
        numbers = np.array([*range(len(self.keys)), *[IGNORED] * len(self.ignore)], np.int16)
        # Label files are long runs of one value, so only the first pixel of each run is looked up.
        flat = stored.ravel()
        starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
        order = known.argsort()
        found = order[np.searchsorted(known, flat[starts], sorter=order).clip(max=len(known) - 1)]
        if len(strays := np.unique(flat[starts][known[found] != flat[starts]])):
            shown = listing(f"#{value:06x}" if self.coloured else value for value in strays.tolist())
            raise InputError(
                f"{path} holds values that dataset.yaml lists under neither classes nor ignore: {shown}. "
                "Add them there, or save the labels as PNG without smoothing."
            )
        return numbers[found].repeat(np.diff(starts, append=len(flat))).reshape(stored.shape)

    def _stored(self, path: Path) -> np.ndarray:
        with opened(path) as image:
            if self.coloured:
                red, green, blue, _ = np.moveaxis(np.asarray(image.convert("RGBA"), np.uint32), 2, 0)
                return red << 16 | green << 8 | blue
            stored = np.asarray(image.convert("L") if image.mode == "1" else image)
            if image.mode == "1" and 255 not in (*self.classes, *self.ignore):
                return stored // 255  # a one-bit mask serves both 0/1 and 0/255
        if stored.ndim == 2:
            return stored
        if stored.shape[2] >= 3 and (stored[..., 1:3] != stored[..., :1]).any():
            raise InputError(
                f"{path} is a colour mask, but the classes in dataset.yaml are numbers. "
                'Key them by colour, as in "#804080": road.'
            )
        return stored[..., 0]

    def image(self, values: np.ndarray) -> Image.Image:
        """Label values as the image that `read` would take."""
        return Image.fromarray(unpack_colours(values) if self.coloured else values)


def unpack_colours(values: np.ndarray) -> np.ndarray:
    """0xRRGGBB numbers as uint8 with a last axis of three."""
    return np.stack([(values >> shift).astype(np.uint8) for shift in (16, 8, 0)], -1)
