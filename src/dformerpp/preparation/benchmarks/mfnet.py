"""MFNet: colour and thermal."""

from pathlib import Path

import numpy as np

from dformerpp.data.readers.images import opened
from dformerpp.errors import InputError
from dformerpp.preparation.downloads import Benchmark, ComputedImage, SourceFrame, read_lines, require

CLASSES = ("unlabeled", "car", "person", "bike", "curve", "car_stop", "guardrail", "color_cone", "bump")
COUNTS = {"train": 784, "val": 392, "test": 393}
THERMAL = 3


def read(source: Path) -> Benchmark:
    names = "images", "labels", *(f"{split}.txt" for split in COUNTS)
    images, labels, *lists = require(source, dict.fromkeys(names, "see github.com/haqishen/MFNet-pytorch"))
    frames = [
        SourceFrame(
            name,
            listed.stem,
            ComputedImage(_part, image, slice(THERMAL)),
            ComputedImage(_part, image, THERMAL),
            labels / image.name,
        )
        for listed in lists
        for name in read_lines(listed)
        if not name.endswith("_flip")  # mirrored copies, which training makes by itself
        for image in [images / f"{name}.png"]
    ]
    # 0 is a class, which published scores count.
    return Benchmark({"depth_unit": "raw", "classes": dict(enumerate(CLASSES))}, frames, COUNTS)


def _part(path: Path, channels: int | slice) -> np.ndarray:
    with opened(path) as image:
        if image.mode != "RGBA":
            raise InputError(f"{path} has no fourth channel, which holds the thermal image. Use the official files.")
        return np.asarray(image)[..., channels]
