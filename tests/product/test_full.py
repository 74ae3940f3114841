"""Checks that take minutes or need real data."""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import dformerpp
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.frames import read_frame
from dformerpp.weights.authors import NYU_CLASSES
from support import REPOSITORY, command

pytestmark = pytest.mark.slow


def test_the_demo_of_a_built_wheel_reaches_70_miou(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, REPOSITORY]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    done = command("demo", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert done.returncode == 0, done.stderr
    scores = json.loads((tmp_path / "dformerpp-demo/evaluation/scores.json").read_text())
    assert scores["miou"] >= 70
    assert scores["trained_frames"] == 0


def test_nyu_opens_as_it_is(real_data):
    dataset = Dataset(real_data / "nyuv2")
    assert (len(dataset.listed_for_training()), len(dataset.splits["test"])) == (795, 654)
    assert dataset.classes.names == NYU_CLASSES
    report = dformerpp.check(dataset.root, None)
    assert (report.faults, report.warnings) == ([], [])


@pytest.mark.parametrize(
    ("folder", "rgb", "depth", "unit"),
    [
        ("tum", "1.png", "1_depth.png", 0.0002),
        ("iphone", "image.jpg", "arkit_depth.png", None),
        ("kinect2", "sample_rgb.png", "sample_depth.png", 0.0001),
        ("kinect-pgm", "color.png", "depth.pgm", None),
        ("sunrgbd-raw", "image/0000144.jpg", "depth/0000144.png", "sunrgbd"),
        ("nyu-float", "1000.jpg", "1000.npy", None),
        ("realsense-exr", "000000080-opaque-rgb-img.jpg", "000000080-opaque-depth-img.exr", None),
    ],
)
def test_real_sensors_read_as_indoor_metres(folder, rgb, depth, unit, real_data, segmenter):
    frame = read_frame(real_data / "samples" / folder / rgb, real_data / "samples" / folder / depth, depth_unit=unit)
    assert 0.3 < np.nanmedian(frame.depth.values) < 6
    assert segmenter.segment(frame).labels.shape == frame.size
