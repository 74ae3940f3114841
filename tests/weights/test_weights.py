import argparse
import json
import os
import shutil

import numpy as np
import pytest
import torch

import dformerpp
from dformerpp import InputError, Segmenter
from dformerpp.weights.sources import load_weights
from parity import seeded
from support import QUICK, agreement, command, tensors_of


@pytest.fixture(scope="module")
def theirs():
    return seeded.state_dict("dformerpp-tiny")


@pytest.fixture
def folder(run, tmp_path):
    return shutil.copytree(run / "best", tmp_path / "weights")


def with_classes(theirs, count):
    return theirs | {key: value[:count].clone() for key, value in theirs.items() if "conv_seg" in key}


def saved(stored, tmp_path):
    torch.save(stored, tmp_path / "authors.pth")
    return tmp_path / "authors.pth"


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("count", "reference_size", "encoding", "origin"),
    [(40, (480, 640), "nyu-grey", "NYU Depth v2"), (37, (480, 480), "sun-grey", "SUN RGB-D")],
)
def test_the_benchmark_is_inferred_and_said(count, reference_size, encoding, origin, theirs, tmp_path, said):
    wrapped = {"state_dict": {f"module.{key}": value for key, value in with_classes(theirs, count).items()}}
    segmenter = Segmenter(saved(wrapped, tmp_path))
    config = segmenter.config
    assert (config.model, config.reference_size, config.size) == ("dformerpp-tiny", reference_size, None)
    assert (config.preprocessing.channel_order, config.preprocessing.depth_encoding) == ("bgr", encoding)
    assert list(segmenter.classes) == list(range(1, count + 1))
    assert segmenter.classes[2] == "floor"
    assert origin in said()


def test_a_pretrained_encoder_fine_tunes_but_does_not_predict(theirs, scenes, tmp_path, said):
    encoder = {key.removeprefix("backbone."): value for key, value in theirs.items() if key.startswith("backbone.")}
    extras = {"head.weight": torch.zeros(1000, 384), "block4.1.mlp_e.fc1.bias": torch.zeros(768)}
    path = saved({"state_dict": encoder | extras, "args": argparse.Namespace(lr=1), "epoch": 3}, tmp_path)
    config = load_weights(path).config
    assert (config.reference_size, config.preprocessing.channel_order, config.labels) == ((224, 224), "rgb", None)
    with pytest.raises(InputError, match="--init"):
        Segmenter(path)

    settings = QUICK | {"model": None, "keep": None, "steps": 1, "size": "own", "crop": "48x64"}
    run = dformerpp.train(scenes, tmp_path / "run", init=path, recipe="paper-nyu", settings=settings).run
    trained = tensors_of(run / "last")["encoder.stages.0.rgb_embedding.conv.weight"]
    assert 0 < (trained - encoder["patch_embed1.proj.weight"]).abs().max() < 1e-4
    assert "this run uses BGR and nyu-grey depth" in said()
    assert "drop_path: 0.2" in (run / "settings.yaml").read_text()


def test_other_checkpoints_need_explicit_settings(theirs, scenes, tmp_path, scene):
    path = saved({"model": with_classes(theirs, 8)}, tmp_path)
    with pytest.raises(InputError, match=r"8 classes.*dformerpp import"):
        Segmenter(path)
    options = "--reference-size", "96x128", "--channel-order", "rgb", "--depth-encoding", "linear-grey"
    done = command("import", path, "--out", tmp_path / "ours", "--classes", scenes / "dataset.yaml", *options)
    assert done.returncode == 0, done.stderr
    segmenter = Segmenter(tmp_path / "ours")
    assert (segmenter.config.reference_size, segmenter.classes[7]) == ((96, 128), "ball")
    assert segmenter.predict(scene.rgb, scene.depth).probabilities.shape == (8, 96, 128)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.pop("backbone.norm2.bias"), "missing: encoder.stages.1.rgb_norm.bias"),
        (lambda state: state.pop("decode_head.conv_seg.weight"), "no classifier"),
        (lambda state: state.update({"backbone.extra": torch.zeros(1)}), "unexpected: extra"),
        (lambda state: state.update({"backbone.norm2.bias": torch.zeros(3)}), "another shape"),
        (lambda state: state.update({"backbone.norm2.bias": torch.full((96,), torch.nan)}), "not finite"),
        (lambda state: state.pop("backbone.block1.0.norm1.weight"), "known size"),
    ],
)
def test_loading_is_strict(spoil, message, theirs, tmp_path):
    state = dict(theirs)
    spoil(state)
    with pytest.raises(InputError, match=message):
        Segmenter(saved({"model": state}, tmp_path))


def test_pickled_code_never_runs(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match="could run code"):
        Segmenter(saved({"model": MakesAFolder()}, tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "frames.json"])
def test_a_file_cut_short_is_refused_by_name(name, folder):
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    with pytest.raises(InputError, match=f"{name} is .*cut short"):
        Segmenter(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"format_version": 99, "more": 1}, "Upgrade dformerpp"), ({"model": "dformerpp-tiny"}, "whole dformerpp-tiny")],
)
def test_a_config_that_does_not_fit_is_refused(changes, message, folder):
    edit_config(folder, **changes)
    with pytest.raises(InputError, match=message):
        Segmenter(folder)


def test_every_way_to_name_the_weights_gives_the_same(run, folder, segmenter, scene, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **k: asked.append((name, k["revision"])) or folder
    )
    expected = segmenter.predict(scene.rgb, scene.depth)
    for source in folder, str(folder / "model.safetensors"), "hf:someone/rooms@v2":
        assert agreement(Segmenter(source, "cpu").predict(scene.rgb, scene.depth), expected) == 1
    with pytest.raises(InputError, match="runs/typo do not exist"):
        Segmenter("runs/typo")
    assert asked == [("someone/rooms", "v2")]


def test_loading_leaves_the_random_numbers_alone(run):
    before = torch.get_rng_state()
    Segmenter(run, "cpu")
    np.testing.assert_array_equal(torch.get_rng_state(), before)


def test_a_module_as_weights_is_told_what_to_do(run, scenes):
    module = dformerpp.load_model(run)
    for use in dformerpp.Segmenter, lambda weights: dformerpp.evaluate(scenes, weights):
        with pytest.raises(InputError, match="run or folder that they came from"):
            use(module)
