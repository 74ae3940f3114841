"""Saving what an analysis finds: a picture, and its numbers beside it."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from dformerpp.evaluation.charts import rendered
from dformerpp.files import StrPath, replacing, write_text

SeveralWeights = StrPath | Sequence[StrPath] | None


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
    return " " + str(text).replace("$", r"\$")


def save(out: StrPath, name: str, picture: Figure | Image.Image, rows: Sequence[dict[str, Any]] = ()) -> Analysis:
    with replacing(path := Path(out, f"{name}.png")) as file:
        (rendered(picture) if isinstance(picture, Figure) else picture).save(file, "PNG")
    if rows:
        write_text(path.with_suffix(".json"), json.dumps(list(rows), indent=2) + "\n")
    return Analysis(path, list(rows))
