"""Where each setting's value comes from."""

import runpy
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import yaml

import dformerpp
from dformerpp.data.readers.labels import Classes
from dformerpp.models.registry import find_record
from dformerpp.training.data_summary import DataSummary
from dformerpp.training.settings.defaults import CONDITIONS, default_rules
from dformerpp.training.settings.request import Request
from dformerpp.training.settings.resolve import resolve_settings
from support import REPOSITORY

DINO = "dformerpp-dino-small"


def resolved(frames, model=DINO, classes=5, device="cpu", recipe=None, **overrides):
    request = replace(Request.parse("segment", recipe, overrides, "cpu"), device=torch.device(device))
    labels = Classes(classes={number: f"class {number}" for number in range(classes)})
    data = DataSummary(train_count=frames, val_count=5, digest="", first_size=(480, 640), classes=labels)
    return resolve_settings(request, find_record(model), None, data)


def values(choices, *names):
    return tuple(choices[name].value for name in names)


@pytest.mark.parametrize(
    ("frames", "classes", "expected"),
    [
        (45, 5, (0.5, 0.5, 0, 0, 8, 500)),
        (100, 40, (0.5, 0.5, 0.5, 0.1, 8, 500)),
        (120, 40, (0.32, 0.365, 0.275, 0.055, 6, 500)),
        (150, 40, (0.1, 0.2, 0, 0, 4, 500)),
        (795, 40, (0.1, 0.2, 0, 0, 4, 1194)),
        (5000, 5, (0.1, 0.2, 0, 0, 2, 7506)),
    ],
)
def test_a_dino_models_defaults_by_the_number_of_frames(frames, classes, expected):
    names = "drop_path", "token_dropout", "balance", "smoothing", "views", "steps"
    assert values(resolved(frames, classes=classes), *names) == expected


def test_one_more_frame_never_makes_a_setting_jump():
    names, most = ("drop_path", "token_dropout", "balance", "smoothing", "views"), (0.015, 0.015, 0.015, 0.015, 1)
    for start in 97, 147, 997, 1997:
        series = [values(resolved(frames, classes=40), *names) for frames in range(start, start + 7)]
        for before, after in pairwise(series):
            assert all(abs(a - b) <= limit for a, b, limit in zip(before, after, most, strict=True))


def test_without_the_token_cache_a_run_is_longer_and_has_new_views(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert values(resolved(795, device="cuda"), "steps", "views", "precision") == (30 * 199, 0, "fp16")
    assert values(resolved(795, encoder_lr=0.01), "steps", "views") == (30 * 199, 0)
    assert values(resolved(795, "dformerpp-nano"), "steps", "views", "size") == (100 * 100, 0, (240, 320))


def test_each_value_names_its_origin():
    choices = resolved(50, "dformerpp-tiny", recipe="paper-nyu", seed=3, lr="auto")
    assert [tuple(choices[name]) for name in ("seed", "drop_path", "lr", "steps")] == [
        (3, "given"),
        (0.2, "recipe paper-nyu"),
        (1e-3, "default"),
        (3500, "500 epochs of 7 steps"),
    ]
    assert resolved(120)["drop_path"].origin.startswith("55% of the way from 0.1 to 0.5")


def test_a_dry_run_writes_nothing_and_tells_what_the_run_then_uses(run, scenes, tmp_path):
    options = {"init": run, "settings": {"steps": 1}, "device": "cpu"}
    planned = dformerpp.train(scenes, tmp_path / "run", dry_run=True, **options).settings
    assert not list(tmp_path.iterdir())
    assert planned["size"] == ("48x64", f"the weights {run / 'best'}")
    assert planned["lr"] == (1e-4, "default from weights")

    dformerpp.train(scenes, tmp_path / "run", **options)
    used = yaml.safe_load((tmp_path / "run/settings.yaml").read_text())
    assert {name: used.get(name, 0) for name in planned} == {name: choice.value for name, choice in planned.items()}
    assert used.keys() - planned.keys() == {"objective", "token_dropout", "teacher_share"}  # which it has no use for
    resumed = dformerpp.train(scenes, tmp_path / "run", resume=True, dry_run=True, device="cpu").settings
    assert resumed["lr"] == (1e-4, "the resumed run")


def test_every_condition_in_the_rules_is_known():
    assert {condition for rule in default_rules() for condition in rule.when} == CONDITIONS.keys()


def test_the_manuals_table_is_up_to_date():
    tool = runpy.run_path(str(REPOSITORY / "tools/settings_table.py"))
    assert tool["PAGE"].read_text("utf-8") == tool["current_page"](), "run `make docs`"
