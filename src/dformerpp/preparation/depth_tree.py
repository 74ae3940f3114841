"""Giving each annotated image its own depth file, in whatever folders the two lie."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dformerpp.data.datasets.layouts import find_layout, role_folder, role_of_folder
from dformerpp.data.datasets.likeness import Likeness
from dformerpp.data.datasets.pairing import core_of, find_files, normal_name, pair, subfolders, walk
from dformerpp.data.datasets.splits import SPLIT_WORDS
from dformerpp.data.findings import Findings
from dformerpp.data.readers.colour import read_upright
from dformerpp.data.readers.images import IMAGE_SUFFIXES, NUMBER_SUFFIXES
from dformerpp.errors import InputError
from dformerpp.files import absolute

Scene = tuple[str, ...]
"""The folders on the way to a file that tell its frame from others of the same name."""
SAME_PICTURE = 0.995
ROBOFLOW_ENDING = re.compile(r"(?:_(?:jpe?g|png|bmp|tiff?|webp)\.rf\.[0-9a-z]{16,})+$", re.IGNORECASE)
LABEL_STUDIO_START = re.compile(r"^(?:\d+__)?[0-9a-f]{8}-|^\d+__")


def _scene(folders: Iterable[str]) -> Scene:
    return tuple(SPLIT_WORDS.get(name.lower(), normal_name(name)) for name in folders if not role_of_folder(name))


@dataclass(frozen=True)
class DepthTree:
    root: Path
    folders: list[Path]
    """Those that hold nothing but depth: `root`, or one in each clip."""
    files: dict[str, Path]
    source: Path

    @classmethod
    def find(cls, source: Path, given: Path | None) -> "DepthTree":
        source = absolute(source if source.is_dir() else source.parent)
        if given and not given.is_dir():
            raise InputError(f"{given} is not a folder. Name the one that holds the depth images.")
        root = given or role_folder(source, "Depth") or role_folder(source.resolve().parent, "Depth")
        if root and absolute(root) != source:
            return cls(root, [root], _without_other_roles(find_files(root, NUMBER_SUFFIXES)), source)
        findings = Findings()
        layout = find_layout(source, ["RGB", "Depth"], findings)
        if "Depth" in layout.files:
            findings.require_none()
            return cls(source, layout.folders.get("Depth", []), layout.files["Depth"], source)
        raise InputError(f"There is no folder called depth in or beside {source}. Name yours with --depth.")

    def others(self, folder: Path) -> list[Path]:
        """The pictures under `folder` that are not depth."""
        resolved = cache(Path.resolve)
        depth = {(resolved(file.parent), file.name) for file in self.files.values()}
        pictures = (folder / path for path in walk(folder, IMAGE_SUFFIXES))
        return [path for path in pictures if (resolved(path.parent), path.name) not in depth]

    def match(self, images: Collection[Path]) -> dict[Path, Path]:
        """The depth of each of the absolute `images` that has its own beyond doubt."""
        scenes: dict[Scene, dict[str, Path]] = defaultdict(dict)
        for name, file in self.files.items():
            *folders, stem = name.split("/")
            scenes[_scene(folders)][stem] = file
        anywhere = {} if self._has_other_scenes(scenes) else _by_unique_stem(scenes)

        claims: dict[Path, dict[Path, bool]] = defaultdict(dict)
        for scene, seeking in self._images_by_scene([*images, *self._unannotated(images)], scenes).items():
            candidates = anywhere if scene is None else scenes[scene]
            paired = _paired({normal_name(image.stem) for image in seeking}, candidates)
            for image, is_its_scene in seeking.items():
                if depth := paired.get(normal_name(image.stem)):
                    claims[depth][image] = is_its_scene
        return {image: depth for depth, rivals in claims.items() for image in _owners(rivals, images)}

    def _images_by_scene(
        self, images: Iterable[Path], scenes: Collection[Scene]
    ) -> dict[Scene | None, dict[Path, bool]]:
        """The one scene of depth in which each image may look, and whether that is the image's very own.

        It is the scene that matches the longest end of the image's folders. None stands for any scene.
        """
        with_subscenes = {scene[:length] for scene in scenes for length in range(len(scene))}
        own_scene = cache(self._own_scene)
        by_scene: dict[Scene | None, dict[Path, bool]] = defaultdict(dict)
        for image in dict.fromkeys(images):
            own, whole = own_scene(image.parent), _scene(image.parent.parts)
            found = next((whole[start:] for start in range(len(whole) + 1) if whole[start:] in scenes), None)
            if found is None and not own:
                by_scene[None][image] = False
            # Where the depth is divided into scenes, what lies above them belongs to none.
            elif found is not None and (len(found) >= len(own) or found not in with_subscenes):
                by_scene[found][image] = len(found) >= len(own)
        return by_scene

    def _colour_root(self, folder: Path) -> Path | None:
        """The nearest folder called `rgb` or the like, if it is of the same recording as the depth."""
        found = next((each for each in (folder, *folder.parents) if role_of_folder(each.name) == "RGB"), None)
        return found if found and not absolute(self.root).is_relative_to(found) else None

    def _own_scene(self, folder: Path) -> Scene:
        """What tells `folder` from the other folders of colour. A split's name does not."""
        tops = [top for top in (self._colour_root(folder), self.source) if top and folder.is_relative_to(top)]
        parts = max((folder.relative_to(top).parts for top in tops), key=len, default=())
        return tuple(name for name in _scene(parts) if name not in SPLIT_WORDS)

    def _unannotated(self, images: Iterable[Path]) -> list[Path]:
        """The depth of a name may belong to an image of that name that nobody has annotated."""
        roots = {self._colour_root(folder) for folder in {image.parent for image in images}}
        if self.root != self.source:
            beside = absolute(self.root).parent
            roots |= {beside / name for name in subfolders(beside) if role_of_folder(name) == "RGB"}
        top = [path for path in self.source.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES]
        depth = {absolute(file) for file in self.files.values()}
        under_roots = (root / path for root in roots if root for path in walk(root, IMAGE_SUFFIXES))
        return [path for path in (*top, *under_roots) if path not in depth]

    def _has_other_scenes(self, scenes: Iterable[Scene]) -> bool:
        """Whether the source is one scene among several, of which the depth has others."""
        siblings = set(_scene(subfolders(self.source.parent)))
        return any(siblings.intersection(scene) for scene in scenes)


def _without_other_roles(files: dict[str, Path]) -> dict[str, Path]:
    """The folder that was named may hold whole clips, with their colour and masks."""
    roles = {name: set(map(role_of_folder, name.split("/")[:-1])) for name in files}
    present = set().union(*roles.values())
    if "Depth" in present and present & {"RGB", "Label"}:
        return {name: file for name, file in files.items() if "Depth" in roles[name]}
    return files


def _by_unique_stem(scenes: dict[Scene, dict[str, Path]]) -> dict[str, Path]:
    found = defaultdict(list)
    for files in scenes.values():
        for stem, file in files.items():
            found[stem].append(file)
    return {stem: files[0] for stem, files in found.items() if len(files) == 1}


def _paired(stems: Collection[str], files: dict[str, Path]) -> dict[str, Path]:
    """As in a dataset, or else by the name that an image had before an annotation tool changed it."""
    paired = {stem: files[stem] for stem in stems if stem in files}
    if len(paired) == len(stems):
        return paired
    originals = {stem: stem if stem in files else original_name(stem) for stem in stems}
    # Roboflow also writes a dash for every dot.
    dashed = {stem.replace(".", "-"): file for stem, file in files.items()}
    found = pair(set(originals.values()), files, Findings())
    return {stem: file for stem, name in originals.items() if (file := found.get(name) or dashed.get(name))}


def original_name(stem: str) -> str:
    return LABEL_STUDIO_START.sub("", ROBOFLOW_ENDING.sub("", stem))


def _owners(rivals: dict[Path, bool], annotated: Collection[Path]) -> list[Path]:
    """The annotated images that one depth file belongs to. Of the `rivals` for it, those in its very scene go first."""
    ours = [image for image in rivals if image in annotated]
    # People annotate copies of their pictures, so the original is no rival.
    others = [image for image in rivals if image not in annotated and not any(_is_copy(image, each) for each in ours)]
    best = [image for image in (*ours, *others) if rivals[image]] or [*ours, *others]
    frames = {(_frame_folder(image), core_of(ROBOFLOW_ENDING.sub("", image.stem))) for image in best}
    return [image for image in best if image in annotated] if len(frames) == 1 else []


def _is_copy(original: Path, image: Path) -> bool:
    if not image.is_file():  # it is inside its annotation
        return False
    if ROBOFLOW_ENDING.search(image.stem) and original_name(image.stem) == original.stem.replace(".", "-"):
        return True  # perhaps a flipped one, which is sorted out later
    first, second = (Likeness.of(read_upright(path)) for path in (original, image))
    return first.digest == second.digest or bool(first.thumbnail.astype(float) @ second.thumbnail > SAME_PICTURE)


def _frame_folder(image: Path) -> Scene:
    scene = _scene(image.parent.parts)
    # Roboflow's copies are sorted into splits, and are told apart later, by their pixels.
    return tuple(name for name in scene if name not in SPLIT_WORDS) if ROBOFLOW_ENDING.search(image.stem) else scene
