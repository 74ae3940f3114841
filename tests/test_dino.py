"""The models on a frozen encoder, with a random DINOv2 in place of the download."""

import copy
import math
import os
import shutil
import signal
import socket
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import dformerpp
from dformerpp import InputError
from dformerpp.data.depth import interpret
from dformerpp.data.scenes import render_scene
from dformerpp.data.sensor import degraded, holes
from dformerpp.models import dino
from dformerpp.models.dino import DinoDFormerPP
from dformerpp.models.surfaces import FOCAL_LENGTH, surface_features
from dformerpp.models.upsampling import GuidedUpsampler
from dformerpp.training.loop import Loop
from dformerpp.training.settings import read_recipe
from dformerpp.weights import sources
from support import agreement, assert_same_weights, command, plan_for, relative_error, tensors_of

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
    calls, tokens = [], DinoDFormerPP.tokens
    monkeypatch.setattr(DinoDFormerPP, "tokens", lambda self, rgb: calls.append(rgb.shape) or tokens(self, rgb))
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


def test_the_cache_follows_frames_and_settings(dino_run, own_scenes, tmp_path, encoded):
    train(own_scenes, tmp_path / "warm")
    encoded.clear()
    Image.new("RGB", (64, 48), "red").save(own_scenes / "RGB/00024.png")  # a validation frame
    train(own_scenes, tmp_path / "frame")
    assert len(encoded) == 1
    train(own_scenes, tmp_path / "size", {"size": "60x80", "steps": 1})
    assert len(encoded) == 1 + 4 + 3


def test_a_resumed_run_ends_the_same(dino_run, scenes, tmp_path, monkeypatch):
    update = Loop._update
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_update", lambda *arguments: signal.raise_signal(signal.SIGINT) or update(*arguments))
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


def test_the_bundled_weights_are_whole_small_and_pinned():
    folders = [sources.BUNDLED_FOLDER / name for name in sources.BUNDLED]
    assert sum(file.stat().st_size for folder in folders for file in folder.iterdir()) <= 25e6
    for name, model in sources.BUNDLED.items():
        weights = sources.load_weights(name)
        assert (weights.config.model, len(weights.config.labels.names), len(weights.provenance.trained)) == (
            model,
            40,
            795,
        )
        assert weights.config.encoder.revision in (sources.BUNDLED_FOLDER / name / "README.md").read_text()
        weights.load_into(dformerpp.create_model(model))


def test_another_encoder_file_is_refused(dino_run):
    weights = sources.load_weights(dino_run)
    other = weights.config.model_copy(update={"encoder": weights.config.encoder.model_copy(update={"sha256": "0"})})
    with pytest.raises(InputError, match="is not revision"):
        dformerpp.Segmenter(replace(weights, config=other))


def test_without_a_network_the_message_says_how_to_supply_the_encoder(scenes, tmp_path):
    with socket.socket() as closed:  # bound but not listening, so it refuses at once
        closed.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
            "NO_PROXY": "*",
        }
        done = command("predict", scenes / "RGB", scenes / "Depth", "--out", tmp_path / "out", env=os.environ | hub)
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1
    assert "DFORMERPP_ENCODERS=" in done.stderr


@pytest.mark.parametrize("size", [(1, 1), (33, 47), (130, 106)])
def test_any_input_size_and_every_parameter_gets_a_gradient(size):
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # fills new memory with NaN, which shows what is left uninitialised
    try:
        model = dformerpp.create_model(SMALL, 3, reference_size=(56, 70))
    finally:
        torch.use_deterministic_algorithms(False)
    logits = model(torch.randn(1, 3, *size), torch.randn(1, 1, *size))
    assert logits.shape == (1, 3, *size)
    logits.square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@torch.no_grad()
def test_our_attention_is_timms(dino_run, monkeypatch):
    monkeypatch.setattr(dino, "SCORES_IN_CACHE", 300)
    layer, tokens = dformerpp.load_model(dino_run).encoder.blocks[0].attn, 5 * torch.randn(2, 36, 384)
    assert relative_error(dino.Bf16Attention(layer)(tokens), layer(tokens)) < 1e-5


@torch.no_grad()
def test_bf16_tokens_are_close_to_fp32(dino_run):
    model, rgb = dformerpp.load_model(dino_run), torch.randn(2, 3, 70, 98)
    with torch.autocast("cpu"):
        ours = copy.deepcopy(model).freeze(torch.bfloat16).tokens(rgb)
    assert ours.dtype == torch.bfloat16
    assert relative_error(ours.float(), model.tokens(rgb)) < 0.02


@pytest.mark.parametrize("pitch", [0, 0.3])
def test_surface_features_find_the_floor_and_the_wall(pitch):
    rows, columns = 120, 160
    down = ((torch.arange(rows) - (rows - 1) / 2) / (FOCAL_LENGTH * columns))[:, None].expand(rows, columns)
    drop, ahead = down * math.cos(pitch) + math.sin(pitch), math.cos(pitch) - down * math.sin(pitch)
    to_floor, to_wall = torch.where(drop > 0, 1.2 / drop, torch.inf), 4 / ahead
    depth = torch.minimum(to_floor, to_wall)
    features = surface_features(3 * (depth.log() - depth.log().mean())[None, None])[0]
    tilt, height = features[4], (features[6] + 1) / 3 * depth.log().mean().exp()
    assert tilt[-5, 80].item() == pytest.approx(1, abs=0.01)
    assert tilt[20, 80].item() == pytest.approx(0, abs=0.03)
    torch.testing.assert_close(height, 1.2 - depth * drop, atol=0.1, rtol=0)


def test_upsampling_only_blends_the_logits_nearby():
    torch.manual_seed(0)
    logits = torch.zeros(1, 5, 6, 2)
    logits[..., 0], logits[0, 1, 4, 1] = 7, 1
    fine = GuidedUpsampler(8, 3, 4)(
        logits, torch.randn(1, 5, 6, 8), torch.randn(1, 4, 40, 48), torch.randn(1, 3, 20, 24)
    )[0]
    torch.testing.assert_close(fine[0], torch.full((20, 24), 7.0))
    reached = torch.zeros(20, 24, dtype=torch.bool)
    reached[:12, 12:] = True
    assert torch.equal(fine[1] > 0, reached)


def test_sensor_holes_favour_edges_and_noise_is_slight():
    scene = render_scene(5, (240, 320))
    depth = interpret(np.where(scene.depth == 0, 3000, scene.depth), "mm")
    mask = holes(depth.values, 0.2, np.random.default_rng(0))
    edges = np.abs(np.diff(depth.values, axis=1, append=depth.values[:, -1:])) > 0.5
    assert mask.mean() == pytest.approx(0.2, abs=0.02)
    assert mask[edges].mean() > 0.5
    changes = [np.nanmax(np.abs(degraded(depth, np.random.default_rng(n)).values / depth.values - 1)) for n in range(8)]
    assert 0 < max(changes) < 0.05
