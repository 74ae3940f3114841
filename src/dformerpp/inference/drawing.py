"""Pictures of labels and depth."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from itertools import accumulate, product
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dformerpp.data.readers.depth import Depth
from dformerpp.data.readers.labels import IGNORED, Classes, unpack_colours
from dformerpp.inference.fonts import legible

TINT = 0.55
MOST_LEGEND_ENTRIES = 40
FIRST_COLOUR = (85, 153, 238)


def palette(classes: Classes) -> np.ndarray:
    """A uint8 colour for each class number, then black, which the number of ignored pixels (-1) picks."""
    if classes.coloured:
        return unpack_colours(np.append(classes.values, 0))
    return np.vstack([np.resize(_distinct_colours(), (len(classes.names), 3)), np.zeros(3, np.uint8)])


@cache
def _distinct_colours(count: int = 128) -> np.ndarray:
    """Each looks as unlike all earlier ones as it can. None is grey, or too dark to show as a tint."""
    candidates = np.array([FIRST_COLOUR, *product(range(17, 256, 34), repeat=3)], np.uint8)
    lab = cv2.cvtColor(candidates[None].astype(np.float32) / 255, cv2.COLOR_RGB2Lab)[0]
    distance = np.where((lab[:, 0] > 30) & (np.hypot(lab[:, 1], lab[:, 2]) > 25), np.inf, 0)
    chosen = []
    for _ in range(count):
        chosen.append(int(distance.argmax()))
        distance = np.minimum(distance, np.linalg.norm(lab - lab[chosen[-1]], axis=1))
    return candidates[chosen]


def painted(numbers: np.ndarray, classes: Classes) -> np.ndarray:
    return palette(classes).take(numbers, axis=0)


def tinted(rgb: np.ndarray, numbers: np.ndarray, classes: Classes) -> Image.Image:
    # Over grey, so that a class has the legend's hue whatever colour the object is.
    grey = cv2.cvtColor(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    image = cv2.addWeighted(painted(numbers, classes), TINT, grey, 1 - TINT, 0)
    image[1:][numbers[1:] != numbers[:-1]] = 255
    image[:, 1:][numbers[:, 1:] != numbers[:, :-1]] = 255
    return Image.fromarray(image)


def with_legend(image: Image.Image, numbers: np.ndarray, classes: Classes, em: int | None = None) -> Image.Image:
    """`image` above the names of the classes in it, largest first."""
    counts = np.bincount(numbers[numbers != IGNORED])
    present = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), MOST_LEGEND_ENTRIES)]
    em = em or max(10, image.width // 48)
    line = 3 * em // 2
    entries: list[tuple[int, int, int, str, ImageFont.FreeTypeFont]] = []
    left, top = em // 2, image.height + em // 2
    for number in present:
        name, font = _typeset(classes.names[number], em)
        width = round(font.getlength(name)) + 5 * em // 2
        if entries and left + width - em > image.width:
            left, top = em // 2, top + line
        entries.append((left, top, number, name, font))
        left += width

    canvas = Image.new("RGB", (image.width, top + line), "white")
    canvas.paste(image)
    draw, colours = ImageDraw.Draw(canvas), palette(classes)
    for left, top, number, name, font in entries:
        draw.rectangle((left, top, left + em, top + em), tuple(colours[number].tolist()))
        draw.text((left + 4 * em // 3, top + em // 2), name, "black", font, anchor="lm")
    return canvas


def captioned_grid(rows: Sequence[Mapping[str, np.ndarray]], em: int = 14) -> Image.Image:
    """Rows of uint8 pictures, each under its caption."""
    width = max(picture.shape[1] for row in rows for picture in row.values()) + em // 2
    heights = [max(len(picture) for picture in row.values()) + 2 * em for row in rows]
    canvas = Image.new("RGB", (width * max(map(len, rows)), sum(heights)), "white")
    for row, top in zip(rows, accumulate(heights, initial=0), strict=False):
        for column, (caption, picture) in enumerate(row.items()):
            cell = Image.new("RGB", (width, len(picture) + 2 * em), "white")  # it cuts a long caption short
            text, font = _typeset(caption, em)
            ImageDraw.Draw(cell).text((2, em), text, "black", font, anchor="lm")
            cell.paste(Image.fromarray(picture), (0, 2 * em))
            canvas.paste(cell, (column * width, top))
    return canvas


def _typeset(text: str, em: int) -> tuple[str, ImageFont.FreeTypeFont]:
    shown, font = legible(text)
    return shown, _font(font, em)


@lru_cache(16)
def _font(file: Path, em: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, em)


def depth_picture(depth: Depth) -> np.ndarray:
    """Near is bright, and holes are black."""
    values = -depth.values if depth.kind in ("metric", "relative") else depth.values
    valid = np.isfinite(values)
    low, high = np.percentile(values[valid], [1, 99]) if valid.any() else (0, 1)
    grey = (255 * np.nan_to_num((values - low) / max(high - low, 1e-9)).clip(0, 1)).astype(np.uint8)
    picture: np.ndarray = cv2.applyColorMap(grey, cv2.COLORMAP_VIRIDIS)[..., ::-1] * valid[..., None]
    return picture
