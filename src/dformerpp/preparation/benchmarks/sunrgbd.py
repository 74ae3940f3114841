"""SUN RGB-D."""

from pathlib import Path, PurePosixPath

import numpy as np

from dformerpp.data.readers.depth import SUN_UNIT
from dformerpp.extras import library
from dformerpp.preparation.benchmarks.authors import authors_folder, read_authors
from dformerpp.preparation.downloads import (
    Benchmark,
    ComputedImage,
    SourceFrame,
    find,
    numbered,
    read_matlab,
    reporting_bad_download,
    require,
)
from dformerpp.weights.authors import SUN_CLASSES

COUNTS = {"train": 5285, "test": 5050}
TOOLBOX = "http://rgbd.cs.princeton.edu/data/SUNRGBDtoolbox.zip"
FILES = {
    "SUNRGBD": "http://rgbd.cs.princeton.edu/data/SUNRGBD.zip",
    "Metadata/SUNRGBDMeta.mat": TOOLBOX,
    "Metadata/SUNRGBD2Dseg.mat": TOOLBOX,
    "traintestSUNRGBD/allsplit.mat": TOOLBOX,
}
SENSORS = ("kv1", "kv2", "realsense", "xtion")


def read(source: Path) -> Benchmark:
    if root := authors_folder(source):
        return read_authors(root, SUN_CLASSES, COUNTS, SUN_UNIT)
    top, metadata, labels, split_file = require(source, FILES)
    top = next((sensor.parent for name in SENSORS if (sensor := find(top, name))), top)
    library("h5py")
    with reporting_bad_download(metadata, split_file):
        train = {_within(folder) for folder in np.ravel(read_matlab(split_file)["alltrain"])}
        frames = [
            SourceFrame(
                folder.as_posix(),
                "train" if folder in train else "test",
                top / folder / "image" / entry["rgbname"],
                top / folder / "depth" / entry["depthname"],
                ComputedImage(_labels, labels, index),
            )
            for index, entry in enumerate(read_matlab(metadata)["SUNRGBDMeta"])
            for folder in [_within(entry["rgbpath"]).parents[1]]
        ]
    return Benchmark({"depth_unit": SUN_UNIT, **numbered(SUN_CLASSES)}, frames, COUNTS)


def _within(path: str) -> PurePosixPath:
    """A path on the makers' server, from the sensor's folder on. Doubled slashes are common."""
    parts = PurePosixPath(path).parts
    return PurePosixPath(*parts[parts.index("SUNRGBD") + 1 :])


def _labels(path: Path, index: int) -> np.ndarray:
    with library("h5py").File(path) as file:
        return np.ascontiguousarray(file[file["SUNRGBD2Dseg/seglabel"][index][0]][()].T, np.uint8)
