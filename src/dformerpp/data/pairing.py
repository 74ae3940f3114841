"""Finding a frame's files in parallel folders by name, never by sort order."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from dformerpp.errors import InputError, listing

_ROLE = "rgb|colou?r|image|img|depth|label|mask|gt"
_ROLE_AFFIX = re.compile(rf"[-_. ]?(?:{_ROLE})s?$|(?<![^/])(?:{_ROLE})s?[-_. ]?(?=[^/]+$)", re.IGNORECASE)


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts frame 9 before frame 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def normal_name(name: str) -> str:
    # macOS may store an accent apart from its letter, while a typed list has them joined.
    return unicodedata.normalize("NFC", name)


def find_files(folder: Path, suffixes: Collection[str]) -> dict[str, Path]:
    """The files under `folder` in natural order, by their path within it less the suffix."""
    found: dict[str, Path] = {}
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        inside = Path(parent).relative_to(folder)
        for file in files:
            path = Path(parent, file)
            if file.startswith(".") or path.suffix.lower() not in suffixes:
                continue
            name = normal_name((inside / path.stem).as_posix())
            if name in found:
                raise InputError(f"{found[name]} and {path} are both frame {name!r}. Move one of them away.")
            found[name] = path
    if not found:
        raise InputError(f"{folder} holds no images ({', '.join(sorted(suffixes))}). Check the path.")
    return {name: found[name] for name in sorted(found, key=natural_order)}


def pair(names: Collection[str], files: dict[str, Path]) -> dict[str, Path]:
    """The file for each name that has one: of the same stem, or else as `7-depth` is for `7-color`."""
    pairs = {name: files[name] for name in names if name in files}
    spare = _by_core(name for name in files if name not in pairs)
    for core, wanting in _by_core(name for name in names if name not in pairs).items():
        candidates = [files[name] for name in spare.get(core, [])]
        if candidates and len(candidates) + len(wanting) > 2:
            raise InputError(
                f"It is unclear how {listing(candidates)} and the frame {listing(wanting)} pair up. "
                "Give the files of one frame the same name."
            )
        if candidates:
            pairs[wanting[0]] = candidates[0]
    return pairs


def _by_core(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[_ROLE_AFFIX.sub("", name)].append(name)
    return groups
