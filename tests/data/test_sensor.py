import numpy as np
import pytest

from dformerpp.data.readers.depth import interpret
from dformerpp.data.rendering.scenes import render_scene
from dformerpp.data.sensor import degraded, holes


def test_sensor_holes_favour_edges_and_noise_is_slight():
    scene = render_scene(5, (240, 320))
    depth = interpret(np.where(scene.depth == 0, 3000, scene.depth), "mm")
    mask = holes(depth.values, 0.2, np.random.default_rng(0))
    edges = np.abs(np.diff(depth.values, axis=1, append=depth.values[:, -1:])) > 0.5
    assert mask.mean() == pytest.approx(0.2, abs=0.02)
    assert mask[edges].mean() > 0.5
    changes = [np.nanmax(np.abs(degraded(depth, np.random.default_rng(n)).values / depth.values - 1)) for n in range(8)]
    assert 0 < max(changes) < 0.05
