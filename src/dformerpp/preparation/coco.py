"""COCO's instance format, with polygons or run-length masks, as CVAT, Label Studio and others export it."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import cv2
import numpy as np
import pycocotools.mask

from dformerpp.data.datasets.layouts import role_of_folder
from dformerpp.data.datasets.pairing import normal_name, walk
from dformerpp.data.datasets.splits import SPLIT_WORDS
from dformerpp.data.findings import Findings
from dformerpp.data.readers.labels import LARGEST_VALUE
from dformerpp.errors import InputError, listing
from dformerpp.preparation.annotated import (
    BACKGROUND,
    AnnotatedImage,
    Annotations,
    class_name,
    read_annotation,
    reporting_bad_annotation,
)
from dformerpp.preparation.depth_tree import DepthTree
from dformerpp.schema import Size

# The library allocates in proportion to an outline's length.
FARTHEST_POINT_IN_SIDES = 4


def read_coco(source: Path, depth: DepthTree) -> Annotations:
    files = [source / path for path in walk(source, {".json"})] if source.is_dir() else [source]
    exports = {
        file: stored for file in files if isinstance(stored := read_annotation(file), dict) and "categories" in stored
    }
    if not exports:
        raise InputError(f"{source} holds no COCO file, with images, annotations and categories. Check the path.")
    values, findings = _class_values(exports), Findings()
    pictures = _Pictures(source if source.is_dir() else source.parent, depth)
    images, empty = [], []
    for file, stored in exports.items():
        with reporting_bad_annotation(file, "COCO"):
            names = {category["id"]: category["name"] for category in stored["categories"]}
            regions: dict[Any, list[tuple[int, Any]]] = {entry["id"]: [] for entry in stored["images"]}
            if len(regions) < len(stored["images"]):
                raise ValueError("two images have the same id")
            for region in stored["annotations"]:
                regions[region["image_id"]].append((values[class_name(names[region["category_id"]])], _outline(region)))
            if not any(region.get("segmentation") for region in stored["annotations"]) and stored["annotations"]:
                findings.warn(f"{file} holds only boxes, so every object is labelled as its whole box.")
            upright = _is_from_label_studio(file, stored)
            split = _split_of(file) if len(exports) > 1 else None
            for entry in stored["images"]:
                with findings.noting(file):
                    image = pictures.find(entry["file_name"], file)
                    size = (int(entry["height"]), int(entry["width"])) if entry.get("height") else None
                    paint = partial(_paint, file, regions[entry["id"]], size=size)
                    images.append(AnnotatedImage(file, image, size, paint, split=split, drawn_upright=upright))
                    if not regions[entry["id"]]:
                        empty.append(image)
    findings.warn("Nothing is annotated in {files}. If that is not meant, remove those frames.", empty)
    findings.require_none()
    return Annotations(images, {value: name for name, value in values.items() if value != BACKGROUND})


def _class_values(exports: Mapping[Path, Any]) -> dict[str, int]:
    """The ids of the categories in use, unless they clash with each other or with the background."""
    pairs = set()
    for file, stored in exports.items():
        with reporting_bad_annotation(file, "COCO"):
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


def _outline(region: Mapping[str, Any]) -> Any:
    """CVAT writes a rectangle as a box without a segmentation, and with its turn in degrees as an attribute."""
    if region.get("segmentation"):
        return region["segmentation"]
    if not region.get("bbox") or region.get("keypoints"):
        raise ValueError(f"annotation {region.get('id')} has points or a box without an outline, and no area")
    left, top, width, height = map(float, region["bbox"])
    turn = float((region.get("attributes") or {}).get("rotation") or 0)
    return [cv2.boxPoints(((left + width / 2, top + height / 2), (width, height), turn)).ravel().tolist()]


def _is_from_label_studio(file: Path, stored: Mapping[str, Any]) -> bool:
    return file.name == "result.json" or (stored.get("info") or {}).get("contributor") == "Label Studio"


class _Pictures:
    """Finds an image by the end of its path: tools write it relative to folders that they do not name."""

    def __init__(self, folder: Path, depth: DepthTree) -> None:
        self.folder = folder.resolve().parent if folder.resolve().name.lower() == "annotations" else folder
        self._by_ending: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for path in depth.others(self.folder):
            if "Label" not in map(role_of_folder, path.relative_to(self.folder).parts[:-1]):  # a rendered mask
                parts = tuple(map(normal_name, path.parts))
                for start in range(len(parts)):
                    self._by_ending[parts[start:]].append(path)
        self._known = {path for paths in self._by_ending.values() for path in paths}

    def find(self, file_name: str, export: Path) -> Path:
        parts = PureWindowsPath(normal_name(file_name)).parts
        if (beside := export.parent.joinpath(*parts)) in self._known:
            return beside
        endings = (parts[start:] for start in range(len(parts)))
        if not (found := next(filter(None, map(self._by_ending.get, endings)), None)):
            raise InputError(f"{export} names the image {file_name}, which is not under {self.folder}. Put it there.")
        fits = [(path.parent == export.parent, _split_of(path.parent) == _split_of(export)) for path in found]
        best_fit = max(fits)
        if len(best := [path for path, fit in zip(found, fits, strict=True) if fit == best_fit]) > 1:
            raise InputError(f"{export} names the image {file_name}, which could be {listing(best)}. Keep one there.")
        return best[0]


def _paint(file: Path, regions: Sequence[tuple[int, Any]], labels: np.ndarray, size: Size | None = None) -> None:
    """COCO has no order, so smaller regions lie on top: a cup is not lost under its table.

    Label Studio draws on the upright image, in shares of its sides, and exports them times the `size` as stored.
    """
    height, width = labels.shape
    scale = np.divide(labels.shape, size or labels.shape)[::-1]
    with reporting_bad_annotation(file, "COCO"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "__array__ implementation")  # the library's, under NumPy 2
        encoded = [(value, _run_lengths(segmentation, height, width, scale)) for value, segmentation in regions]
        for value, runs in sorted(encoded, key=lambda region: -int(pycocotools.mask.area(region[1]))):
            labels[pycocotools.mask.decode(runs).view(bool)] = value


def _run_lengths(segmentation: Any, height: int, width: int, scale: np.ndarray) -> Any:
    if isinstance(segmentation, dict):
        if list(segmentation["size"]) != [height, width]:
            raise ValueError(f"a mask has the size {segmentation['size']}, and its image {[height, width]}")
        counts = segmentation["counts"]
        counts = _decompress_runs(counts) if isinstance(counts, str) else counts
        # The library would fill the rest of a short mask with whatever its memory held.
        if sum(counts) != height * width or min(counts) < 0:
            raise ValueError("the runs of a mask do not add up to its size")
        return pycocotools.mask.frPyObjects({"size": [height, width], "counts": counts}, height, width)
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    outlines = [(np.array(each, float).reshape(-1, 2) * scale).ravel() for each in polygons]
    if not all((np.abs(outline) < FARTHEST_POINT_IN_SIDES * max(height, width)).all() for outline in outlines):
        raise ValueError("a point lies far outside the image")
    # The library would take two points for a box. They enclose nothing.
    areas = [outline.tolist() for outline in outlines if len(outline) >= 6] or [[0] * 6]
    return pycocotools.mask.merge(pycocotools.mask.frPyObjects(areas, height, width))


def _decompress_runs(text: str) -> list[int]:
    """Decodes COCO's compressed run lengths.

    Each is a signed number, written five bits to a character, lowest bits first. From the fourth run on, the number
    is the difference from the run two places before.
    """
    runs: list[int] = []
    number = shift = 0
    for code in text.encode():
        bits = code - ord("0")
        number, shift = number | (bits & 31) << shift, shift + 5
        if not bits & 32 or shift > 60:
            runs.append(number - (1 << shift if bits & 16 else 0) + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return runs
