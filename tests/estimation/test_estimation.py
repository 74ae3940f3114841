import json
import os
import shutil
import socket

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import dformerpp
from dformerpp import InputError
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.rendering.scenes import render_scene
from dformerpp.estimation.estimator import DepthEstimator, as_relative
from support import agreement, command


def rank_correlation(first, second):
    return np.corrcoef(*(np.ravel(each).argsort().argsort() for each in (first, second)))[0, 1]


@pytest.mark.parametrize(
    ("architecture", "near_is_large"),
    [
        ("depth-anything", True),
        ("depth-anything-metric", False),
        ("dpt", True),
        ("dpt-dinov2", False),
        ("zoedepth", False),
        ("depth-pro", False),
    ],
)
def test_each_architecture_gives_what_transformers_does_with_near_small(architecture, near_is_large, estimators, scene):
    import transformers as hf

    processor = hf.AutoImageProcessor.from_pretrained(estimators(architecture))
    model = hf.AutoModelForDepthEstimation.from_pretrained(estimators(architecture))
    sizes = [[(96, 128)]] * (2 if architecture == "zoedepth" else 1)
    with torch.no_grad():
        (theirs,) = processor.post_process_depth_estimation(model(**processor(scene.rgb, return_tensors="pt")), *sizes)
    ours = DepthEstimator(estimators(architecture), "cpu").estimate(scene.rgb)
    assert (ours.shape, ours.dtype) == ((96, 128), np.uint16)
    assert rank_correlation(ours, theirs["predicted_depth"].numpy()) * (-1 if near_is_large else 1) > 0.99


def test_the_stored_map_ignores_scale_shift_and_the_sky():
    metres = np.linspace(1, 5, 10_000).reshape(100, 100)
    stored = as_relative(1 / metres)
    np.testing.assert_allclose(stored / stored.min(), metres, rtol=0.01)
    assert np.abs(as_relative(300 / metres + 7).astype(int) - stored).max() <= 32
    metres[-5:] = 1e4
    assert np.ptp(as_relative(1 / metres)[:-5]) > 0.25 * np.ptp(stored)


@pytest.fixture
def photos(tmp_path):
    for seed, (name, size) in enumerate(
        {"a/1.JPEG": (40, 60), "a/b ü/2.5.png": (60, 40), "3.jpg": (40, 60), "4.jpg": (3, 2000)}.items()
    ):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(render_scene(seed, size).rgb).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


def maps_in(folder):
    return {file.relative_to(folder).as_posix(): np.asarray(Image.open(file), int) for file in folder.rglob("*.png")}


def test_a_tree_is_kept_and_resumed_and_bad_photos_are_listed(photos, estimators):
    def estimate(estimator="depth-anything"):
        return dformerpp.estimate_depth(photos, photos / "depth", estimator=estimators(estimator), device="cpu")

    (photos / "bad.jpg").write_text("no photo")
    with pytest.raises(InputError, match=r"(?s)1 of 5 photos failed.*bad\.jpg"):
        estimate()
    out = photos / "depth"
    shapes = {name: depth.shape for name, depth in maps_in(out).items()}
    assert shapes == {"a/1.png": (40, 60), "a/b ü/2.5.png": (60, 40), "3.png": (40, 60), "4.png": (2, 1024)}
    assert "bad.jpg" in (out / "unreadable.txt").read_text()
    assert json.loads((out / "estimated-depth.json").read_text())["direction"] == "near is small"

    shutil.copy(photos / "3.jpg", photos / "bad.jpg")
    shutil.copy(photos / "3.jpg", photos / "a/1.JPEG")  # newer than its map
    before = (out / "3.png").stat().st_ino
    maps = maps_in(estimate())
    assert (len(maps), (out / "3.png").stat().st_ino, (out / "unreadable.txt").exists()) == (5, before, False)
    np.testing.assert_array_equal(maps["a/1.png"], maps["3.png"])
    with pytest.raises(InputError, match="holds the maps of"):
        estimate("dpt")
    with pytest.raises(InputError, match="not estimated here"):
        dformerpp.estimate_depth(photos, photos / "a", estimator=estimators("dpt"))


def test_shards_and_batches_give_the_same_maps(photos, estimators, tmp_path):
    options = {"estimator": estimators("depth-anything"), "device": "cpu"}
    expected = maps_in(dformerpp.estimate_depth(photos, tmp_path / "whole", **options))
    counts = [
        len(maps_in(dformerpp.estimate_depth(photos, tmp_path / "out", shard=f"{n}/2", **options))) for n in (2, 1)
    ]
    assert counts == [2, 4]
    for out in tmp_path / "out", dformerpp.estimate_depth(photos, tmp_path / "batched", batch_size=3, **options):
        assert all(np.abs(depth - expected[name]).max() <= 32 for name, depth in maps_in(out).items())


def test_a_launcher_gives_each_process_its_own_photos(photos, estimators, tmp_path, monkeypatch):
    counts = []
    for rank in "10":
        for name, value in {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("RANK", rank)
        monkeypatch.setenv("LOCAL_RANK", "0")
        counts.append(len(maps_in(dformerpp.estimate_depth(photos, tmp_path / "out", estimator=estimators("dpt")))))
    assert counts == [2, 4]


@pytest.mark.slow
def test_two_processes_share_the_photos(photos, estimators, tmp_path):
    (photos / "bad.jpg").touch()
    options = "--estimator", estimators("dpt"), "--device", "cpu", "--devices", 2
    done = command("estimate-depth", photos, "--out", tmp_path / "out", *options)
    assert (done.returncode, len(maps_in(tmp_path / "out"))) == (1, 4)
    assert "1 of 5 photos failed" in done.stderr


def test_predict_and_a_dataset_without_depth_use_the_same_estimate(run, own_scenes, estimators, tmp_path):
    shutil.rmtree(own_scenes / "Depth")
    with pytest.raises(InputError, match="dformerpp estimate-depth"):
        dformerpp.evaluate(own_scenes, run)
    estimator = estimators("depth-anything")
    dformerpp.estimate_depth(own_scenes / "RGB", own_scenes / "Depth", estimator=estimator)
    segmenter, frame = dformerpp.Segmenter(run, "cpu", estimate_depth=estimator), Dataset(own_scenes).read("00001")
    assert frame.depth.kind == "relative"  # although dataset.yaml says mm
    result = segmenter.predict(own_scenes / "RGB/00001.png")
    assert agreement(result, segmenter.segment(frame)) == 1
    dformerpp.predict(own_scenes / "RGB", out=tmp_path / "out", weights=run, estimate_depth=estimator, device="cpu")
    np.testing.assert_array_equal(Image.open(tmp_path / "out/00001.png"), result.labels)
    with pytest.raises(InputError, match="no measured depth"):
        segmenter.predict(frame.rgb, depth_unit="mm", intrinsics=(50, 50, 32, 24))


def test_an_estimator_without_its_head_is_refused(estimators, tmp_path):
    folder = shutil.copytree(estimators("depth-anything"), tmp_path / "half")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    kept = {key: torch.clone(value) for key, value in tensors.items() if not key.startswith("head.")}
    safetensors.torch.save_file(kept, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks the tensors head\."):
        DepthEstimator(folder)


def test_without_a_network_the_message_says_how_to_supply_the_estimator(photos, tmp_path):
    with socket.socket() as closed:  # bound but not listening, so it refuses at once
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        done = command("estimate-depth", photos, "--out", tmp_path / "out", env=os.environ | hub | {"NO_PROXY": "*"})
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "give its folder as --estimator" in done.stderr
