"""Settings do what they say, and defaults follow the data."""

import numpy as np
import pytest
import torch

import dformerpp
from dformerpp import InputError
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.training.initial_weights import choose_model
from dformerpp.training.samples import Samples
from dformerpp.training.settings.request import Request
from dformerpp.training.tasks.segmentation import Segmentation
from support import QUICK, plan_for, tensors_of


def name_classes(root, names, unit="mm"):
    (root / "dataset.yaml").write_text(f"depth_unit: {unit}\nclasses: {dict(enumerate(names, 1))}", "utf-8")
    return root


@pytest.mark.parametrize(
    ("names", "unit", "init"),
    [
        (["Wall", "floor", "night_stand", "robot"], "mm", "nyu-small"),
        (["table", "object"], "mm", "none"),
        (["road", "pothole"], "inverse", "none"),
        (["wall", "floor", "person"], "raw", "none"),
    ],
)
def test_the_bundled_weights_are_the_start_only_for_scenes_like_theirs(names, unit, init, own_scenes):
    _, weights = choose_model(Request.parse("segment"), Segmentation(Dataset(name_classes(own_scenes, names, unit))))
    assert (weights.source if weights else "none") == init


def test_steps_and_epochs_must_agree(scenes, tmp_path):
    (recipe := tmp_path / "settings.yaml").write_text("steps: 4\nepochs: 1")
    assert (plan_for(scenes, recipe).steps, plan_for(scenes, recipe, epochs=3).steps) == (4, 12)
    recipe.write_text("steps: 4\nepochs: 3")
    with pytest.raises(InputError, match=r"both steps \(4\) and epochs \(3\)"):
        plan_for(scenes, recipe)


@pytest.mark.parametrize(
    ("setting", "frozen"), [({"encoder_lr": 0}, "encoder."), ({"freeze_depth": True}, "encoder.depth.")]
)
def test_frozen_means_unchanged(setting, frozen, scenes, tmp_path):
    settings = QUICK | {"model": "timm:test_resnet", "steps": 1} | setting
    run = dformerpp.train(scenes, tmp_path, settings=settings).run
    torch.manual_seed(0)
    first, last = dformerpp.create_model("timm:test_resnet", 8).state_dict(), tensors_of(run / "last")
    statistics = [key for key in last if key.endswith("running_mean")]
    assert {key for key in statistics if last[key].equal(first[key])} == {k for k in statistics if k.startswith(frozen)}
    assert all(last[key].equal(first[key]) for key in last if key.startswith(frozen))


@pytest.mark.parametrize("setting", ["checkpoint_activations", "freeze_depth", "token_dropout", "teacher_share"])
def test_a_setting_that_would_do_nothing_is_refused(setting, small_model, scenes):
    settings = {setting: 0.3 if setting.startswith("t") else True}
    with pytest.raises(InputError, match=setting):
        dformerpp.train(scenes, model=small_model, settings=settings, dry_run=True)


def test_a_mirrored_view_swaps_left_and_right(own_scenes):
    names = ["left wall", "right wall", *"abcdef"]
    plan = plan_for(name_classes(own_scenes, names), size=(48, 64), scales=(1,))
    dataset, seen = Dataset(own_scenes), set()
    samples = Samples(dataset, plan.train, plan.config, plan.settings, mirrored=plan.mirrored)
    for _, labels, index, view in map(samples.__getitem__, range(8)):
        truth, is_flipped = dataset.read(plan.train[index]).labels, bool(view[0, 0] < 0)
        np.testing.assert_array_equal(labels, np.where(truth < 2, 1 - truth, truth)[:, ::-1] if is_flipped else truth)
        seen.add(is_flipped)
    assert seen == {False, True}


def test_a_class_without_its_other_side_turns_mirroring_off_unless_it_is_asked_for(own_scenes):
    name_classes(own_scenes, ["left arrow", *"abcdefg"])
    assert (plan_for(own_scenes).settings.flip, plan_for(own_scenes, flip=True).settings.flip) == (False, True)
