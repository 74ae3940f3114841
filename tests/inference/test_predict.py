import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

import dformerpp
from dformerpp import InputError, Segmenter
from dformerpp.data.rendering.scenes import CLASSES, render_scene
from dformerpp.inference.drawing import palette
from dformerpp.weights.sources import load_weights
from support import agreement, relative_error


def test_the_result_holds_together(segmenter, scene):
    result = segmenter.predict(scene.rgb, scene.depth)
    assert result.classes == segmenter.classes == CLASSES
    assert (result.labels.shape, result.labels.dtype) == ((96, 128), np.uint8)
    assert (result.probabilities.shape, result.probabilities.dtype) == ((8, 96, 128), np.float32)
    np.testing.assert_allclose(result.probabilities.sum(0), 1, atol=1e-5)
    assert (result.probabilities.argmax(0) + 1 == result.labels).mean() > 0.999


def test_labels_are_in_the_values_that_were_trained_on(segmenter):
    scenes = [render_scene(seed, (48, 64)) for seed in range(8)]
    truth = np.stack([scene.labels for scene in scenes])
    ours = np.stack([segmenter.predict(scene.rgb, scene.depth).labels for scene in scenes])
    commonest_answer = [np.bincount(truth[ours == value]).argmax() for value in (1, 2, 8)]
    assert commonest_answer == [1, 2, 8]


def test_the_legend_shows_the_classes_present(segmenter, scene):
    result = segmenter.predict(scene.rgb, scene.depth)
    assert result.overlay(legend=False).size == (128, 96)
    legend = {tuple(pixel) for pixel in np.asarray(result.overlay())[96:].reshape(-1, 3)}
    shown = [number for number, colour in enumerate(palette(segmenter.config.labels)[:-1]) if tuple(colour) in legend]
    assert shown == np.unique(result.class_numbers).tolist()


def test_paths_arrays_images_and_units_give_the_same_labels(segmenter, scene, tmp_path):
    Image.fromarray(scene.rgb).save(tmp_path / "rgb.png")
    Image.fromarray(scene.depth).save(tmp_path / "depth.png")
    expected = segmenter.predict(scene.rgb, scene.depth)
    results = [
        segmenter.predict(str(tmp_path / "rgb.png"), tmp_path / "depth.png"),
        segmenter.predict(Image.open(tmp_path / "rgb.png"), Image.open(tmp_path / "depth.png")),
        segmenter.predict(cv2.imread(tmp_path / "rgb.png"), scene.depth, channel_order="bgr"),
        *(segmenter.predict(scene.rgb, depth) for depth in (scene.depth / 1000, scene.depth * 4, scene.depth * 5)),
    ]
    assert min(agreement(result, expected) for result in results) >= 0.999
    assert agreement(segmenter.predict(scene.rgb, scene.depth[::-1]), expected) < 0.95  # so depth does matter


def test_a_result_does_not_change_when_the_camera_reuses_its_buffer(segmenter, scene):
    buffer = scene.rgb.copy()
    result = segmenter.predict(buffer, scene.depth)
    buffer[:] = 0
    np.testing.assert_array_equal(result.rgb, scene.rgb)


@pytest.mark.parametrize("size", [(1, 1), (16, 16), (33, 47), (130, 60), (3, 900), (530, 730)])
def test_labels_come_at_the_frames_size(size, segmenter):
    scene = render_scene(0, size)
    result = segmenter.predict(scene.rgb, scene.depth)
    assert result.labels.shape == size
    assert result.overlay().width == size[1]


def test_small_depth_from_a_phone(segmenter):
    scene = render_scene(3, (192, 256))
    small = segmenter.predict(scene.rgb, scene.depth[2::4, 2::4])
    assert agreement(small, segmenter.predict(scene.rgb, scene.depth)) > 0.97


def test_own_size_weights_scale_large_frames_down(run, monkeypatch):
    weights = load_weights(run)
    segmenter = Segmenter(replace(weights, config=weights.config.model_copy(update={"size": None})), "cpu")
    seen, run_model = [], segmenter._runtime.coarse_logits
    monkeypatch.setattr(
        segmenter._runtime, "coarse_logits", lambda x: seen.append(x.shape[2:]) or run_model(x[..., :64, :64])
    )
    for size in (720, 1280), (1500, 2000):
        assert segmenter.predict(np.zeros((*size, 3), np.uint8), np.ones(size)).labels.shape == size
    assert seen == [(720, 1280), (866, 1155)]


def test_blank_depth_warns_and_raw_data_is_refused(segmenter, scene, said):
    assert np.isfinite(segmenter.predict(scene.rgb, scene.depth * 0).probabilities).all()
    assert "all holes or one value" in said()
    with pytest.raises(InputError, match="trained on depth"):
        segmenter.predict(scene.rgb, scene.depth, depth_unit="raw")


def test_bf16_is_close(run, segmenter, scene):
    halved = Segmenter(run, "cpu", "bf16").predict(scene.rgb, scene.depth).probabilities
    assert 0 < relative_error(halved, segmenter.predict(scene.rgb, scene.depth).probabilities) < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "Unknown device"),
        ({"device": "cuda:99"}, "no device"),
        ({"precision": "fp8"}, "Unknown precision"),
    ],
)
def test_bad_options_are_refused(options, message, run):
    with pytest.raises(InputError, match=message):
        Segmenter(run, **options)


def test_a_folder_finishes_the_good_frames_and_names_the_others(run, segmenter, own_scenes, tmp_path):
    (own_scenes / "RGB/00001.png").write_bytes(b"")
    (own_scenes / "Depth/00002.png").unlink()
    with pytest.raises(InputError, match=r"(?s)2 of 32.*00001.png is empty.*00002.png has no depth"):
        dformerpp.predict(own_scenes / "RGB", own_scenes / "Depth", out=tmp_path / "out", weights=run, device="cpu")
    assert len(list((tmp_path / "out").glob("*_overlay.jpg"))) == 30
    expected = segmenter.predict(own_scenes / "RGB/00003.png", own_scenes / "Depth/00003.png").labels
    np.testing.assert_array_equal(cv2.imread(tmp_path / "out/00003.png", cv2.IMREAD_UNCHANGED), expected)


def test_only_unedited_predictions_are_replaced_unasked(run, own_scenes, tmp_path):
    def predict(out, **options):
        return dformerpp.predict(
            own_scenes / "RGB/00000.png", own_scenes / "Depth/00000.png", out=out, weights=run, **options
        )

    (written,) = predict(tmp_path / "out")
    assert predict(tmp_path / "out") == [written]
    shutil.copy(own_scenes / "Label/00000.png", written)
    with pytest.raises(InputError, match="--overwrite"):
        predict(tmp_path / "out")
    assert written.read_bytes() == (own_scenes / "Label/00000.png").read_bytes()
    predict(tmp_path / "out", overwrite=True)
    assert written.read_bytes() != (own_scenes / "Label/00000.png").read_bytes()
    with pytest.raises(InputError, match="replace the input"):
        predict(own_scenes / "Depth", overwrite=True)
