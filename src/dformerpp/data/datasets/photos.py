"""Class folders of photos with a tree of depth maps beside them, indexed so that millions take little memory."""

import hashlib
import os
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from dformerpp.console import log
from dformerpp.data.datasets import estimated
from dformerpp.data.datasets.pairing import pair, subfolders, walk
from dformerpp.data.readers.colour import as_rgb8, read_colour
from dformerpp.data.readers.depth import Depth, DepthUnit, interpret, read_depth
from dformerpp.data.readers.images import IMAGE_SUFFIXES, LESSER_SUFFIXES, NUMBER_SUFFIXES, upright
from dformerpp.errors import InputError, listing

MOST_WITHOUT_DEPTH = 0.01
VALIDATION_FOLDERS = ("val", "valid", "validation")


@dataclass
class Photos:
    """Flat arrays: as Python strings, a million paths would take several times the memory."""

    root: Path
    depth_root: Path | None
    depth_unit: DepthUnit
    depth_is_upright: bool
    """Our own estimates are. Other tools see a photo as it is stored, whatever its EXIF tag says."""
    classes: "array[int]" = field(default_factory=lambda: array("i"))
    paths: bytearray = field(default_factory=bytearray)
    ends: "array[int]" = field(default_factory=lambda: array("q", [0]))

    def __len__(self) -> int:
        return len(self.classes)

    def add(self, photo: str, depth: str, number: int) -> None:
        self.paths += os.fsencode(f"{photo}\0{depth}")
        self.ends.append(len(self.paths))
        self.classes.append(number)

    def files(self, index: int) -> list[str]:
        return os.fsdecode(bytes(self.paths[self.ends[index] : self.ends[index + 1]])).split("\0")

    def read(self, index: int) -> tuple[Image.Image, Depth | None]:
        """The depth covers the photo, but may have any shape: some estimators' maps are square."""
        photo, depth = self.files(index)
        pixels, orientation = read_colour(self.root / photo)
        colour = Image.fromarray(upright(as_rgb8(pixels), orientation))
        if self.depth_root is None:
            return colour, None
        stored = upright(read_depth(self.depth_root / depth), 1 if self.depth_is_upright else orientation)
        return colour, interpret(stored, self.depth_unit, depth)


class PhotoFolders:
    """`root` holds train/ and val/ with a folder for each class, or the class folders themselves."""

    def __init__(
        self, root: Path, depth_root: Path | None, depth_unit: DepthUnit | None, holdout: float, *, with_depth: bool
    ) -> None:
        """`holdout` is the share of each class to validate on, where there is no val/."""
        self.root = root
        self.depth_root = depth_root if with_depth else None
        self._depth_folder = depth_root and depth_root.resolve()  # which is no class, even where it lies among them
        self._without_depth: list[str] = []
        ours = bool(depth_root and estimated.estimator_of(depth_root))
        unit = estimated.UNIT if ours else depth_unit or "relative"
        self.train, self.val = (Photos(root, self.depth_root, unit, ours) for _ in range(2))
        top = {name.lower(): f"{name}/" for name in self._folders("")}
        train = top.get("train", "")
        val = next((top[name] for name in VALIDATION_FOLDERS if train and name in top), None)
        self.classes = self._folders(train)
        if len(self.classes) < 2:
            raise InputError(f"{root / train} needs a folder of photos for each class, and two classes or more.")
        val_classes = set(self._folders(val)) if val else set()
        if val and not (val_classes and val_classes.issubset(self.classes)):
            raise InputError(f"{root / val} needs its photos in class folders that {root / train} has too. Sort them.")
        for number, name in enumerate(self.classes):
            pairs = list(self._pairs(f"{train}{name}/"))
            kept = len(pairs) if val else len(pairs) - int(holdout * len(pairs) + 0.5)
            for position, paths in enumerate(pairs):
                split = self.train if position < max(kept, 1) else self.val
                split.add(*paths, number)
            if val:
                for paths in self._pairs(f"{val}{name}/"):
                    self.val.add(*paths, number)
        self._check_missing_depth()

    def _folders(self, inside: str) -> list[str]:
        return [
            name
            for name in subfolders(self.root / inside)
            if (self.root / inside / name).resolve() != self._depth_folder
        ]

    def _pairs(self, folder: str) -> Iterator[tuple[str, str]]:
        photos = {path.rpartition(".")[0]: folder + path for path in walk(self.root / folder, IMAGE_SUFFIXES)}
        if self.depth_root is None:
            yield from ((photo, "") for photo in photos.values())
            return
        found = walk(self.depth_root / folder, NUMBER_SUFFIXES - LESSER_SUFFIXES)
        maps = {path.rpartition(".")[0]: folder + path for path in found}
        paired = pair(photos, maps)
        self._without_depth += [photo for name, photo in photos.items() if name not in paired]
        yield from ((photo, paired[name]) for name, photo in photos.items() if name in paired)

    def _check_missing_depth(self) -> None:
        missing = self._without_depth
        message = f"{self.depth_root} has no depth for {listing(missing)}"
        if len(missing) > MOST_WITHOUT_DEPTH * (len(self.train) + len(self.val)) + 1:
            raise InputError(f"{message}. It needs the same folders and names as {self.root}. Finish estimating it.")
        if not self.train:
            raise InputError(f"The class folders of {self.root} hold no photos. Check the path.")
        if missing:
            log.warning(f"{message}, so that is left out.")

    def digest(self) -> str:
        """Of the names alone: reading ImageNet to hash it would take an hour."""
        summary = hashlib.sha256(str(self.train.depth_unit).encode())
        for photos in self.train, self.val:
            summary.update(photos.paths)
            summary.update(np.array(photos.classes, "<i4").data)
        return summary.hexdigest()


def locate_photos(data: Path) -> tuple[Path, Path | None]:
    """The class folders' root and, in one of its usual places, their depth."""
    if not data.is_dir():
        raise InputError(f"{data} is not a folder. Name the one that holds train/ and val/, or the class folders.")
    inside = {name.lower(): data / name for name in subfolders(data)}
    name, beside = data.resolve().name, data.resolve().parent
    places = inside.get("depth"), beside / f"Depth_{name}", beside / f"{name}-depth", beside / f"{name}_depth"
    return inside.get("rgb", data), next((place for place in places if place and place.is_dir()), None)
