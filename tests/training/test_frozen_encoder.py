"""The models on a frozen encoder, with a random DINOv2 in place of the download."""

import os
import shutil
import signal

import numpy as np
import pytest
from PIL import Image

import dformerpp
from dformerpp.models.dino import DinoDFormerPP
from dformerpp.training.settings.recipes import read_recipe
from dformerpp.training.trainer import Trainer
from dformerpp.weights import sources
from support import agreement, assert_same_weights, plan_for, tensors_of

SMALL = "dformerpp-dino-small"
SETTINGS = {"size": "56x75", "steps": 7, "batch_size": 4, "views": 3, "validations": 1, "keep": "best"}


def train(dataset, out, settings=(), **options):
    return dformerpp.train(dataset, out, settings=SETTINGS | dict(settings), device="cpu", **{"init": "none"} | options)


@pytest.fixture(scope="module")
def dino_run(random_encoder, scenes, tmp_path_factory):
    return train(scenes, tmp_path_factory.mktemp("dino")).run


@pytest.fixture
def encoded(monkeypatch):
    """The shapes of the images that the encoder has been run on."""
    calls, tokens = [], DinoDFormerPP.encode_colour
    monkeypatch.setattr(DinoDFormerPP, "encode_colour", lambda self, rgb: calls.append(rgb.shape) or tokens(self, rgb))
    return calls


def test_only_the_trained_part_is_stored_and_it_scores_as_reported(dino_run, scenes):
    assert all(key.startswith("head.") for key in tensors_of(dino_run / "best"))
    assert sources.load_weights(dino_run).config.encoder.repository == "tests/random"
    reported = (dino_run / "metrics.csv").read_text().splitlines()[-1].split(",")[3]
    assert dformerpp.evaluate(scenes, dino_run, split="val", device="cpu").miou == float(reported)


def test_a_full_an_absent_and_a_deleted_cache_give_the_same_weights(dino_run, scenes, tmp_path, encoded):
    assert_same_weights(train(scenes, tmp_path / "full").run / "last", dino_run / "last")
    assert not encoded
    shutil.rmtree(os.environ["DFORMERPP_CACHE"])
    assert_same_weights(train(scenes, tmp_path / "absent", {"cache_gb": 0}).run / "last", dino_run / "last")
    assert_same_weights(train(scenes, tmp_path / "deleted").run / "last", dino_run / "last")


@pytest.mark.slow
def test_the_cache_follows_frames_and_settings(dino_run, own_scenes, tmp_path, encoded):
    train(own_scenes, tmp_path / "warm")
    encoded.clear()
    Image.new("RGB", (64, 48), "red").save(own_scenes / "RGB/00024.png")  # a validation frame
    train(own_scenes, tmp_path / "frame")
    assert len(encoded) == 1
    train(own_scenes, tmp_path / "size", {"size": "60x80", "steps": 1})
    assert len(encoded) == 1 + 4 + 3


def test_a_resumed_run_ends_the_same(dino_run, scenes, tmp_path, monkeypatch):
    update = Trainer._update
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_update", lambda *arguments: signal.raise_signal(signal.SIGINT) or update(*arguments))
        with pytest.raises(dformerpp.Interrupted):
            train(scenes, tmp_path / "run")
    assert_same_weights(train(scenes, tmp_path / "run", resume=True).run / "last", dino_run / "last")


def test_unfreezing_trains_and_stores_the_encoder(dino_run, random_encoder, scenes, tmp_path, monkeypatch, scene):
    run = train(
        scenes, tmp_path / "run", {"encoder_lr": 0.01, "steps": 1, "views": None, "lr": 1e-3}, init=dino_run
    ).run
    key = "blocks.0.mlp.fc1.weight"
    moved = (tensors_of(run / "last")[f"encoder.{key}"] - random_encoder[key]).abs().max()
    assert moved.item() == pytest.approx(1e-5, rel=0.05)  # Adam's first step is the learning rate
    monkeypatch.delenv("DFORMERPP_ENCODERS")
    assert dformerpp.Segmenter(run).predict(scene.rgb, scene.depth).labels.shape == (96, 128)


def test_the_defaults_are_the_bundled_weights(dino_run, scenes, own_scenes, tmp_path, monkeypatch, said, scene):
    shutil.copytree(dino_run / "best", tmp_path / "nyu-small")
    monkeypatch.setattr(sources, "BUNDLED_FOLDER", tmp_path)
    predictions = [dformerpp.Segmenter(weights).predict(scene.rgb, scene.depth) for weights in (None, dino_run)]
    assert agreement(*predictions) == 1
    dformerpp.train(scenes, tmp_path / "run", settings={"steps": 1}, device="cpu")
    assert f"Training {SMALL} from nyu-small" in said()
    chosen = read_recipe(tmp_path / "run/settings.yaml")
    assert (chosen.lr, chosen.token_dropout, chosen.drop_path) == (6e-4, 0.5, 0.5)  # for few frames
    (own_scenes / "dataset.yaml").write_text("ignore: [4, 5, 6, 7, 8]\nclasses: {1: wall, 2: floor, 3: sky}")
    other_classes = plan_for(own_scenes, model=SMALL).settings
    assert (other_classes.init, other_classes.lr) == ("nyu-small", 3e-3)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_colour_alone_needs_no_depth_and_ignores_it(dino_run, own_scenes, scene, tmp_path, said):
    shutil.rmtree(own_scenes / "Depth")
    run = train(own_scenes, tmp_path / "run", {"inputs": "rgb", "steps": 2}, init=dino_run).run
    assert "start anew" not in said()
    assert "What the depth gives" in (dino_run / "report.html").read_text("utf-8")
    assert "What the depth gives" not in (run / "report.html").read_text("utf-8")
    segmenter = dformerpp.Segmenter(run)
    with_depth, without = segmenter.predict(scene.rgb, scene.depth), segmenter.predict(scene.rgb)
    assert np.array_equal(with_depth.probabilities, without.probabilities)
