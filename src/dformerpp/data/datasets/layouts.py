"""Finding the files of colour, depth and labels in the layouts in which datasets are published."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from dformerpp.data.datasets.pairing import by_name, core_of, no_images, role_in, subfolders, walk
from dformerpp.data.datasets.patterns import Paths
from dformerpp.data.findings import Findings
from dformerpp.data.readers.images import IMAGE_SUFFIXES, NUMBER_SUFFIXES
from dformerpp.errors import InputError, listing

# Each role's folder names, in ranks. The first rank that is there counts: Pascal VOC's Annotations/ holds boxes.
FOLDER_NAMES = {
    "RGB": (("rgb", "images", "image", "color", "colour"), ("jpegimages", "img_dir", "img", "imgs"), ("left",)),
    "Depth": (("depth", "depths"), ("depth_dir", "depthimages", "depth_images", "depth_maps")),
    "Label": (
        ("label", "labels", "mask", "masks"),
        ("segmentationclasspng",),
        ("segmentationclass",),
        ("annotations", "ann_dir", "gt"),
    ),
}
SUFFIXES = {"RGB": IMAGE_SUFFIXES, "Depth": NUMBER_SUFFIXES, "Label": IMAGE_SUFFIXES}
_ROLES = {name: role for role, ranks in FOLDER_NAMES.items() for rank in ranks for name in rank}
DEEPEST_CLIP = 4
CONTACT_SHEET = "-contact-sheet.jpg"


@dataclass
class Layout:
    root: Path
    files: dict[str, dict[str, Path]] = field(default_factory=dict)
    """For each role that has a place, its files by their names."""
    folders: dict[str, list[Path]] = field(default_factory=dict)
    """The folders that hold nothing but the files of a role."""

    def missing(self, role: str) -> InputError:
        seen = [f"{name}/" for name in subfolders(self.root)]
        return InputError(
            f"{self.root} has no {role}/ folder. It holds {listing(seen, 12) or 'no folders'}. A dataset holds RGB/, "
            "Depth/ and Label/, or says in dataset.yaml where its files lie, as in: "
            'paths: {rgb: "*/left/*.jpg", depth: "*/z/*.png", label: "*/truth/*.png"}'
        )


def role_of_folder(name: str) -> str | None:
    return _ROLES.get(name.lower())


def role_folder(root: Path, role: str) -> Path | None:
    """The folder in `root` that holds the files of a role, under any of its usual names."""
    names = subfolders(root)
    for rank in FOLDER_NAMES[role]:
        found = [root / name for name in names if name.lower() in rank]
        if len(found) > 1:
            raise InputError(f"{listing(found)} could each be the {role}/ folder. Rename all but one.")
        if found:
            return found[0]
    return None


def find_layout(root: Path, roles: list[str], findings: Findings, paths: Paths | None = None) -> Layout:
    """By `paths`, else by folders named for the roles, in `root` or in each clip, else by words in the files' names."""
    if paths:
        return _by_patterns(root, roles, findings, paths)
    clips = list(_clips(root, DEEPEST_CLIP))
    if len(clips) == 1 and not any(role_folder(clips[0], role) for role in ("Depth", "Label")):
        mixed = _by_words(root, roles, Findings())  # as in images/7-color.png beside images/7-depth.png
        if "Depth" in mixed.files:
            clips = []
    return _by_folders(root, roles, findings, clips) if clips else _by_words(root, roles, findings)


def _clips(folder: Path, levels: int) -> Iterator[Path]:
    """The folders that hold a colour folder."""
    names = subfolders(folder)
    # One called `left` or `images` that has colour and depth folders of its own is a clip, whatever its name.
    colour = [name for name in names if role_of_folder(name) == "RGB"]
    clips = [name for name in colour if {"RGB", "Depth"} <= set(map(role_of_folder, subfolders(folder / name)))]
    if len(clips) < len(colour):
        yield folder
    elif levels:
        for name in names:
            if name in clips or not role_of_folder(name):
                yield from _clips(folder / name, levels - 1)


def _by_folders(root: Path, roles: list[str], findings: Findings, clips: list[Path]) -> Layout:
    layout = Layout(root)
    for role in roles:
        try:
            if folders := [folder for clip in clips if (folder := role_folder(clip, role))]:
                layout.files[role], layout.folders[role] = by_name(_files_in(root, folders, role), findings), folders
        except InputError as error:
            findings.fault(str(error))
            layout.files[role] = {}  # so that it is not called missing as well
    return layout


def _files_in(root: Path, folders: list[Path], role: str) -> list[tuple[str, Path]]:
    """A frame's name is its path without the role's folder and the suffix."""
    named = []
    for folder in folders:
        clip = "".join(f"{part}/" for part in folder.parent.relative_to(root).parts)
        named += [(clip + path.rpartition(".")[0], folder / path) for path in walk(folder, SUFFIXES[role])]
    if not named:
        raise no_images(folders[0])
    return named


def _by_words(root: Path, roles: list[str], findings: Findings) -> Layout:
    named: dict[str | None, list[tuple[str, Path]]] = {}
    for path in walk(root, NUMBER_SUFFIXES):
        name = path.rpartition(".")[0]
        if not path.endswith(CONTACT_SHEET):
            named.setdefault(role_in(name), []).append((name, root / path))
    # Colour often has the bare name, as 7.jpg beside 7-depth.png.
    lacking = {core_of(name) for name, _ in named.get("Depth", [])} - {core_of(n) for n, _ in named.get("RGB", [])}
    named["RGB"] = named.get("RGB", []) + [(name, path) for name, path in named.get(None, []) if name in lacking]
    usable = {
        role: [each for each in named.get(role, []) if each[1].suffix.lower() in SUFFIXES[role]] for role in roles
    }
    return Layout(root, {role: by_name(files, findings) for role, files in usable.items() if files})


def _by_patterns(root: Path, roles: list[str], findings: Findings, paths: Paths) -> Layout:
    patterns, layout = paths.patterns(), Layout(root)
    named = {role: list(each.find(root, SUFFIXES[role], patterns["RGB"].fields)) for role, each in patterns.items()}
    # `*.png` also matches what `*_depth.png` does. A file goes to the pattern that leaves least to its wildcards.
    shortest: dict[Path, int] = {}
    for name, path in chain(*named.values()):
        shortest[path] = min(len(name), shortest.get(path, len(name)))
    for role in (role for role in roles if role in named):
        files = [(name, path) for name, path in named[role] if len(name) == shortest[path]]
        layout.files[role] = by_name((each for each in files if not each[1].name.endswith(CONTACT_SHEET)), findings)
        if not files:
            findings.fault(
                f"No file in {root} matches the {role.lower()} pattern in dataset.yaml. Correct it: it starts from "
                f"that folder, which holds {listing(islice(walk(root, NUMBER_SUFFIXES), 3)) or 'no images'}."
            )
    return layout
