"""Memory, each measured in a process of its own."""

import json
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

PRELUDE = """
import re, sys
import numpy as np
import dformerpp
from dformerpp.data.rendering.scenes import render_scene

def megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
"""


def measured(program, *arguments):
    done = subprocess.run([sys.executable, "-c", PRELUDE + program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_memory_is_flat_over_a_thousand_frames_of_fifty_sizes(run):
    program = """
from dataclasses import replace
from dformerpp.weights.sources import load_weights
weights = load_weights(sys.argv[1])
segmenter = dformerpp.Segmenter(replace(weights, config=weights.config.model_copy(update={"size": None})), "cpu")
scenes, used = [render_scene(n, (64 + 3 * n, 240 - 2 * n)) for n in range(50)], []
for _ in range(10):
    for scene in scenes:
        for _ in range(2):  # a size that repeats keeps its position bias
            segmenter.predict(scene.rgb, scene.depth).confidence
    used.append(megabytes("VmRSS"))
print(used)
"""
    used = measured(program, run)
    assert max(used[5:]) < max(used[:3]) + 30


@pytest.mark.parametrize("tile", [False, True])
def test_a_phones_frame_stays_under_three_gigabytes(tile):
    program = f"""
from dformerpp.data.readers.labels import Classes
from dformerpp.models import Preprocessing
from dformerpp.weights.format import Config, Weights, build_model
labels = Classes(classes=dict(enumerate("x" * 40)))
config = Config(model="dformerpp-nano", reference_size="480x640", labels=labels, preprocessing=Preprocessing())
segmenter = dformerpp.Segmenter(Weights("random", config, build_model(config).state_dict()), "cpu")
rgb, depth = np.zeros((3024, 4032, 3), np.uint8), np.random.randint(0, 9000, (3024, 4032), np.uint16)
result = segmenter.predict(rgb, depth, depth_unit="mm", intrinsics=(3000, 3000, 2016, 1512), tile={tile})
result.overlay(), result.point_cloud
print(megabytes("VmHWM"))
"""
    assert measured(program) < 3000
