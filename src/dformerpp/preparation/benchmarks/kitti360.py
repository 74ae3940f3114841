"""KITTI-360: colour and LiDAR."""

from pathlib import Path, PurePosixPath

import numpy as np

from dformerpp.data.readers.images import opened
from dformerpp.data.readers.labels import read_mask
from dformerpp.preparation.benchmarks.cityscapes import CLASSES
from dformerpp.preparation.downloads import (
    Benchmark,
    ComputedImage,
    SourceFrame,
    read_lines,
    reporting_bad_download,
    require,
)

COUNTS = {"train": 49_004, "val": 12_276}
SITE = "at cvlibs.net/datasets/kitti-360"
FILES = {
    "data_2d_raw": f"the perspective images {SITE}",
    "data_2d_semantics": f"the 2D semantics {SITE}",
    "data_3d_raw": f"the Velodyne scans {SITE}",
    "calibration/calib_cam_to_velo.txt": f"the calibrations {SITE}",
    "calibration/perspective.txt": f"the calibrations {SITE}",
}
# Garage, gate and small pole count as building, fence and pole.
CLASS_OF_ID = {value: value for value in CLASSES} | {34: 11, 35: 13, 37: 17}
STEPS_A_METRE = 256


def read(source: Path) -> Benchmark:
    images, semantics, scans, *calibration = require(source, FILES)
    lists = require(semantics, {f"2013_05_28_drive_{split}_frames.txt": FILES["data_2d_semantics"] for split in COUNTS})
    projection, frames = _projection(*calibration), []
    for split, listed in zip(COUNTS, lists, strict=True):
        for line in read_lines(listed):
            with reporting_bad_download(listed):
                drive, _, _, file = PurePosixPath(line).parts[-4:]
            image, number = images / drive / "image_00/data_rect" / file, file.removesuffix(".png")
            depth = ComputedImage(_project, scans / drive / f"velodyne_points/data/{number}.bin", image, projection)
            label = ComputedImage(_labels, semantics / "train" / drive / "image_00/semantic" / file)
            frames.append(SourceFrame(f"{drive}/{number}", split, image, depth, label))
    return Benchmark({"depth_unit": 1 / STEPS_A_METRE, "ignore": [0], "classes": CLASSES}, frames, COUNTS)


def _projection(camera_to_scanner: Path, perspective: Path) -> np.ndarray:
    """(3, 4): from the scanner's coordinates to the rectified left image's."""
    with reporting_bad_download(camera_to_scanner, perspective):
        entries = {line.split(":")[0]: line.split()[1:] for line in perspective.read_text("utf-8").splitlines()}
        placement, rectification = np.eye(4), np.eye(4)
        placement[:3] = np.loadtxt(camera_to_scanner).reshape(3, 4)
        rectification[:3, :3] = np.array(entries["R_rect_00"], float).reshape(3, 3)
        return np.array(entries["P_rect_00"], float).reshape(3, 4) @ rectification @ np.linalg.inv(placement)


def _project(scan: Path, image_file: Path, projection: np.ndarray) -> np.ndarray:
    """Sparse depth. Where points share a pixel, the nearest hides the others."""
    with opened(image_file) as image:
        width, height = image.size
    points = np.fromfile(scan, "<f4").reshape(-1, 4)[:, :3] @ projection[:, :3].T + projection[:, 3]
    points = points[points[:, 2] > 0]
    columns, rows = np.rint(points[:, :2] / points[:, 2:]).T
    inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    nearest = np.full((height, width), np.inf)
    np.minimum.at(nearest, (rows[inside].astype(int), columns[inside].astype(int)), points[inside, 2] * STEPS_A_METRE)
    return np.where(nearest < np.iinfo(np.uint16).max, np.rint(nearest), 0).astype(np.uint16)


def _labels(path: Path) -> np.ndarray:
    mask = read_mask(path)
    return mask.mapped(np.array([CLASS_OF_ID.get(value, 0) for value in mask.values.tolist()], np.uint8))
