"""COCO's instance format, with polygons or run-length masks, as CVAT, Label Studio and others export it."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import pycocotools.mask

from dformerpp.data.findings import Findings
from dformerpp.data.images import IMAGE_SUFFIXES
from dformerpp.data.labels import LARGEST_VALUE
from dformerpp.data.pairing import normal_name, walk
from dformerpp.errors import InputError, listing
from dformerpp.preparation.annotated import BACKGROUND, AnnotatedImage, Annotations, class_name, read_json, understood

SPLIT_WORDS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
# The library allocates in proportion to an outline's length.
FARTHEST_POINT_IN_SIDES = 4


def read_coco(source: Path, depth_folder: Path) -> Annotations:
    files = [source / path for path in walk(source, {".json"})] if source.is_dir() else [source]
    exports = {file: stored for file in files if isinstance(stored := read_json(file), dict) and "categories" in stored}
    if not exports:
        raise InputError(f"{source} holds no COCO file, with images, annotations and categories. Check the path.")
    values, findings = _class_values(exports), Findings()
    pictures = _Pictures(source if source.is_dir() else source.parent, depth_folder)
    images, empty = [], []
    for file, stored in exports.items():
        with understood(file, "COCO"):
            names = {category["id"]: class_name(category["name"]) for category in stored["categories"]}
            regions: dict[Any, list[tuple[int, Any]]] = {entry["id"]: [] for entry in stored["images"]}
            if len(regions) < len(stored["images"]):
                raise ValueError("two images have the same id")
            for region in stored["annotations"]:
                if not region.get("segmentation"):
                    raise InputError(
                        f"{file} has a box without an outline (annotation {region.get('id')}), whose pixels would "
                        "become background. Export the annotations with their polygons or masks."
                    )
                regions[region["image_id"]].append((values[names[region["category_id"]]], region["segmentation"]))
            split = _split_of(file) if len(exports) > 1 else None
            for entry in stored["images"]:
                with findings.noting(file):
                    image = pictures.find(entry["file_name"], file)
                    size = (int(entry["height"]), int(entry["width"])) if entry.get("height") else None
                    paint = partial(_paint, file, regions[entry["id"]])
                    images.append(AnnotatedImage(file, image, size, paint, split=split))
                    empty += [image] * (not regions[entry["id"]])
    findings.warn("Nothing is annotated in {files}. If that is not meant, remove those frames.", empty)
    findings.require_none()
    return Annotations(images, {value: name for name, value in values.items() if value != BACKGROUND})


def _class_values(exports: Mapping[Path, Any]) -> dict[str, int]:
    """The ids of the categories in use, unless they clash with each other or with the background."""
    pairs = set()
    for file, stored in exports.items():
        with understood(file, "COCO"):
            used = {region["category_id"] for region in stored["annotations"]}
            pairs |= {
                (int(each["id"]), class_name(each["name"])) for each in stored["categories"] if each["id"] in used
            }
    backgrounds = {name: BACKGROUND for _, name in pairs if name.strip("_").casefold() == "background"}
    ordered = sorted(pair for pair in pairs if pair[1] not in backgrounds)
    if not ordered:
        raise InputError(f"{listing(exports)} holds no annotations. Check the path.")
    ids = {name: number for number, name in ordered}
    if len({*ids.values()}) < len(ordered) or not BACKGROUND < ordered[0][0] <= ordered[-1][0] <= LARGEST_VALUE:
        ids = {name: number for number, name in enumerate(ids, 1)}
    return ids | backgrounds


def _split_of(file: Path) -> str:
    for text in file.stem, file.parent.name:
        if found := [SPLIT_WORDS[word] for word in re.findall("[a-z]+", text.lower()) if word in SPLIT_WORDS]:
            return found[-1]
    return "train"


class _Pictures:
    """Finds an image by the end of its path: tools write it relative to folders that they do not name."""

    def __init__(self, folder: Path, depth_folder: Path) -> None:
        self.folder = folder.resolve().parent if folder.resolve().name.lower() == "annotations" else folder
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        depth = depth_folder.resolve()
        for path in walk(self.folder, IMAGE_SUFFIXES):
            if not (self.folder.resolve() / path).is_relative_to(depth):
                self._by_name[normal_name(path.rpartition("/")[2])].append(self.folder / path)

    def find(self, file_name: str, export: Path) -> Path:
        parts = PureWindowsPath(normal_name(file_name)).parts
        if not (found := self._by_name.get(parts[-1])):
            raise InputError(f"{export} names the image {file_name}, which is not under {self.folder}. Put it there.")

        def fit(path: Path) -> tuple[int, bool, bool]:
            shared = max(n for n in range(len(parts) + 1) if not n or path.parts[-n:] == parts[-n:])
            return shared, path.parent == export.parent, _split_of(path.parent) == _split_of(export)

        if len(best := [path for path in found if fit(path) == max(map(fit, found))]) > 1:
            raise InputError(f"{export} names the image {file_name}, which could be {listing(best)}. Keep one there.")
        return best[0]


def _paint(file: Path, regions: Sequence[tuple[int, Any]], labels: np.ndarray) -> None:
    """COCO has no order, so smaller regions lie on top: a cup is not lost under its table."""
    with understood(file, "COCO"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "__array__ implementation")  # the library's, under NumPy 2
        encoded = [(value, _run_lengths(segmentation, *labels.shape)) for value, segmentation in regions]
        for value, runs in sorted(encoded, key=lambda region: -int(pycocotools.mask.area(region[1]))):
            labels[pycocotools.mask.decode(runs).view(bool)] = value


def _run_lengths(segmentation: Any, height: int, width: int) -> Any:
    if isinstance(segmentation, dict):
        if list(segmentation["size"]) != [height, width]:
            raise ValueError(f"a mask has the size {segmentation['size']}, and its image {[height, width]}")
        counts = segmentation["counts"]
        counts = _unpacked(counts) if isinstance(counts, str) else counts
        # The library would fill the rest of a short mask with whatever its memory held.
        if sum(counts) != height * width or min(counts) < 0:
            raise ValueError("the runs of a mask do not add up to its size")
        return pycocotools.mask.frPyObjects({"size": [height, width], "counts": counts}, height, width)
    outlines = [np.ravel(each) for each in (segmentation if isinstance(segmentation[0], list) else [segmentation])]
    if not all((np.abs(outline) < FARTHEST_POINT_IN_SIDES * max(height, width)).all() for outline in outlines):
        raise ValueError("a point lies far outside the image")
    # The library would take two points for a box. They enclose nothing.
    areas = [outline.tolist() for outline in outlines if len(outline) >= 6] or [[0] * 6]
    return pycocotools.mask.merge(pycocotools.mask.frPyObjects(areas, height, width))


def _unpacked(text: str) -> list[int]:
    """Signed numbers of five bits a character, least first. From the fourth, each adds to the one before the last."""
    runs: list[int] = []
    number = shift = 0
    for code in text.encode():
        bits = code - ord("0")
        number, shift = number | (bits & 31) << shift, shift + 5
        if not bits & 32 or shift > 60:
            runs.append(number - (1 << shift if bits & 16 else 0) + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return runs
