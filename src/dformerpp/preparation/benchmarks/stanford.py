"""Stanford 2D-3D-S."""

import json
from pathlib import Path

import numpy as np

from dformerpp.data.readers.labels import BY_COLOUR, read_mask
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

CLASSES = "beam board bookcase ceiling chair clutter column door floor sofa table wall window".split()  # noqa: SIM905
AREAS = dict.fromkeys(["1", "2", "3", "4", "6"], "train") | dict.fromkeys(["5a", "5b"], "test")
TABLE = {"semantic_labels.json": "https://github.com/alexsax/2D-3D-Semantics, under assets/"}
STEPS_A_METRE = 512


def read(source: Path) -> Benchmark:
    (table_file,) = require(source, TABLE)
    table, frames = class_of_each_index(table_file), []
    for number, split in AREAS.items():
        area = find(source, f"area_{number}/data")
        for rgb in sorted(area.glob("rgb/[!.]*_rgb.png")) if area else ():
            stem, kinds = rgb.name.removesuffix("_rgb.png"), rgb.parents[1]
            depth, label = (kinds / kind / f"{stem}_{kind}.png" for kind in ("depth", "semantic"))
            frames.append(SourceFrame(f"area_{number}/{stem}", split, rgb, depth, ComputedImage(_labels, label, table)))
    if not frames:
        raise InputError(
            f"{source} lacks area_1/data/rgb and the like. Download and unpack the noXYZ archives into it."
        )
    return Benchmark({"depth_unit": 1 / STEPS_A_METRE, **numbered(CLASSES)}, frames, {"train": 52_903, "test": 17_593})


def class_of_each_index(path: Path) -> np.ndarray:
    """With one more, void, for every index past the list: the mark of a missing pixel is one of those."""
    values = {"<UNK>": 0} | {name: value for value, name in enumerate(CLASSES, 1)}
    with reporting_bad_download(path):
        return np.array([*(values[entry.split("_")[0]] for entry in json.loads(path.read_bytes())), 0], np.uint8)


def _labels(path: Path, table: np.ndarray) -> np.ndarray:
    mask = read_mask(path, BY_COLOUR)
    return mask.mapped(table.take(mask.values, mode="clip"))
