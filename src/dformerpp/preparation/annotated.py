"""What the annotation tools have in common: images, regions drawn on them, and a depth folder beside them."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dformerpp.console import log
from dformerpp.data.datasets.pairing import normal_name
from dformerpp.data.findings import Findings
from dformerpp.data.frames import read_frame
from dformerpp.data.readers.colour import read_colour
from dformerpp.data.readers.depth import DepthUnit
from dformerpp.errors import InputError
from dformerpp.files import absolute
from dformerpp.preparation.depth_tree import DepthTree
from dformerpp.preparation.roboflow import altered_copies
from dformerpp.preparation.writer import DatasetWriter
from dformerpp.schema import Size, format_size, read_json

BACKGROUND = 0


@dataclass(frozen=True)
class AnnotatedImage:
    source: Path
    """The annotation file."""
    image: Path
    """Where the image is or, if it is embedded, where it was."""
    size: Size | None
    """What the annotation tool took it for."""
    paint: Callable[[np.ndarray], None]
    """Draws the regions' label values on an array of the image's size."""
    embedded: Callable[[], bytes] | None = None
    split: str | None = None
    drawn_upright: bool = False
    """Whether `paint` knows the regions to be of the upright image, even where `size` is that before an EXIF turn."""


@dataclass(frozen=True)
class Annotations:
    images: list[AnnotatedImage]
    classes: dict[int, str]
    """Without the background."""
    ignored: int | None = None


@contextmanager
def reporting_bad_annotation(path: Path, tool: str) -> Iterator[None]:
    """Names the file in which a field is missing or of the wrong type."""
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not as {tool} files are: {cause}. Export it again.") from error


def read_annotation(path: Path) -> Any:
    return read_json(path, "Export it again.")


def class_name(label: object) -> str:
    if label is None or not (name := normal_name(" ".join(str(label).split()))):
        raise ValueError("a region has no class name")
    return name


def write_dataset(
    annotations: Annotations,
    writer: DatasetWriter,
    depth: DepthTree,
    depth_unit: DepthUnit | None,
    *,
    ignore_unlabelled: bool,
) -> None:
    images = _named(annotations.images)
    matched = depth.match({absolute(image.image) for image in images.values()})
    findings, altered = Findings(), altered_copies(matched, depth.source, depth_unit)
    findings.fault(
        f"{depth.root} has no depth for {{files}}, or none that is clearly its own. "
        "Add a file of the same name, in folders of the same names, or remove the annotation.",
        (image.image for image in images.values() if absolute(image.image) not in matched),
    )
    images = {name: image for name, image in images.items() if absolute(image.image) not in altered}
    report = findings.warn if images else findings.fault
    report(
        "Left out {files}: the edges do not show it to be the very frame of its depth, and Roboflow's flipped and "
        "cropped copies are not. Export without augmentation, and with depth that is aligned to the colour.",
        sorted(altered),
    )
    findings.require_none()
    depth_files = {name: matched[absolute(image.image)] for name, image in images.items()}
    dtype = np.min_scalar_type(max([*annotations.classes, annotations.ignored or 0]))

    def write(name: str) -> None:
        image, colour = images[name], images[name].image
        if image.embedded:
            colour = writer.write("RGB", name + colour.suffix, image.embedded())
        size = read_frame(colour, depth_files[name], depth_unit=depth_unit).size
        if image.size not in (None, size):
            _check_turned(image, colour, size)
        labels = np.full(size, BACKGROUND, dtype)
        image.paint(labels)
        writer.save("Label", name, labels)
        # Copies, because a recorder that writes the same file names again would change a link's content.
        writer.copy("Depth", name, depth_files[name])
        if not image.embedded:
            writer.copy("RGB", name, colour)

    writer.begin([*depth_files.values(), *(image.image for image in images.values())], resume=False)
    writer.convert(list(images), write, lambda name: (images[name].image, images[name].source, depth_files[name]))
    splits: dict[str, list[str]] = {}
    for name, image in images.items():
        if image.split:
            splits.setdefault(image.split, []).append(name)
    writer.finish(_description(annotations, depth_unit, ignore_unlabelled), splits)
    log.info(f"Pixels that no region covers are {'ignored' if ignore_unlabelled else 'the class background'}.")


def _description(annotations: Annotations, depth_unit: DepthUnit | None, ignore_unlabelled: bool) -> dict[str, Any]:
    """The content of dataset.yaml."""
    classes, ignored = annotations.classes, []
    if ignore_unlabelled:
        ignored.append(BACKGROUND)
    else:
        classes = {BACKGROUND: "background"} | classes
    if annotations.ignored is not None:
        ignored.append(annotations.ignored)
    description = {"depth_unit": depth_unit, "ignore": ignored, "classes": classes}
    return {key: value for key, value in description.items() if value}


def _check_turned(image: AnnotatedImage, colour: Path, upright: Size) -> None:
    is_turned = image.size == read_colour(colour)[0].shape[:2]
    if not (is_turned and image.drawn_upright):
        advice = "Use the image that was annotated."
        if is_turned:
            advice = "Its EXIF tag turns it, and the tool may have shown it either way. If unturned, remove the tag."
        raise InputError(
            f"{image.source} was drawn on {format_size(image.size or ())} pixels, but {image.image} is "
            f"{format_size(upright)} when upright. {advice}"
        )


def _named(images: Sequence[AnnotatedImage]) -> dict[str, AnnotatedImage]:
    """By the image's path under the folder that holds them all, so no name can lead out of the dataset."""
    paths = [absolute(image.image) for image in images]
    top = os.path.commonpath([path.parent for path in paths])
    named: dict[str, AnnotatedImage] = {}
    for image, path in zip(images, paths, strict=True):
        name = normal_name(path.relative_to(top).with_suffix("").as_posix())
        if name in named:
            raise InputError(
                f"{named[name].source} and {image.source} both annotate the frame {name!r}. Keep one annotation of it."
            )
        named[name] = image
    return named
