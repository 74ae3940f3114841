"""Odd input is refused quickly, and users' text stays text."""

import argparse
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image

import dformerpp
from dformerpp import InputError
from dformerpp.cli.printing import print_dataset_report
from dformerpp.console import log_to_terminal
from dformerpp.data.readers.depth import read_depth
from dformerpp.data.readers.labels import Classes
from dformerpp.inference import fonts
from dformerpp.inference.drawing import with_legend
from dformerpp.schema import read_yaml
from dformerpp.weights.authors import _unpickle
from support import QUICK, describe, plan_for

ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [("a: " + "[" * 600 + "]" * 600, "too deeply"), (ALIASES, "too many"), ("a: &a [*a]", "too many")],
)
def test_yaml_that_unfolds_beyond_reason(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_yaml(tmp_path / "a.yaml")


def test_a_modest_alias_still_works(tmp_path):
    (tmp_path / "a.yaml").write_text("size: &size 48x64\ncrop: *size")
    assert read_yaml(tmp_path / "a.yaml") == {"size": "48x64", "crop": "48x64"}


def test_json_that_is_nested_too_deeply(tmp_path):
    (tmp_path / "config.json").write_text("[" * 100_000)
    with pytest.raises(InputError, match=r"config\.json.*too deeply"):
        dformerpp.Segmenter(tmp_path)


@pytest.mark.parametrize("shape", [(10**19, 10**19), (10**12,), (9, 9, 10**12), (-4, -4), (100, 100)])
def test_an_npy_header_that_promises_too_much(shape, tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with pytest.raises(InputError, match=r"a\.npy"):
        read_depth(tmp_path / "a.npy")


@pytest.mark.parametrize("size", ["8192x8192", "4000x4000"])
def test_a_size_that_no_memory_holds(size, scenes):
    with pytest.raises(InputError, match="up to"):
        plan_for(scenes, size=size)
    with pytest.raises(InputError, match="up to"):
        dformerpp.benchmark(["dformerpp-nano"], sizes=[size])


@pytest.mark.parametrize("wrapped", [True, False])
def test_numpy_values_beside_a_checkpoints_tensors(wrapped, tmp_path):
    tensors, others = {"weight": torch.ones(2)}, {"best": np.float64(57), "iou": np.ones(3), "epoch": 3}
    stored = {"model": tensors, "args": argparse.Namespace(lr=np.float32(1))} if wrapped else tensors
    torch.save(stored | others, tmp_path / "a.pth")
    torch.testing.assert_close(_unpickle(tmp_path / "a.pth"), tensors)


def test_names_in_a_ply_file(segmenter, scene, tmp_path):
    cloud = segmenter.predict(scene.rgb, scene.depth, depth_unit="mm", intrinsics="100,100,64,48").point_cloud
    names = {1: "door_handle", 2: "end_header\nx"}
    replace(cloud, classes=names).save(tmp_path / "a.ply")
    lines = (tmp_path / "a.ply").read_bytes().partition(b"end_header")[0].decode().splitlines()
    assert 'comment class 1 "door_handle"' in lines
    assert [json.loads(line.split(" ", 3)[3]) for line in lines if " class " in line] == list(names.values())


def test_a_legend_tells_names_of_any_alphabet_apart():
    blank = Image.new("RGB", (480, 8))
    first, second = (with_legend(blank, np.zeros(1, int), Classes(classes={1: name})) for name in ("椅子", "天井"))
    assert first.tobytes() != second.tobytes()


def test_a_font_of_the_system_serves_where_ours_lacks_a_letter(monkeypatch):
    other = Path(matplotlib.get_data_path(), "fonts/ttf/STIXGeneral.ttf")
    monkeypatch.setattr(fonts, "_system_fonts", lambda: [other])
    assert fonts.legible("\U0001d49c") == ("\U0001d49c", other)
    assert fonts.legible("ä\U0010fff0") == ("ä[U+10FFF0]", fonts.USUAL_FONT)


def test_no_control_character_reaches_the_terminal(own_scenes, capsys):
    (own_scenes / "dataset.yaml").write_text('ignore: [1, 2, 3, 4, 5, 6, 7]\nclasses: {8: a, 9: "\\e[31mred"}')
    log_to_terminal()
    print_dataset_report(dformerpp.check(own_scenes, None), own_scenes)
    plan_for(own_scenes)
    for text in capsys.readouterr():
        assert ("\x1b" in text, "\\x1b[31mred" in text) == (False, True)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take no such names")
def test_file_names_that_are_not_utf8(small_model, scenes, tmp_path):
    root = tmp_path / os.fsdecode(b"B\xfcro")
    for file in scenes.glob("*/*.png"):
        (root / file.parent.name).mkdir(parents=True, exist_ok=True)
        (root / file.parent.name / (os.fsdecode(b"k\xfcche") + file.name)).write_bytes(file.read_bytes())
    (describe(root) / "val.txt").write_text("küche00003", "utf-8")
    result = dformerpp.train(root, tmp_path / "run", settings=QUICK | {"model": small_model, "views": 2})
    assert list(dformerpp.evaluate(root, result, out=tmp_path / "scores").frame_accuracy) == ["küche00003"]
