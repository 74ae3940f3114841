"""Finding a frame's files in parallel folders by name, never by sort order."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from dformerpp.data.findings import Findings
from dformerpp.errors import InputError, listing

File = TypeVar("File", Path, str)
_ROLE = "rgb|colou?r|image|img|depth|label|mask|gt"
_ROLE_AFFIX = re.compile(rf"[-_. ]?(?:{_ROLE})s?$|(?<![^/])(?:{_ROLE})s?[-_. ]?(?=[^/]+$)", re.IGNORECASE)


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts frame 9 before frame 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def normal_name(name: str) -> str:
    # macOS may store an accent apart from its letter, while a typed list has them joined.
    return unicodedata.normalize("NFC", name)


def find_files(folder: Path, suffixes: Collection[str], findings: Findings | None = None) -> dict[str, Path]:
    """The files under `folder` in natural order, by their path within it less the suffix."""
    found: dict[str, Path] = {}
    clashes = []
    for path in walk(folder, suffixes):
        name = normal_name(path.rpartition(".")[0])
        if name in found:
            clashes.append(f"{found[name]} and {folder / path} are both frame {name!r}")
        found.setdefault(name, folder / path)
    if not found:
        raise InputError(f"{folder} holds no images ({', '.join(sorted(suffixes))}). Check the path.")
    if clashes:
        _refuse(f"{listing(clashes, 3, '; ')}. Keep one file for each frame.", findings)
    return {name: found[name] for name in sorted(found, key=natural_order)}


def walk(folder: Path, suffixes: Collection[str]) -> Iterator[str]:
    """The paths within `folder`, with forward slashes, of the files with those suffixes. Hidden ones are left out."""
    entered = {os.fspath(folder): {folder.resolve()}}
    for parent, folders, files in os.walk(folder, followlinks=True):
        above, targets = entered.pop(parent), {name: Path(parent, name).resolve() for name in folders}
        # A link to a folder above would list every frame again and again.
        folders[:] = sorted(name for name in folders if not _is_hidden(name) and targets[name] not in above)
        entered |= {os.path.join(parent, name): above | {targets[name]} for name in folders}  # noqa: PTH118
        inside = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        for file in sorted(files):
            if not _is_hidden(file) and file[file.rfind(".") :].lower() in suffixes:
                yield inside + file


def subfolders(folder: Path) -> list[str]:
    return sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and not _is_hidden(entry.name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def pair(names: Collection[str], files: Mapping[str, File], findings: Findings | None = None) -> dict[str, File]:
    """The file for each name that has one: of the same stem, or else as `7-depth` is for `7-color`."""
    pairs = {name: files[name] for name in names if name in files}
    spare, unclear = _by_core(name for name in files if name not in pairs), []
    for core, wanting in _by_core(name for name in names if name not in pairs).items():
        candidates = [files[name] for name in spare.get(core, [])]
        if candidates and len(candidates) + len(wanting) > 2:
            unclear.append(f"{listing(candidates)} and the frame {listing(wanting)}")
        elif candidates:
            pairs[wanting[0]] = candidates[0]
    if unclear:
        message = f"It is unclear how {listing(unclear, 3, '; ')} pair up. Give the files of one frame the same name."
        _refuse(message, findings)
    return pairs


def _refuse(message: str, findings: Findings | None) -> None:
    if findings is None:
        raise InputError(message)
    findings.fault(message)


def _by_core(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[_ROLE_AFFIX.sub("", name)].append(name)
    return groups
