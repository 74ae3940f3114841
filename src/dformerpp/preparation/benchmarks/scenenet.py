"""SceneNet RGB-D, for synthetic pretraining."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dformerpp.console import log
from dformerpp.data.datasets.splits import evenly
from dformerpp.data.readers.depth import read_depth
from dformerpp.data.readers.labels import read_mask
from dformerpp.errors import InputError
from dformerpp.preparation.downloads import (
    Benchmark,
    ComputedImage,
    SourceFrame,
    find,
    numbered,
    reporting_bad_download,
    require,
)
from dformerpp.protobuf import read_fields

CLASSES = "bed books ceiling chair floor furniture objects picture sofa table tv wall window".split()  # noqa: SIM905
# Neighbouring views are nearly the same. These many of each trajectory are the usual subset.
VIEWS = {"train": 3, "val": 6}
TABLE = {"write_class13_nyuv2_labels.py": "https://github.com/jmccormac/pySceneNetRGBD; it is read, and never run"}
FIELDS_OF_VIEW = (45, 60)
# Field numbers in the protobuf files, whose schema is not installable.
TRAJECTORIES = 1
INSTANCES, TRAJECTORY_VIEWS, RENDER_PATH = 2, 3, 4
INSTANCE_ID, WORDNET_ID, INSTANCE_TYPE, BACKGROUND = 1, 2, 4, 1
FRAME_NUMBER = 1


def read(source: Path, *, every_view: bool = False) -> Benchmark:
    (table,) = require(source, TABLE)
    class_of = {
        key.encode(): int(value) for key, value in re.findall(r"(\d{8})['\"]\s*:\s*(\d+)", table.read_text("utf-8"))
    }
    frames, absent = [], 0
    for split, views in VIEWS.items():
        top = find(source, split)
        for file in sorted(source.glob(pattern := f"scenenet_rgbd_{split}*.pb")) + sorted(source.glob(f"*/{pattern}")):
            with reporting_bad_download(file, table):
                for trajectory in map(read_fields, read_fields(file.read_bytes())[TRAJECTORIES]):
                    path = trajectory[RENDER_PATH][0].decode()
                    if top and re.fullmatch(r"\d+/\d+", path) and (top / path).is_dir():
                        count = len(trajectory[TRAJECTORY_VIEWS]) if every_view else views
                        frames += _frames(trajectory, top, path, count, class_of)
                    else:
                        absent += 1
    if not frames:
        raise InputError(f"{source} needs train/ or val/, and scenenet_rgbd_*.pb for it. Download and unpack both.")
    if absent:
        log.warning(f"{absent} trajectories have not been downloaded, and are left out.")
    return Benchmark({"depth_unit": "mm", **numbered(CLASSES)}, frames, {})


def _frames(
    trajectory: Mapping[int, list[Any]], top: Path, path: str, count: int, class_of: Mapping[bytes, int]
) -> list[SourceFrame]:
    classes = {
        each[INSTANCE_ID][0]: class_of[each[WORDNET_ID][0]]
        for each in map(read_fields, trajectory[INSTANCES])
        if each[INSTANCE_TYPE] != [BACKGROUND] and each[WORDNET_ID]
    }
    folder = top / path
    return [
        SourceFrame(
            f"{top.name}/{path}/{number}",
            top.name,
            folder / f"photo/{number}.jpg",
            ComputedImage(_along_the_axis, folder / f"depth/{number}.png"),
            ComputedImage(_labels, folder / f"instance/{number}.png", classes),
        )
        for view in evenly(trajectory[TRAJECTORY_VIEWS], count)
        for number in read_fields(view)[FRAME_NUMBER][:1] or [0]
    ]


def _along_the_axis(path: Path) -> np.ndarray:
    """The files hold the distance along each ray."""
    distance = read_depth(path)
    down, right = (
        (2 * (np.arange(side) + 0.5) / side - 1) * math.tan(math.radians(degrees / 2))
        for side, degrees in zip(distance.shape, FIELDS_OF_VIEW, strict=True)
    )
    return np.rint(distance / np.sqrt(1 + down[:, None] ** 2 + right**2)).astype(np.uint16)


def _labels(path: Path, classes: Mapping[int, int]) -> np.ndarray:
    mask = read_mask(path)
    return mask.mapped(np.array([classes.get(instance, 0) for instance in mask.values.tolist()], np.uint8))
