"""The dataset folder: RGB/, Depth/, Label/, optional split lists and dataset.yaml."""

import hashlib
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

from dformerpp.data import estimated
from dformerpp.data.depth import DepthUnit, parse_unit
from dformerpp.data.findings import Findings
from dformerpp.data.frames import Frame, read_frame
from dformerpp.data.images import IMAGE_SUFFIXES, NUMBER_SUFFIXES
from dformerpp.data.labels import Classes
from dformerpp.data.pairing import find_files, pair
from dformerpp.data.splits import SPLITS, read_split
from dformerpp.errors import InputError, listing
from dformerpp.files import READING_THREADS, StrPath, read_ahead
from dformerpp.schema import Schema, read_yaml

DESCRIPTION = "dataset.yaml"
FOLDER_NAMES = {
    "RGB": ("rgb", "images", "image", "color", "colour"),
    "Depth": ("depth", "depths"),
    "Label": ("label", "labels", "mask", "masks"),
}


class Description(Classes):
    """The content of dataset.yaml."""

    depth_unit: Annotated[DepthUnit, BeforeValidator(parse_unit)] | None = None

    def labels(self) -> Classes:
        return Classes(classes=self.classes, ignore=self.ignore)


class _DepthDescription(Schema):
    depth_unit: Annotated[DepthUnit, BeforeValidator(parse_unit)] | None = None
    classes: Any = None
    ignore: Any = None


def read_description(path: Path) -> Description:
    return Description.parse(read_yaml(path), path)


def role_folder(root: Path, role: str) -> Path | None:
    """The folder in `root` that holds the files of a role, under any of its usual names."""
    found = [entry for entry in root.iterdir() if entry.name.lower() in FOLDER_NAMES[role] and entry.is_dir()]
    if len(found) > 1:
        raise InputError(f"{listing(sorted(found))} could each be the {role}/ folder. Rename all but one.")
    return found[0] if found else None


class Dataset:
    """Refuses all the faults in its folders, lists and description at once, unless `findings` is there to take them."""

    def __init__(
        self, root: StrPath, findings: Findings | None = None, *, needs_depth: bool = True, labelled: bool = True
    ) -> None:
        """Unless it is `labelled`, Label/ is never read, and dataset.yaml is optional and only gives the unit."""
        self.root = Path(root)
        if not self.root.is_dir():
            raise InputError(f"{self.root} is not a folder. Name the one that holds RGB/, Depth/ and Label/.")
        found = findings or Findings()
        self.folders: dict[str, Path] = {}
        self.colour_files = self._find("RGB", IMAGE_SUFFIXES, found)
        has_depth = any(entry.name.lower() in FOLDER_NAMES["Depth"] for entry in self.root.iterdir())
        self.depth_files = self._find_companions("Depth", NUMBER_SUFFIXES, found) if has_depth else {}
        self.label_files = self._find_companions("Label", IMAGE_SUFFIXES, found) if labelled else {}
        if needs_depth and not has_depth:
            with found.noting():
                self.require_depth()
        self.depth_unit: DepthUnit | None = None
        self.description: Description | None = None
        self.splits: dict[str, list[str]] = {}
        self._fingerprints: dict[str, str] = {}
        self._digests: dict[str, str] = {}
        self._read_texts(found, labelled)
        if findings is None:
            found.require_none()

    @cached_property
    def classes(self) -> Classes:
        assert self.description is not None
        return self.description.labels()

    def require_depth(self) -> None:
        if "Depth" not in self.folders:
            colour = self.folders.get("RGB", self.root / "RGB")
            raise InputError(
                f"{self.root} has no Depth/ folder. Add the camera's depth, or estimate it: "
                f"dformerpp estimate-depth {colour} --out {self.root / 'Depth'}"
            )

    def _find(self, role: str, suffixes: Collection[str], findings: Findings) -> dict[str, Path]:
        with findings.noting():
            if not (folder := role_folder(self.root, role)):
                raise InputError(f"{self.root} has no {role}/ folder. A dataset holds RGB/, Depth/ and Label/.")
            files, self.folders[role] = find_files(folder, suffixes, findings), folder
            return files
        return {}

    def _find_companions(self, role: str, suffixes: Collection[str], findings: Findings) -> dict[str, Path]:
        files = self._find(role, suffixes, findings)
        paired = pair(self.colour_files, files, findings)
        if self.colour_files and len(paired) < len(files):
            used = set(paired.values())
            findings.warn(
                "There is no colour image for {files}. Give the files of one frame the same name.",
                (file for file in files.values() if file not in used),
            )
        return paired

    def _read_texts(self, findings: Findings, labelled: bool) -> None:
        files = {entry.name.lower(): entry for entry in self.root.iterdir()}
        with findings.noting(path := files.get(DESCRIPTION, self.root / DESCRIPTION)):
            if labelled and not path.is_file():
                raise InputError(f"{path} is missing. Save the one that `dformerpp check` prints there, and edit it.")
            if labelled:
                self.description = read_description(path)
                self.depth_unit = self.description.depth_unit
            elif path.is_file():
                self.depth_unit = _DepthDescription.parse(read_yaml(path), path).depth_unit
        with findings.noting():
            if "Depth" in self.folders and estimated.estimator_of(self.folders["Depth"]):
                self.depth_unit = estimated.UNIT
        for split in SPLITS:
            if self.colour_files and (listed := files.get(f"{split}.txt")):
                with findings.noting(listed):
                    self.splits[split] = read_split(listed, self.colour_files)

    def overlaps(self) -> dict[tuple[str, str], list[str]]:
        """The frames that two lists both name."""
        pairs = {}
        for first, second in combinations(self.splits, 2):
            others = set(self.splits[second])
            if shared := [name for name in self.splits[first] if name in others]:
                pairs[first, second] = shared
        return pairs

    def listed_for_training(self) -> list[str]:
        """The frames of train.txt, or all of them, less any that another list names."""
        others = {*self.splits.get("val", []), *self.splits.get("test", [])}
        return [name for name in self.splits.get("train", self.colour_files) if name not in others]

    def files_of(self, name: str) -> tuple[Path, Path | None, Path | None]:
        return self.colour_files[name], self.depth_files.get(name), self.label_files.get(name)

    def note_missing_files(self, names: Sequence[str], findings: Findings) -> None:
        for role, files in ("Depth", self.depth_files), ("Label", self.label_files):
            if role in self.folders:  # a missing folder is one fault, and not one for every frame
                findings.fault(
                    f"There is no {role.lower()} file for {{files}}. "
                    "Add one of the same name, or leave the frame out of the split lists.",
                    (self.colour_files[name] for name in names if name not in files),
                )

    def require_files(self, names: Sequence[str]) -> None:
        self.note_missing_files(names, findings := Findings())
        findings.require_none()

    def read(self, name: str) -> Frame:
        label = self.label_files.get(name)
        return self.read_with(name, (str(label), self.classes.read(label)) if label else None)

    def read_with(self, name: str, labels: tuple[str, np.ndarray] | None = None) -> Frame:
        colour, depth, _ = self.files_of(name)
        return read_frame(colour, depth, depth_unit=self.depth_unit, labels=labels, needs_depth="Depth" in self.folders)

    def fingerprint(self, name: str) -> str:
        """Identifies a frame by its colour file, under any name and in any dataset."""
        if name not in self._fingerprints:
            self._fingerprints[name] = hashlib.sha256(self.colour_files[name].read_bytes()).hexdigest()[:16]
        return self._fingerprints[name]

    def hash_files(self, name: str) -> str:
        """A digest of all the files of a frame. They are read only the first time."""
        if name not in self._digests:
            colour, *companions = self.files_of(name)
            summary = hashlib.sha256(colour.read_bytes())
            self._fingerprints[name] = summary.hexdigest()[:16]
            for path in filter(None, companions):
                summary.update(path.read_bytes())
            self._digests[name] = summary.hexdigest()[:16]
        return self._digests[name]

    def digest(self, names: Sequence[str]) -> str:
        """Changes with anything that training on `names` would see."""
        classes = self.description and f"{self.classes.keys} {self.classes.names}"
        whole = hashlib.sha256(f"{self.depth_unit} {classes}".encode())
        for hashing in read_ahead(self.hash_files, sorted(names), READING_THREADS):
            whole.update(hashing.result().encode())
        return whole.hexdigest()
