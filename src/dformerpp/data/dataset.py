"""The dataset folder: RGB/, Depth/, Label/, optional split lists and dataset.yaml."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator

from dformerpp.console import log, progress
from dformerpp.data.depth import DEPTH_SUFFIXES, DepthUnit, parse_unit
from dformerpp.data.frames import Frame, read_frame
from dformerpp.data.images import IMAGE_SUFFIXES
from dformerpp.data.labels import IGNORED, Classes
from dformerpp.data.pairing import find_files, pair
from dformerpp.data.splits import SPLITS, read_split
from dformerpp.errors import InputError, listing
from dformerpp.files import StrPath, read_ahead
from dformerpp.schema import read_yaml

FOLDER_NAMES = {
    "RGB": ("rgb", "images", "image", "color", "colour"),
    "Depth": ("depth", "depths"),
    "Label": ("label", "labels", "mask", "masks"),
}
EXAMPLE = "  depth_unit: mm\n  ignore: [0]\n  classes:\n    1: wall\n    2: floor"


class Description(Classes):
    """The content of dataset.yaml."""

    depth_unit: Annotated[DepthUnit, BeforeValidator(parse_unit)] | None = None

    def labels(self) -> Classes:
        return Classes(classes=self.classes, ignore=self.ignore)


def read_description(path: Path) -> Description:
    return Description.parse(read_yaml(path), path)


@dataclass(frozen=True)
class Survey:
    digest: str
    """Of all that was read."""
    class_pixels: dict[str, np.ndarray]
    """Each frame's count of pixels for every class."""


class Dataset:
    def __init__(self, root: StrPath) -> None:
        self.root = Path(root)
        if not self.root.is_dir():
            raise InputError(f"{self.root} is not a folder. Name the one that holds RGB/, Depth/ and Label/.")
        self.colour_files = find_files(self._folder("RGB"), IMAGE_SUFFIXES)
        self.depth_files = pair(self.colour_files, find_files(self._folder("Depth"), DEPTH_SUFFIXES))
        self.label_files = pair(self.colour_files, find_files(self._folder("Label"), IMAGE_SUFFIXES))

        if not (path := self.root / "dataset.yaml").is_file():
            raise InputError(f"{path} is missing. Write one that names the values in the label files:\n{EXAMPLE}")
        description = read_description(path)
        self.depth_unit = description.depth_unit
        self.classes = description.labels()
        files = {entry.name.lower(): entry for entry in self.root.iterdir()}
        self.splits = {
            split: read_split(files[f"{split}.txt"], self.colour_files) for split in SPLITS if f"{split}.txt" in files
        }

    def _folder(self, role: str) -> Path:
        found = [entry for entry in self.root.iterdir() if entry.name.lower() in FOLDER_NAMES[role] and entry.is_dir()]
        if not found:
            raise InputError(f"{self.root} has no {role}/ folder. A dataset holds RGB/, Depth/ and Label/.")
        if len(found) > 1:
            raise InputError(f"{listing(sorted(found))} could each be the {role}/ folder. Rename all but one.")
        return found[0]

    def training_frames(self) -> list[str]:
        """The frames of train.txt, or all of them, less any that another list names."""
        others = {*self.splits.get("val", []), *self.splits.get("test", [])}
        if leaked := [name for name in self.splits.get("train", []) if name in others]:
            log.warning(f"Not training on {listing(leaked)}: val.txt or test.txt names them, as train.txt does.")
        return [name for name in self.splits.get("train", self.colour_files) if name not in others]

    def require_files(self, names: Sequence[str]) -> None:
        for role, files in ("depth", self.depth_files), ("label", self.label_files):
            if missing := [self.colour_files[name] for name in names if name not in files]:
                raise InputError(
                    f"There is no {role} file for {listing(missing)}. "
                    "Add one of the same name, or leave the frame out of the split lists."
                )

    def read(self, name: str) -> Frame:
        label_file = self.label_files[name]
        labels = str(label_file), self.classes.read(label_file)
        return read_frame(self.colour_files[name], self.depth_files[name], depth_unit=self.depth_unit, labels=labels)

    def fingerprint(self, name: str) -> str:
        """Identifies a frame by its colour file, under any name and in any dataset."""
        return _digest(self.colour_files[name])

    def verify(self, names: Sequence[str]) -> Survey:
        """Reads every frame and reports all faults at once."""

        def inspect(name: str) -> tuple[str, bool, np.ndarray]:
            frame = self.read(name)
            assert frame.labels is not None
            digest = _digest(self.colour_files[name], self.depth_files[name], self.label_files[name])
            pixels = np.bincount(frame.labels.ravel() - IGNORED, minlength=len(self.classes.names) + 1)[1:]
            return digest, frame.depth.is_blank(), pixels

        names = sorted(names)
        self.require_files(names)
        whole = hashlib.sha256(f"{self.depth_unit} {self.classes.keys} {self.classes.names}".encode())
        faults, blanks, class_pixels = [], [], {}
        with progress("Checking frames", len(names)) as advance:
            for name, reading in zip(names, read_ahead(inspect, names, min(8, os.cpu_count() or 1)), strict=True):
                try:
                    digest, blank, class_pixels[name] = reading.result()
                except InputError as fault:
                    faults.append(fault)
                else:
                    whole.update(digest.encode())
                    blanks += [self.depth_files[name]] * blank
                advance()
        if faults:
            raise InputError(f"{len(faults)} of the frames cannot be used:\n  " + listing(faults, 10, "\n  "))
        if not any(pixels.any() for pixels in class_pixels.values()):
            raise InputError(f"Every label in {self.root} is ignored. Check `ignore` in dataset.yaml.")
        if blanks:
            log.warning(f"The depth is all holes or one value in {listing(blanks)}.")
        return Survey(whole.hexdigest(), class_pixels)


def _digest(*paths: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]
