"""The NYU and SUN folders that the authors distribute ready-made."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from dformerpp.data.datasets.layouts import role_folder
from dformerpp.data.readers.depth import read_depth
from dformerpp.preparation.downloads import Benchmark, SourceFrame, find, numbered, read_lines, require


def authors_folder(source: Path) -> Path | None:
    listed = find(source, "train.txt")
    return listed.parent if listed and (listed.parent / "RGB").is_dir() else None


def read_authors(root: Path, classes: Sequence[str], counts: Mapping[str, int], integer_unit: str) -> Benchmark:
    """Their 8-bit depth is already in their grey encoding. `integer_unit` is that of 16-bit depth."""
    depth, *lists = require(root, dict.fromkeys(["Depth", "train.txt", "test.txt"], "in the authors' archive"))
    labels = role_folder(root, "Label") or root / "Label"
    suffix = ".png" if next(depth.glob("*.png"), None) else ".npy"
    frames = [
        SourceFrame(name, listed.stem, root / "RGB" / f"{name}.jpg", depth / f"{name}{suffix}", labels / f"{name}.png")
        for listed in lists
        for name in dict.fromkeys(PurePosixPath(line).stem for line in read_lines(listed))
    ]
    first = next(iter(sorted(depth.glob(f"[!.]*{suffix}"))), None)
    unit = _unit_of(read_depth(first).dtype, integer_unit) if first else "m"
    return Benchmark({"depth_unit": unit, **numbered(classes)}, frames, counts)


def _unit_of(stored: np.dtype, integer_unit: str) -> str:
    if stored.kind == "f":
        return "m"
    return "relative" if stored.itemsize == 1 else integer_unit
