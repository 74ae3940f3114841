"""Which frames belong to which split, by lists or by folders."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from dformerpp.data.datasets.pairing import normal_name
from dformerpp.data.readers.images import IMAGE_SUFFIXES
from dformerpp.errors import InputError, listing
from dformerpp.threads import Item

SPLITS = ("train", "val", "test")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
LONGEST_LINE = 4096
_IMAGE_SUFFIX = re.compile(rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?=[\s,;\"'])", re.IGNORECASE)
_HEADER = re.compile(r"(?:[\s,;\"_]*(?:file|name|frame|image|rgb|colou?r|depth|label|mask|path|stem|id)s?)+\W*", re.I)


def read_split(path: Path, frames: Collection[str]) -> list[str]:
    """The frames that a list names, each once. A line is a name or a path, perhaps with more columns."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    names, strays = [], []
    for number, line in enumerate(text.splitlines(), 1):
        if name := _frame_named(line, frames):
            names.append(name)
        elif not names and _HEADER.fullmatch(line):
            continue
        elif line.strip(' \t,;"\x1a\xa0') and not line.lstrip().startswith(("#", "```")):
            strays.append(f"line {number} ({line.strip()[:80]!r})")
    if strays:
        raise InputError(
            f"{path} names frames that have no colour image: {listing(strays)}. Correct or remove those lines."
        )
    return list(dict.fromkeys(names))


def _frame_named(line: str, frames: Collection[str]) -> str | None:
    # Names may hold spaces and commas. So the first column ends at a tab or after an image's suffix, and
    # where there is neither, it is the longest start of the line that names a frame.
    line = normal_name(line[:LONGEST_LINE]).strip().replace("\\", "/").split("\t")[0]
    if suffix := _IMAGE_SUFFIX.search(line):
        line = line[: suffix.end()]
    columns = [line[: gap.start()].strip("\"'") for gap in re.finditer(r"[\s,;]+|$", line)]
    found = [(column, name) for column in columns if (name := _path_named(column, frames))]
    # A longer column counts only if it continues the same name, and does not run on into another path.
    same_name = [name for column, name in found if "/" not in column[len(found[0][0]) :]]
    return same_name[-1] if found else None


def _path_named(path: str, frames: Collection[str]) -> str | None:
    parts = path.split("/")
    for start in range(len(parts)):
        tail = "/".join(parts[start:])
        for name in tail, re.sub(r"\.[A-Za-z]{3,4}$", "", tail):
            if name in frames:
                return name
    return None


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """Up to `count` of `items`, spread over them all."""
    count = min(count, len(items))
    return [items[(2 * number + 1) * len(items) // (2 * count)] for number in range(count)]


def split_of_path(name: str) -> str | None:
    """The split that a folder in a frame's name stands for."""
    return next((SPLIT_WORDS[part] for part in name.lower().split("/")[:-1] if part in SPLIT_WORDS), None)
