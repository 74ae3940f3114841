"""A dataset folder: its frames' files, its splits and its description."""

import copy
import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np
from typing_extensions import Self

from dformerpp.data.datasets import estimated
from dformerpp.data.datasets.description import DESCRIPTION, Description, FileDescription
from dformerpp.data.datasets.layouts import find_layout
from dformerpp.data.datasets.likeness import Likeness
from dformerpp.data.datasets.pairing import pair
from dformerpp.data.datasets.patterns import Paths
from dformerpp.data.datasets.splits import SPLITS, read_split, split_of_path
from dformerpp.data.findings import Findings
from dformerpp.data.frames import Frame, read_frame
from dformerpp.data.readers.colour import read_upright
from dformerpp.data.readers.depth import DepthStorage, DepthUnit
from dformerpp.data.readers.labels import IGNORED, Classes
from dformerpp.errors import InputError
from dformerpp.files import StrPath
from dformerpp.schema import read_yaml
from dformerpp.threads import READING_THREADS, read_ahead

# Besides the dataset's own folder: where Pascal VOC and mmsegmentation keep their lists.
LIST_FOLDERS = ("ImageSets/Segmentation", "splits")


class Dataset:
    """Refuses all the faults in its folders, lists and description at once, unless `findings` is there to take them."""

    def __init__(
        self,
        root: StrPath,
        findings: Findings | None = None,
        *,
        needs_depth: bool = True,
        labelled: bool = True,
        trained_on: DepthStorage | None = None,
    ) -> None:
        """Unless it is `labelled`, labels are never read, and dataset.yaml is optional.

        `trained_on` is that of the weights for which the frames are read, and counts where dataset.yaml has no unit.
        """
        self.root, self.trained_on = Path(root), trained_on
        if not self.root.is_dir():
            raise InputError(f"{self.root} is not a folder. Name the one that holds RGB/, Depth/ and Label/.")
        found = findings or Findings()
        self.depth_unit: DepthUnit | None = None
        self.description: Description | None = None
        self.splits: dict[str, list[str]] = {}
        self._likenesses: dict[str, Likeness] = {}
        self._file_digests: dict[str, str] = {}
        self._digests: dict[str, str] = {}
        self._other_classes: Classes | None = None

        paths = self._read_description(found, labelled)
        roles = ["RGB", "Depth", "Label"] if labelled else ["RGB", "Depth"]
        self.layout = find_layout(self.root, roles, found, paths)
        for role in roles:
            if role != "Depth" and role not in self.layout.files:
                found.fault(str(self.layout.missing(role)))
        self.colour_files = self.layout.files.get("RGB", {})
        self.depth_files, self.label_files = self._paired("Depth", found), self._paired("Label", found)
        with found.noting():
            if needs_depth:
                self.require_depth()
            if any(map(estimated.estimator_of, self.layout.folders.get("Depth", []))):
                self.depth_unit = estimated.UNIT
        self._read_splits(found)
        if findings is None:
            found.require_none()

    @cached_property
    def own_classes(self) -> Classes:
        """Those of dataset.yaml."""
        assert self.description is not None
        return self.description.labels()

    @property
    def classes(self) -> Classes:
        """Those by which `read` numbers the labels."""
        return self._other_classes or self.own_classes

    def numbered_by(self, classes: Classes) -> Self:
        """This dataset with its labels as numbers of `classes`, by name. What those lack is ignored."""
        renumbered = copy.copy(self)
        renumbered._other_classes = classes
        return renumbered

    @property
    def has_depth(self) -> bool:
        return "Depth" in self.layout.files

    def require_depth(self) -> None:
        if not self.has_depth:
            colour = self.layout.folders.get("RGB", [self.root / "RGB"])[0]
            raise InputError(
                f"{self.root} has no Depth/ folder. Add the camera's depth, say under `paths` in {DESCRIPTION} where "
                f"it lies, or estimate it: dformerpp estimate-depth {colour} --out {colour.parent / 'Depth'}"
            )

    def _read_description(self, findings: Findings, labelled: bool) -> Paths | None:
        paths, path = None, _entries(self.root).get(DESCRIPTION, self.root / DESCRIPTION)
        with findings.noting(path):
            if labelled and not path.is_file():
                raise InputError(f"{path} is missing. Save the one that `dformerpp check` prints there, and edit it.")
            values = read_yaml(path) if path.is_file() else {}
            about_files = FileDescription.parse(values, path) if not labelled or values.get("paths") else None
            if about_files:  # first, so that a mistake in the classes does not hide every file
                paths, self.depth_unit = about_files.paths, about_files.depth_unit
            if labelled:
                self.description = Description.parse(values, path)
                self.depth_unit = self.description.depth_unit
        return paths

    def _paired(self, role: str, findings: Findings) -> dict[str, Path]:
        files = self.layout.files.get(role, {})
        paired = pair(self.colour_files, files, findings)
        if self.colour_files and len(paired) < len(files):
            used = set(paired.values())
            findings.warn(
                "There is no colour image for {files}. Give the files of one frame the same name.",
                (file for file in files.values() if file not in used),
            )
        return paired

    def _read_splits(self, findings: Findings) -> None:
        """From the lists. A split without one is the frames in folders of its name, unless another list has them."""
        homes = {folder.parent for folder in self.layout.folders.get("RGB", [])}
        home = homes.pop() if len(homes) == 1 else self.root  # VOC's lies two folders down
        lists = _entries(self.root)
        if not any(f"{split}.txt" in lists for split in SPLITS):
            lists = {name: file for folder in LIST_FOLDERS for name, file in _entries(home / folder).items()}
        prefix = "".join(f"{part}/" for part in home.relative_to(self.root).parts)
        spellings = {name.removeprefix(prefix): name for name in self.colour_files}
        # A list may give the colour file's whole path, of which the frame's name leaves parts out.
        spellings |= {
            file.relative_to(self.root).with_suffix("").as_posix(): name for name, file in self._files_under_root()
        }
        spellings |= {name: name for name in self.colour_files}
        for split in SPLITS:
            if self.colour_files and (listed := lists.get(f"{split}.txt")):
                with findings.noting(listed):
                    self.splits[split] = list(dict.fromkeys(spellings[each] for each in read_split(listed, spellings)))
        named = {name for names in self.splits.values() for name in names}
        in_folders: dict[str | None, list[str]] = {}
        for name in self.colour_files:
            if name not in named:
                in_folders.setdefault(split_of_path(name), []).append(name)
        if "train" in in_folders:
            in_folders["train"] += in_folders.get(None, [])
        self.splits = {
            split: self.splits.get(split, in_folders.get(split, []))
            for split in SPLITS
            if split in self.splits or split in in_folders
        }

    def _files_under_root(self) -> Iterable[tuple[str, Path]]:
        if len(self.layout.folders.get("RGB", [])) == 1 and self.layout.folders["RGB"][0].parent == self.root:
            return ()  # with one colour folder at the top, a frame's name already ends its path
        return ((name, file) for name, file in self.colour_files.items() if file.is_relative_to(self.root))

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
        if "train" in self.splits:
            return [name for name in self.splits["train"] if name not in others]
        return [name for name in self.colour_files if name not in others and split_of_path(name) != "test"]

    def listed_for_validation(self) -> list[str]:
        """The frames of val.txt, less the test frames, which must not pick the weights."""
        test = set(self.splits.get("test", []))
        return [name for name in self.splits.get("val", []) if name not in test]

    def files_of(self, name: str) -> tuple[Path, Path | None, Path | None]:
        return self.colour_files[name], self.depth_files.get(name), self.label_files.get(name)

    def note_missing_files(self, names: Sequence[str], findings: Findings) -> None:
        for role, files in ("Depth", self.depth_files), ("Label", self.label_files):
            if self.layout.files.get(role):  # a missing folder is one fault, and not one for every frame
                findings.fault(
                    f"There is no {role.lower()} file for {{files}}. "
                    "Add one of the same name or within 20 ms of its timestamp, or leave it out of the split lists.",
                    (self.colour_files[name] for name in names if name not in files),
                )

    def require_files(self, names: Sequence[str]) -> None:
        findings = Findings()
        self.note_missing_files(names, findings)
        findings.require_none()

    def read(self, name: str) -> Frame:
        label = self.label_files.get(name)
        return self.read_with(name, (str(label), self._read_labels(label)) if label else None)

    def _read_labels(self, path: Path) -> np.ndarray:
        numbers = self.own_classes.read(path)
        if self._other_classes is None:
            return numbers
        matches = self.own_classes.matches(self._other_classes)
        table = np.full(len(self.own_classes.names) + 1, IGNORED, np.int16)  # IGNORED itself picks the last entry
        table[list(matches)] = list(matches.values())
        return table[numbers]

    def read_with(self, name: str, labels: tuple[str, np.ndarray] | None = None) -> Frame:
        colour, depth, _ = self.files_of(name)
        unit, trained_on = self.depth_unit, self.trained_on
        return read_frame(
            colour, depth, depth_unit=unit, labels=labels, needs_depth=self.has_depth, trained_on=trained_on
        )

    def likeness(self, name: str, rgb: np.ndarray | None = None) -> Likeness:
        """`rgb` saves reading the frame's colour image again."""
        if name not in self._likenesses:
            self._likenesses[name] = Likeness.of(read_upright(self.colour_files[name]) if rgb is None else rgb)
        return self._likenesses[name]

    def fingerprints(self, name: str, rgb: np.ndarray | None = None) -> tuple[str, str]:
        """The hashes of a frame's colour file and of its pixels. Either finds it again under any name.

        The file's is all that formats 1 and 2 hold, and stays the same where two JPEG decoders round differently.
        """
        if name not in self._file_digests:
            self._file_digests[name] = hashlib.sha256(self.colour_files[name].read_bytes()).hexdigest()[:16]
        return self._file_digests[name], self.likeness(name, rgb).digest

    def frames_matching(self, names: Sequence[str], fingerprints: Iterable[str]) -> list[str]:
        """Those of `names` that have one of the `fingerprints`."""
        if not (known := set(fingerprints)):
            return []
        readings = read_ahead(self.fingerprints, names, READING_THREADS)
        return [name for name, reading in zip(names, readings, strict=True) if known.intersection(reading.result())]

    def hash_files(self, name: str) -> str:
        """A digest of all the files of a frame. They are read only the first time."""
        if name not in self._digests:
            colour, *companions = self.files_of(name)
            summary = hashlib.sha256(colour.read_bytes())
            self._file_digests[name] = summary.hexdigest()[:16]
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


def _entries(folder: Path) -> dict[str, Path]:
    return {entry.name.lower(): entry for entry in folder.iterdir()} if folder.is_dir() else {}
