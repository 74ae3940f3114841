"""Confidence, point clouds, tiles and the camera example."""

import runpy
import threading
from dataclasses import replace

import cv2
import numpy as np
import pytest
import trimesh
from PIL import Image

import dformerpp
from dformerpp import InputError
from dformerpp.data.rendering.scenes import render_scene
from dformerpp.inference import folders
from support import REPOSITORY, agreement

CAMERA = (110.0, 105.0, 62.5, 49.0)
MATRIX = np.array([[110, 0, 62.5], [0, 105, 49], [0, 0, 1]])


def test_confidence_is_the_probability_of_the_label(segmenter, scene):
    result = segmenter.predict(scene.rgb, scene.depth)
    assert result.confidence.dtype == np.float32
    np.testing.assert_allclose(result.confidence, result.probabilities.max(0), atol=1e-6)


@pytest.mark.parametrize("intrinsics", [CAMERA, MATRIX, MATRIX.ravel().tolist(), "110, 105, 62.5, 49"])
def test_points_project_back_onto_their_pixels(intrinsics, segmenter, scene):
    result = segmenter.predict(scene.rgb, scene.depth * 5, depth_unit=0.0002, intrinsics=intrinsics)
    cloud, valid = result.point_cloud, scene.depth > 0
    pixels = cv2.projectPoints(cloud.points, np.zeros(3), np.zeros(3), MATRIX, None)[0][:, 0]
    np.testing.assert_allclose(pixels[:, ::-1], np.argwhere(valid), atol=1e-3)
    np.testing.assert_allclose(cloud.points[:, 2], scene.depth[valid] / 1000, rtol=1e-6)
    for ours, image in (cloud.labels, result.labels), (cloud.colours, scene.rgb), (cloud.confidence, result.confidence):
        np.testing.assert_array_equal(ours, image[valid])


def test_small_depth_gives_only_the_points_that_were_measured(segmenter):
    scene, camera = render_scene(2, (96, 129)), (100, 100, 64, 48)
    whole, small = (
        segmenter.predict(scene.rgb, depth.clip(1), depth_unit="mm", intrinsics=camera).point_cloud
        for depth in (scene.depth, scene.depth[1::3, 1::3])
    )
    np.testing.assert_allclose(small.points.reshape(32, 43, 3), whole.points.reshape(96, 129, 3)[1::3, 1::3], atol=1e-6)
    np.testing.assert_array_equal(small.colours.reshape(32, 43, 3), scene.rgb[1::3, 1::3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intrinsics": CAMERA}, "never guesses"),
        ({"intrinsics": CAMERA, "depth_unit": "inverse"}, "never guesses"),
        ({"intrinsics": "110,105,62.5", "depth_unit": "m"}, "fx,fy,cx,cy"),
        ({"intrinsics": (0, 1, 2, 3), "depth_unit": "m"}, "fx,fy,cx,cy"),
        ({"intrinsics": MATRIX.T, "depth_unit": "m"}, "fx,fy,cx,cy"),
        ({"intrinsics": (55, 55, 32, 24), "depth_unit": "m"}, "fits the depth's size"),
        ({"intrinsics": (110, 110, 48, 64), "depth_unit": "m"}, "on its side"),
        ({"depth_unit": "m"}, "needs the camera"),
    ],
)
def test_a_point_cloud_guesses_nothing(options, message, segmenter, scene):
    with pytest.raises(InputError, match=message):
        _ = segmenter.predict(scene.rgb, scene.depth[::2, ::2] / 1000, **options).point_cloud


def test_another_library_reads_the_ply_whatever_the_classes_are_called(segmenter, scene, tmp_path):
    cloud = segmenter.predict(scene.rgb, scene.depth, depth_unit="mm", intrinsics=CAMERA).point_cloud
    replace(cloud, classes={1: "Tür\nelement face 9", 2: "a end_header b"}).save(tmp_path / "cloud.ply")
    read = trimesh.load(tmp_path / "cloud.ply")
    np.testing.assert_array_equal(read.vertices, cloud.points)
    np.testing.assert_array_equal(read.colors[:, :3], cloud.colours)
    vertices = read.metadata["_ply_raw"]["vertex"]["data"]
    np.testing.assert_array_equal(vertices["label"], cloud.labels)
    np.testing.assert_array_equal(vertices["confidence"], cloud.confidence)


def test_predict_writes_confidence_and_points_and_spares_a_scan_of_that_name(run, segmenter, scenes, tmp_path):
    frame, options = (scenes / "RGB/00000.png", scenes / "Depth/00000.png"), {"depth_unit": "mm"}
    options["intrinsics"] = (55, 55, 32, 24)
    for _ in range(2):
        dformerpp.predict(*frame, out=tmp_path, weights=run, confidence=True, **options)
    result = segmenter.predict(*frame, **options)
    np.testing.assert_allclose(Image.open(tmp_path / "00000_confidence.png"), 255 * result.confidence, atol=0.501)
    np.testing.assert_array_equal(trimesh.load(tmp_path / "00000.ply").vertices, result.point_cloud.points)
    (tmp_path / "00000.ply").write_text("ply\nsomeone's scan")
    with pytest.raises(InputError, match=r"00000\.ply, which dformerpp did not write"):
        dformerpp.predict(*frame, out=tmp_path, weights=run, **options)


def test_tiles_see_the_frame_at_full_resolution(segmenter):
    scene = render_scene(4, (48, 64))
    alone = segmenter.predict(scene.rgb, scene.depth)
    assert agreement(segmenter.predict(scene.rgb, scene.depth, tile=True), alone) == 1
    mosaic = np.tile(scene.rgb, (3, 3, 1)), np.tile(scene.depth, (3, 3))
    tiled, scaled = (segmenter.predict(*mosaic, tile=tile).labels[:30, :40] for tile in (True, False))
    assert (tiled == alone.labels[:30, :40]).mean() > 0.97  # only the first window covers that corner
    assert (scaled == alone.labels[:30, :40]).mean() < 0.9


def test_a_folder_is_read_and_written_while_the_model_runs(run, scenes, tmp_path, monkeypatch):
    """The three stages wait for each other at consecutive frames, which one after another would never reach."""
    meeting = threading.Barrier(3, timeout=30)

    def meet_at(owner, name, call):
        original, calls = getattr(owner, name), []

        def waiting(*arguments, **options):
            calls.append(None)
            if len(calls) == call:
                meeting.wait()
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, waiting)

    meet_at(folders, "write_result", 1)
    meet_at(dformerpp.Segmenter, "segment", 2)
    meet_at(dformerpp.Segmenter, "read", 3)
    assert len(dformerpp.predict(scenes / "RGB", scenes / "Depth", out=tmp_path, weights=run)) == 32


def test_the_camera_example_reports_true_distances(segmenter, capsys):
    scene = render_scene(7, (48, 64))
    watch = runpy.run_path(REPOSITORY / "examples/live_camera.py")["watch"]
    watch(segmenter, iter([(scene.rgb[..., ::-1], scene.depth * 4, 0.00025, (55, 55, 32, 24))]))
    distances = {name: float(metres) for name, metres, _ in map(str.split, capsys.readouterr().out.split(", "))}
    assert distances["wall"] == pytest.approx(np.median(scene.depth[scene.labels == 1]) / 1000, rel=0.1)
