"""Saving what an analysis finds: a picture, and its numbers beside it."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Any, ParamSpec

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from dformerpp.claims import claimed
from dformerpp.errors import printable
from dformerpp.evaluation.charts import rendered
from dformerpp.files import StrPath, write_text
from dformerpp.signatures import checksum_of, refuse_foreign, write_picture

SeveralWeights = StrPath | Sequence[StrPath] | None
Arguments = ParamSpec("Arguments")
NUMBERS = "crc32 of the numbers"


@dataclass(frozen=True)
class Analysis:
    picture: Path
    rows: list[dict[str, Any]]
    """The numbers in the picture, as its JSON file holds them."""


def each_of(weights: SeveralWeights) -> Sequence[StrPath | None]:
    return [weights] if isinstance(weights, str | os.PathLike) else weights or [None]


def panels(titles: Sequence[str]) -> tuple[Figure, list[Axes]]:
    figure = Figure((4.6 * len(titles), 3.6), layout="constrained")
    every = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for axes, title in zip(every, titles, strict=True):
        axes.set_title(title, fontsize=10)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, every


def plain(text: object) -> str:
    """Text that Matplotlib takes neither for mathematics nor for a hidden label."""
    return " " + printable(text).replace("$", r"\$")


def writes(name: str) -> Callable[[Callable[Arguments, Analysis]], Callable[Arguments, Analysis]]:
    """For an analysis that saves `name` in `out`: it claims those files, and refuses first if they are someone's."""

    def decorate(analyse: Callable[Arguments, Analysis]) -> Callable[Arguments, Analysis]:
        @wraps(analyse)
        def guarded(*arguments: Arguments.args, **options: Arguments.kwargs) -> Analysis:
            out = Path(signature(analyse).bind(*arguments, **options).arguments["out"])
            with claimed(out, name):
                _protect(out / f"{name}.png", out / f"{name}.json")
                return analyse(*arguments, **options)

        return guarded

    return decorate


def _protect(picture: Path, numbers: Path) -> None:
    refuse_foreign([picture])
    if picture.exists() and numbers.is_file():  # JSON has no comments, so the picture holds its checksum
        with Image.open(picture) as image:
            if image.info.get(NUMBERS) == checksum_of(numbers.read_bytes()):
                return
    refuse_foreign([numbers])


def save(out: StrPath, name: str, picture: Figure | Image.Image, rows: Sequence[dict[str, Any]] = ()) -> Analysis:
    path, text, info = Path(out, f"{name}.png"), json.dumps(list(rows), indent=2) + "\n", PngInfo()
    info.add_text(NUMBERS, checksum_of(text.encode()))
    path.with_suffix(".json").unlink(missing_ok=True)
    write_picture(path, rendered(picture) if isinstance(picture, Figure) else picture, pnginfo=info)
    if rows:
        write_text(path.with_suffix(".json"), text)
    return Analysis(path, list(rows))
