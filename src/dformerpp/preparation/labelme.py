"""LabelMe's files: one JSON of shapes for each image."""

import base64
import io
import math
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from dformerpp.data.datasets.pairing import natural_order, walk
from dformerpp.data.findings import Findings
from dformerpp.data.readers.images import IMAGE_SUFFIXES, check_size, opened
from dformerpp.errors import InputError
from dformerpp.files import absolute
from dformerpp.preparation.annotated import (
    BACKGROUND,
    AnnotatedImage,
    Annotations,
    class_name,
    read_annotation,
    reporting_bad_annotation,
)
from dformerpp.preparation.depth_tree import DepthTree

AREAS = ("polygon", "rectangle", "oriented_rectangle", "rotation", "quadrilateral", "circle", "mask")
LINES = ("point", "points", "line", "linestrip")
MOST_MASK_COLOURS = 64
BACKGROUND_NAMES, IGNORED_NAME = ("_background_", "background"), "__ignore__"
FARTHEST_POINT = 1_000_000


def read_labelme(source: Path, depth: DepthTree) -> Annotations:
    files = [source / path for path in walk(source, {".json"})] if source.is_dir() else [source]
    findings, spellings, images = Findings(), Counter[str](), []
    values: dict[str, int] = {}  # filled once every file is read, and before any is painted
    without_area = []
    for file in files:
        try:
            with reporting_bad_annotation(file, "LabelMe"):
                if not isinstance(stored := read_annotation(file), dict) or not {"shapes", "imagePath"} & stored.keys():
                    continue  # say, the camera's calibration
                shapes = [shape for shape in stored["shapes"] if _kind(shape) in AREAS]
                if len(shapes) < len(stored["shapes"]):
                    without_area.append(file)
                spellings.update(class_name(shape["label"]) for shape in shapes)
                images.append(_image(file, stored, values))
        except InputError as error:
            findings.frame_fault(error, [file])
    findings.warn("Points and lines have no area, so they are left out of {files}.", without_area)
    if source.is_dir() and images:
        used = {absolute(image.image) for image in images}
        beside = {path.parent for path in used}
        findings.warn(
            "There is no annotation for {files}, so that is left out.",
            (file for file in depth.others(source) if absolute(file).parent in beside and absolute(file) not in used),
        )
    findings.require_none()
    if not spellings:
        raise InputError(f"{source} holds no LabelMe file with a polygon or another area. Check the path.")

    # `Cup` and `cup` are one class, under its commoner spelling.
    names = {name.casefold(): name for name, _ in reversed(spellings.most_common())}
    keys = sorted(names.keys() - {*BACKGROUND_NAMES, IGNORED_NAME}, key=natural_order)
    ignored = (255 if len(keys) < 255 else 65535) if IGNORED_NAME in names else None
    values |= dict.fromkeys(BACKGROUND_NAMES, BACKGROUND) | {key: value for value, key in enumerate(keys, 1)}
    if ignored:
        values[IGNORED_NAME] = ignored
    return Annotations(images, {values[key]: names[key] for key in keys}, ignored)


def _kind(shape: Mapping[str, Any]) -> str:
    if (kind := shape.get("shape_type") or "polygon") not in AREAS + LINES:
        raise ValueError(f"the shape {kind!r} is unknown, and its pixels would become background")
    return kind


def _image(file: Path, stored: Mapping[str, Any], values: Mapping[str, int]) -> AnnotatedImage:
    named = PureWindowsPath(stored["imagePath"])
    image = _image_file(file, named)
    if not image and not stored.get("imageData"):
        raise InputError(f"{file} is of an image that is missing, {named}. Put the image beside it.")
    size = (int(stored["imageHeight"]), int(stored["imageWidth"])) if stored.get("imageHeight") else None
    embedded = None if image else partial(_embedded, file)
    return AnnotatedImage(file, image or file.with_suffix(named.suffix), size, partial(_paint, file, values), embedded)


def _image_file(file: Path, named: PureWindowsPath) -> Path | None:
    """The image that imagePath names or, where both files were moved or renamed, the one with the file's own name."""

    def first(*places: Path) -> Path | None:
        return next((place for place in places if place.suffix.lower() in IMAGE_SUFFIXES and place.is_file()), None)

    exact = first(file.parent / named.as_posix())
    # An image with an annotation of its own name is another frame's.
    if exact and (exact.stem == file.stem or not file.with_name(f"{exact.stem}.json").exists()):
        return exact
    suffixes = named.suffix, *sorted(IMAGE_SUFFIXES)
    nearby = filter(first, (*(file.with_suffix(suffix) for suffix in suffixes), file.parent / named.name))
    return next((place for place in nearby if not _is_mask(place)), exact)


def _is_mask(path: Path) -> bool:
    """Tools render the labels beside the annotation, under its name: a few colours on black, or a few greys."""
    with opened(path) as image:
        colours = [colour for _, colour in image.convert("RGB").getcolors(MOST_MASK_COLOURS) or ()]
        return len(colours) > 1 and (image.mode not in ("RGB", "RGBA") or (0, 0, 0) in colours)


def _embedded(file: Path) -> bytes:
    with reporting_bad_annotation(file, "LabelMe"):
        return base64.b64decode(read_annotation(file)["imageData"])


def _paint(file: Path, values: Mapping[str, int], labels: np.ndarray) -> None:
    """Later shapes lie on top, and outlines belong to their shape, as in LabelMe's own export."""
    canvas = Image.fromarray(labels.astype(np.int32))
    pen = ImageDraw.Draw(canvas)
    with reporting_bad_annotation(file, "LabelMe"):
        for shape in read_annotation(file)["shapes"]:
            if (kind := _kind(shape)) not in AREAS:
                continue
            value, points = values[class_name(shape["label"]).casefold()], np.array(shape["points"], float)
            if not (np.abs(points) < FARTHEST_POINT).all():
                raise ValueError("a point lies far outside the image")
            if kind == "mask":
                pen.bitmap(tuple(points.min(0).round().astype(int).tolist()), _bitmap(shape["mask"], file), value)
            elif kind == "circle":
                _draw_circle(pen, labels.shape, points[0], math.dist(*points), value)
            elif kind == "rectangle":
                pen.rectangle([*points.min(0), *points.max(0)], value, value)
            else:
                pen.polygon([(x, y) for x, y in points.tolist()], value, value)
    labels[:] = canvas


def _draw_circle(
    pen: ImageDraw.ImageDraw, size: tuple[int, ...], centre: np.ndarray, radius: float, value: int
) -> None:
    if radius <= 2 * max(size):
        pen.ellipse([*(centre - radius), *(centre + radius)], value, value)
    else:  # Pillow would walk its whole outline
        rows, columns = np.ogrid[: size[0], : size[1]]
        pen.bitmap((0, 0), Image.fromarray(np.hypot(columns - centre[0], rows - centre[1]) <= radius), value)


def _bitmap(encoded: str, file: Path) -> Image.Image:
    try:
        with Image.open(io.BytesIO(base64.b64decode(encoded))) as image:
            check_size(image.size[::-1], f"A mask in {file}")
            return Image.fromarray(np.asarray(image.convert("L")) > 0)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError("a mask is no picture") from error
