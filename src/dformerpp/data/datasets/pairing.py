"""Finding a frame's files in parallel folders by name, never by sort order."""

import os
import re
import unicodedata
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import TypeVar

from dformerpp.data.findings import Findings
from dformerpp.data.readers.images import LESSER_SUFFIXES, format_advice
from dformerpp.errors import InputError, listing

File = TypeVar("File", Path, str)
ROLE_WORDS = {"RGB": "rgb|colou?r|image|img", "Depth": "depth", "Label": "label|mask|gt"}
_ROLE = "|".join(ROLE_WORDS.values())
# ZED calls its colour image left000001. In left_000001, the word names one of two cameras and is part of the name.
_ROLE_AFFIX = re.compile(rf"[-_. ]?({_ROLE})s?$|(?<![^/])({_ROLE}|left(?=\d+$))s?[-_. ]?(?=[^/]+$)", re.IGNORECASE)
# Seconds with a fraction, as in TUM's recordings, or nanoseconds, as ROS counts. Other numbers may be any number.
_TIMESTAMP = re.compile(r"(.*?)(?<!\d)(1\d{9}\.\d{2,9}|1\d{18})")
MOST_SECONDS_APART = 0.02


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts frame 9 before frame 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def normal_name(name: str) -> str:
    if re.search("[\udc80-\udcff]", name):  # a file name that is not UTF-8, as old archives and FAT volumes have
        name = os.fsencode(name).decode("latin-1")
    # macOS may store an accent apart from its letter, while a typed list has them joined.
    return unicodedata.normalize("NFC", name)


def find_files(folder: Path, suffixes: Collection[str], findings: Findings | None = None) -> dict[str, Path]:
    """The files under `folder` in natural order, by their path within it less the suffix."""
    named = [(path.rpartition(".")[0], folder / path) for path in walk(folder, suffixes)]
    if not named:
        raise no_images(folder)
    return by_name(named, findings)


def no_images(folder: Path) -> InputError:
    others = Counter(path.suffix for path in islice(folder.rglob("*.*"), 1000) if path.is_file() and path.suffix)
    advice = format_advice(others.most_common(1)[0][0]) if others else "Check the path."
    return InputError(f"{folder} holds no images. {advice}")


def by_name(named: Iterable[tuple[str, Path]], findings: Findings | None = None) -> dict[str, Path]:
    """One file for each frame, in natural order."""
    found: dict[str, Path] = {}
    clashes = []
    for name, path in sorted(named, key=lambda each: each[1].suffix.lower() in LESSER_SUFFIXES):
        first = found.setdefault(name := normal_name(name), path)
        if first != path and (first.suffix.lower() in LESSER_SUFFIXES) == (path.suffix.lower() in LESSER_SUFFIXES):
            clashes.append(f"{first} and {path} are both frame {name!r}")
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
    """The file for each name that has one: of the same stem, as `7-depth` is for `7-color`, or of the same moment."""
    pairs = {name: files[name] for name in names if name in files}
    spare = _by_core(name for name in files if name not in pairs)
    wanting, unclear = _by_core(name for name in names if name not in pairs), []
    matches = {core: core for core in wanting.keys() & spare.keys()}
    matches |= _nearest_in_time(wanting.keys() - matches.keys(), spare.keys() - matches.keys())
    for core, frames in wanting.items():
        candidates = [files[name] for name in spare[matches[core]]] if core in matches else []
        if candidates and len(candidates) + len(frames) > 2:
            unclear.append(f"{listing(candidates)} and the frame {listing(frames)}")
        elif candidates:
            pairs[frames[0]] = candidates[0]
    if unclear:
        message = f"It is unclear how {listing(unclear, 3, '; ')} pair up. Give the files of one frame the same name."
        _refuse(message, findings)
    return pairs


def _nearest_in_time(names: Iterable[str], others: Iterable[str]) -> dict[str, str]:
    """Pairs timestamps, closest first, and each at most once."""
    moments, candidates = sorted(filter(None, map(_moment, others))), []
    for prefix, seconds, name in filter(None, map(_moment, names)):
        position = bisect(moments, (prefix, seconds, ""))
        for other_prefix, other_seconds, other in moments[max(position - 1, 0) : position + 1]:
            if other_prefix == prefix and (apart := abs(other_seconds - seconds)) <= MOST_SECONDS_APART:
                candidates.append((apart, name, other))
    pairs, taken = dict[str, str](), set()
    for _, name, other in sorted(candidates):
        if name not in pairs and other not in taken:
            pairs[name] = other
            taken.add(other)
    return pairs


def _moment(name: str) -> tuple[str, float, str] | None:
    if not (found := _TIMESTAMP.fullmatch(name)):
        return None
    return found[1], float(found[2]) if "." in found[2] else int(found[2]) / 1e9, name


def _refuse(message: str, findings: Findings | None) -> None:
    if findings is None:
        raise InputError(message)
    findings.fault(message)


def core_of(name: str) -> str:
    """A file's name without the word for its role."""
    return _ROLE_AFFIX.sub("", name)


def role_in(name: str) -> str | None:
    """The role that a word at either end of a file's name stands for. `img_7_depth` is depth."""
    words = [last or first for last, first in _ROLE_AFFIX.findall(name)]
    roles = [role for word in words for role, known in ROLE_WORDS.items() if re.fullmatch(known, word, re.IGNORECASE)]
    return next((role for role in reversed(roles) if role != "RGB"), "RGB" if words else None)


def _by_core(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[core_of(name)].append(name)
    return groups
