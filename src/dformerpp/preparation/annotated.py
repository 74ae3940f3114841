"""What the annotation tools have in common: images, regions drawn on them, and a depth folder beside them."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from dformerpp.console import log
from dformerpp.data.dataset import role_folder
from dformerpp.data.depth import DepthUnit
from dformerpp.data.findings import Findings
from dformerpp.data.frames import read_frame
from dformerpp.data.images import NUMBER_SUFFIXES, Size
from dformerpp.data.pairing import find_files, normal_name, pair
from dformerpp.errors import InputError
from dformerpp.preparation.writer import DatasetWriter
from dformerpp.schema import format_size

BACKGROUND = 0
LARGEST_JSON_BYTES = 2 << 30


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


@dataclass(frozen=True)
class Annotations:
    images: list[AnnotatedImage]
    classes: dict[int, str]
    """Without the background."""
    ignored: int | None = None


@contextmanager
def understood(path: Path, tool: str) -> Iterator[None]:
    """Names the file in which a field is missing or of the wrong type."""
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not as {tool} files are: {cause}. Export it again.") from error


def read_json(path: Path) -> Any:
    if path.stat().st_size > LARGEST_JSON_BYTES:
        raise InputError(f"{path} is over {LARGEST_JSON_BYTES >> 30} GB. Export the annotations in parts.")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not whole JSON: {error}. Export it again.") from None


def class_name(label: object) -> str:
    return normal_name(" ".join(str(label).split()))


def find_depth_folder(source: Path, given: Path | None) -> Path:
    if given:
        if not given.is_dir():
            raise InputError(f"{given} is not a folder. Name the one that holds the depth images.")
        return given
    folder = source if source.is_dir() else source.parent
    if found := role_folder(folder, "Depth") or role_folder(folder.resolve().parent, "Depth"):
        return found
    raise InputError(f"There is no folder called depth in or beside {folder}. Name yours with --depth.")


def write_dataset(
    annotations: Annotations,
    writer: DatasetWriter,
    depth_folder: Path,
    depth_unit: DepthUnit | None,
    *,
    ignore_unlabelled: bool,
) -> None:
    images = _named(annotations.images)
    depth_files = _depth_for(list(images), depth_folder)
    findings = Findings()
    findings.fault(
        f"{depth_folder} has no depth for {{files}}. Add a file of the same name, or remove the annotation.",
        (image.image for name, image in images.items() if name not in depth_files),
    )
    findings.require_none()
    dtype = np.min_scalar_type(max([*annotations.classes, annotations.ignored or 0]))

    def write(name: str) -> None:
        image, colour = images[name], images[name].image
        if image.embedded:
            colour = writer.write("RGB", name + colour.suffix, image.embedded())
        size = read_frame(colour, depth_files[name], depth_unit=depth_unit).size
        if image.size not in (None, size):
            raise InputError(
                f"{image.source} was drawn on {format_size(image.size or ())} pixels, but {image.image} is "
                f"{format_size(size)} when upright. Use the image that was annotated."
            )
        image.paint(labels := np.full(size, BACKGROUND, dtype))
        writer.save("Label", name, labels)
        # Copies, because a recorder that writes the same file names again would change a link's content.
        writer.copy("Depth", name, depth_files[name])
        if not image.embedded:
            writer.copy("RGB", name, colour)

    writer.convert(list(images), write, lambda name: (images[name].image, images[name].source, depth_files[name]))
    classes = {} if ignore_unlabelled else {BACKGROUND: "background"}
    ignored = [BACKGROUND] * ignore_unlabelled + [annotations.ignored] * (annotations.ignored is not None)
    description = {"depth_unit": depth_unit, "ignore": ignored, "classes": classes | annotations.classes}
    splits: dict[str, list[str]] = {}
    for name, image in images.items():
        if image.split:
            splits.setdefault(image.split, []).append(name)
    writer.finish({key: value for key, value in description.items() if value}, splits)
    log.info(f"Pixels that no region covers are {'ignored' if ignore_unlabelled else 'the class background'}.")


def _named(images: Sequence[AnnotatedImage]) -> dict[str, AnnotatedImage]:
    """By the image's path under the folder that holds them all, so no name can lead out of the dataset."""
    paths = [Path(os.path.abspath(image.image)) for image in images]  # noqa: PTH100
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


def _depth_for(names: Sequence[str], folder: Path) -> dict[str, Path]:
    """By path or, where only one side has subfolders, by a file name that stands once on each side."""
    files = find_files(folder, NUMBER_SUFFIXES)
    paired = pair(names, files)
    ours, theirs = _by_unique_stem(names), _by_unique_stem(list(files))
    by_stem = pair(ours, {stem: files[name] for stem, name in theirs.items()})
    return {ours[stem]: file for stem, file in by_stem.items()} | paired


def _by_unique_stem(names: Sequence[str]) -> dict[str, str]:
    counts = Counter(PurePosixPath(name).name for name in names)
    return {stem: name for name in names if counts[stem := PurePosixPath(name).name] == 1}
