"""Cityscapes."""

import json
from pathlib import Path

import numpy as np

from dformerpp.data.readers.depth import read_depth
from dformerpp.preparation.downloads import Benchmark, ComputedImage, SourceFrame, require

# By their ids in the label files, so that those need no converting, and predictions suit the official scorer.
CLASSES = dict(
    zip(
        (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33),
        "road,sidewalk,building,wall,fence,pole,traffic light,traffic sign,vegetation,terrain,sky,person,rider,car,"  # noqa: SIM905
        "truck,bus,train,motorcycle,bicycle".split(","),
        strict=True,
    )
)
COUNTS = {"train": 2975, "val": 500}
PARTS = ("leftImg8bit", "disparity", "camera", "gtFine")
FARTHEST_METRES = 300


def read(source: Path) -> Benchmark:
    archives = {part: f"{part}_trainvaltest.zip at cityscapes-dataset.com" for part in PARTS}
    images, disparities, cameras, labels = require(source, archives)
    frames = []
    for split in COUNTS:  # the labels of the test split are withheld
        for image in sorted(images.glob(f"{split}/*/[!.]*_leftImg8bit.png")):
            stem = image.relative_to(images).as_posix().removesuffix("_leftImg8bit.png")
            depth = ComputedImage(_centimetres, disparities / f"{stem}_disparity.png", cameras / f"{stem}_camera.json")
            frames.append(SourceFrame(stem.split("/")[-1], split, image, depth, labels / f"{stem}_gtFine_labelIds.png"))
    void = [value for value in range(max(CLASSES)) if value not in CLASSES]
    return Benchmark({"depth_unit": "cm", "ignore": void, "classes": CLASSES}, frames, COUNTS)


def _centimetres(disparity_file: Path, camera_file: Path) -> np.ndarray:
    camera, disparity = json.loads(camera_file.read_bytes()), (read_depth(disparity_file) - 1.0) / 256
    metres = camera["extrinsic"]["baseline"] * camera["intrinsic"]["fx"] / disparity.clip(1e-6)
    return np.where(metres <= FARTHEST_METRES, np.rint(100 * metres), 0).astype(np.uint16)
