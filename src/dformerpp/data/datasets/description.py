"""dataset.yaml, and what it says about the depth files beneath it."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from dformerpp.data.datasets import estimated
from dformerpp.data.datasets.patterns import Paths
from dformerpp.data.readers.depth import DepthUnit, UnitField
from dformerpp.data.readers.images import ImageSource
from dformerpp.data.readers.labels import Classes
from dformerpp.files import absolute
from dformerpp.schema import Schema, read_yaml

DESCRIPTION = "dataset.yaml"


class Description(Classes):
    """The content of dataset.yaml."""

    depth_unit: UnitField | None = None
    paths: Paths | None = None

    def labels(self) -> Classes:
        return Classes(classes=self.classes, ignore=self.ignore)


class FileDescription(Schema):
    """The part of it that is about the files, which holds whether or not they have labels."""

    depth_unit: UnitField | None = None
    paths: Paths | None = None
    classes: Any = None
    ignore: Any = None


def read_description(path: Path) -> Description:
    return Description.parse(read_yaml(path), path)


def declared_unit(depth: ImageSource | None) -> DepthUnit | None:
    """The unit of a depth file or folder, if it is one of our estimates or the nearest dataset.yaml gives one."""
    if not isinstance(depth, str | os.PathLike):
        return None
    path = absolute(depth)
    for folder in path, *path.parents:
        if os.access(folder / estimated.RECORD, os.R_OK):
            return estimated.UNIT
        if os.access(file := folder / DESCRIPTION, os.R_OK):
            status = file.stat()
            return _unit_in(file, status.st_mtime_ns, status.st_size)
    return None


@lru_cache(16)
def _unit_in(file: Path, *_version: int) -> DepthUnit | None:
    """Other tools write files of that name too, so nothing else in it is judged."""
    if b"depth_unit" not in file.read_bytes().replace(b"\0", b""):  # in UTF-16, every other byte is zero
        return None
    return FileDescription.parse({"depth_unit": read_yaml(file).get("depth_unit")}, file).depth_unit
