"""NYU Depth v2."""

from pathlib import Path

import numpy as np

from dformerpp.extras import library
from dformerpp.preparation.benchmarks.authors import authors_folder, read_authors
from dformerpp.preparation.downloads import (
    Benchmark,
    ComputedImage,
    SourceFrame,
    numbered,
    read_matlab,
    reporting_bad_download,
    require,
)
from dformerpp.weights.authors import NYU_CLASSES

COUNTS = {"train": 795, "test": 654}
TABLES = "https://github.com/ankurhanda/nyuv2-meta-data"
FILES = {
    "nyu_depth_v2_labeled.mat": "http://horatio.cs.nyu.edu/mit/silberman/nyu_depth_v2/nyu_depth_v2_labeled.mat",
    "splits.mat": TABLES,
    "classMapping40.mat": TABLES,
}


def read(source: Path) -> Benchmark:
    if root := authors_folder(source):
        return read_authors(root, NYU_CLASSES, COUNTS, "mm")
    data, splits_file, mapping_file = require(source, FILES)
    with reporting_bad_download(splits_file, mapping_file):
        splits = read_matlab(splits_file)
        indices = {split: np.ravel(splits[f"{split}Ndxs"]).astype(int) - 1 for split in COUNTS}
        to_forty = np.insert(read_matlab(mapping_file)["mapClass"], 0, 0).astype(np.uint8)
    frames = [
        SourceFrame(
            str(n),
            split,
            ComputedImage(_entry, data, "images", n),
            ComputedImage(_millimetres, data, n),
            ComputedImage(_labels, data, n, to_forty),
        )
        for split in COUNTS
        for n in indices[split].tolist()
    ]
    with reporting_bad_download(data):
        _entry(data, "labels", max(int(frame.name) for frame in frames))  # a file that is cut short fails here, once
    return Benchmark({"depth_unit": "mm", **numbered(NYU_CLASSES)}, frames, COUNTS)


def _entry(data: Path, key: str, index: int) -> np.ndarray:
    with library("h5py").File(data) as file:
        return np.ascontiguousarray(file[key][index].T)  # MATLAB stores the axes in reverse


def _millimetres(data: Path, index: int) -> np.ndarray:
    """Of the depth with its holes filled, on which published models train."""
    return np.rint(1000 * _entry(data, "depths", index)).astype(np.uint16)


def _labels(data: Path, index: int, to_forty: np.ndarray) -> np.ndarray:
    return to_forty[_entry(data, "labels", index)]
