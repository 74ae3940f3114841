"""Settings do what they say, defaults follow the data, and the library leaves its caller alone."""

import logging
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import dformerpp
from dformerpp import InputError, console
from dformerpp.data.dataset import Dataset
from dformerpp.data.mirroring import mirrored_numbers, one_sided
from dformerpp.inference.passes import Passes, run_passes
from dformerpp.training.samples import Samples
from dformerpp.training.settings import read_recipe
from dformerpp.training.start import make_start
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
    dataset = Dataset(name_classes(own_scenes, names, unit))
    assert make_start(read_recipe(None), {}, dataset=dataset).settings.init == init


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


def test_the_depth_stream_has_nothing_of_the_colour_backbone():
    model = dformerpp.create_model("timm:hgnetv2_b0")
    model.encoder.rgb.depth_conv = model.head.depthwise = torch.nn.Identity()
    assert model.depth_stream() == [model.encoder.depth]


def test_compile_reaches_every_encoder(monkeypatch):
    compiled = []
    monkeypatch.setattr(torch.nn.Module, "compile", lambda module, **_: compiled.append(module))
    for name in "dformerpp-dino-small", "timm:test_resnet":
        (model := dformerpp.create_model(name)).compile_blocks()
        reached = sum(parameter.numel() for module in compiled for parameter in module.parameters())
        assert reached > 0.9 * sum(parameter.numel() for parameter in model.encoder.parameters())
        compiled.clear()


@pytest.mark.parametrize("setting", ["checkpoint_activations", "freeze_depth", "token_dropout", "teacher_share"])
def test_a_setting_that_would_do_nothing_is_refused(setting, small_model, scenes):
    with pytest.raises(InputError, match=setting):
        plan_for(scenes, model=small_model, **{setting: 0.3 if setting.startswith("t") else True})


@pytest.mark.parametrize(
    ("names", "mirrored", "unpaired"),
    [
        (["background", "left_hand", "right_hand"], (0, 2, 1), []),
        (["RightArm", "leftarm", "upright", "Left Leg"], (1, 0, 2, 3), ["Left Leg"]),
        (["eye-l", "eye-r", "L", "R", "\u5de6\u624b", "\u53f3\u624b"], (1, 0, 2, 3, 5, 4), []),
        (["wall", "copyright", "leftovers"], None, []),
    ],
)
def test_classes_of_one_side_are_known_by_name(names, mirrored, unpaired):
    assert (mirrored_numbers(names), one_sided(names)) == (mirrored, unpaired)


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


def test_the_flipped_pass_of_a_protocol_swaps_them_back():
    def which_side_is_bright(images):
        left = (images[..., :16].mean((1, 2, 3)) - images[..., 16:].mean((1, 2, 3)))[:, None, None, None]
        return 20 * torch.cat([left, -left], 1).expand(-1, -1, 8, 8)

    inputs = (torch.arange(32) < 16).float().expand(1, 4, 32, 32)
    scores = run_passes(which_side_is_bright, inputs, Passes(scales=(1,)), (32, 32), (32, 32), (1, 0))
    assert scores.dense()[0].min() > 0.99


def test_an_estimate_leaves_out_what_happens_once(monkeypatch, said):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with console.progress("Training", 612) as advance:
        for seconds in 20, 4, *[0.5] * 10:
            clock.now += seconds
            advance()
    assert "Training will take about 5 min" in said()


def test_the_documented_subpackage_needs_no_import_of_its_own():
    subprocess.run([sys.executable, "-c", "import dformerpp; dformerpp.models.RGBDEncoder"], check=True)


def test_a_module_as_weights_is_told_what_to_do(run, scenes):
    module = dformerpp.load_model(run)
    for use in dformerpp.Segmenter, lambda weights: dformerpp.evaluate(scenes, weights):
        with pytest.raises(InputError, match="run or folder that they came from"):
            use(module)


def test_training_leaves_the_callers_random_numbers_and_threads_alone(small_model, scenes, tmp_path):
    before = torch.get_rng_state(), torch.get_num_threads()
    dformerpp.train(scenes, tmp_path, settings=QUICK | {"model": small_model, "workers": 2})
    assert (torch.get_rng_state().equal(before[0]), torch.get_num_threads()) == (True, before[1])


def test_a_warning_reaches_the_applications_logging_and_the_terminal_once(capsys, caplog):
    console.log.warning("first")
    logging.root.addHandler(printer := logging.StreamHandler())
    console.log.warning("second")
    logging.root.removeHandler(printer)
    assert (capsys.readouterr().err, caplog.messages) == ("Warning: first\nsecond\n", ["first", "second"])
