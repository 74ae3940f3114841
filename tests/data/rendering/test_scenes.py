import numpy as np

from dformerpp.data.rendering.scenes import CABINET, CLASSES, PICTURE, render_scene


def test_scenes_repeat_have_holes_and_need_more_than_colour():
    scenes = [render_scene(seed, (48, 64)) for seed in range(60)]
    np.testing.assert_array_equal(scenes[3].rgb, render_scene(3, (48, 64)).rgb)
    assert set(np.unique([scene.labels for scene in scenes])) == set(CLASSES)
    assert 0.01 < np.mean([scene.depth == 0 for scene in scenes]) < 0.15

    def mean_colour(label):
        return np.mean([s.rgb[s.labels == label].mean(0) for s in scenes if (s.labels == label).any()], 0)

    assert np.abs(mean_colour(PICTURE) - mean_colour(CABINET)).max() < 25
