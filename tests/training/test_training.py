import csv
import errno
import os
import signal
from collections import Counter

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import dformerpp
from dformerpp import InputError
from dformerpp.claims import claimed
from dformerpp.data.rendering.scenes import render_dataset
from dformerpp.training.optimizers import create_optimizer, learning_rate
from dformerpp.training.run_folder import RunFolder
from dformerpp.training.samples import Order
from dformerpp.training.settings.fields import Settings, steps_per_epoch
from dformerpp.training.settings.recipes import read_recipe
from dformerpp.training.tasks.segmentation import Segmentation
from dformerpp.training.trainer import Trainer
from dformerpp.weights.format import build_model
from dformerpp.weights.sources import load_weights
from support import QUICK, assert_same_weights, plan_for, tensors_of


def train(dataset, out, settings=(), **options):
    return dformerpp.train(dataset, out, settings=QUICK | dict(settings), device="cpu", **options)


def metrics(run):
    return list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))


def at_step(monkeypatch, step, action):
    update = Trainer._update

    def update_and_act(trainer, *arguments):
        if trainer.checkpoint.step == step:
            action(trainer)
        return update(trainer, *arguments)

    monkeypatch.setattr(Trainer, "_update", update_and_act)


def test_a_run_learns_and_holds_what_it_promises(run, scenes):
    rows = metrics(run)
    assert float(rows[-1]["loss"]) < 0.6 * float(rows[0]["loss"])
    best = max(float(row["val_miou"]) for row in rows if row["val_miou"])
    assert dformerpp.evaluate(scenes, run, split="val", device="cpu").miou == best
    assert "Training curves" in (run / "report.html").read_text()
    assert list((run / "tensorboard").glob("events.out.tfevents.*"))
    assert read_recipe(run / "settings.yaml").steps == 80


def test_every_parameter_trains(run):
    torch.manual_seed(0)
    model = build_model(load_weights(run).config)
    trained = tensors_of(run / "last")
    assert [name for name, first in model.named_parameters() if (trained[name] - first).abs().max() < 1e-6] in (
        [],
        # A constant added to every score of a softmax has no effect, and so no gradient.
        ["encoder.stages.3.blocks.0.attention.position_bias.output.bias"],
    )
    groups = create_optimizer(model, Settings()).param_groups
    decayed, undecayed = (
        {id(p) for g in groups if g["weight_decay"] == rate for p in g["params"]} for rate in (0.01, 0)
    )
    assert decayed | undecayed == {id(parameter) for parameter in model.parameters()}
    assert decayed == {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Linear | torch.nn.Conv2d)}


def test_the_papers_recipe(own_scenes, tmp_path):
    (own_scenes / "val.txt").unlink()
    with pytest.raises(InputError, match="--init none"):
        dformerpp.train(own_scenes, tmp_path / "run", recipe="paper-nyu")
    overrides = {"init": "none", "model": "dformerpp-base"}
    plan = plan_for(own_scenes, "paper-nyu", **overrides)
    settings = plan.settings
    assert (len(plan.train), plan.val, settings.keep, plan.config.size) == (24, (), "last", None)
    assert (settings.steps, settings.batch_size, settings.drop_path, settings.crop) == (500 * 4, 8, 0.4, (480, 640))
    assert settings.scales == (0.5, 0.75, 1, 1.25, 1.5, 1.75)
    nyu = settings.model_copy(update={"steps": 500 * steps_per_epoch(795, 8)})
    rates = [learning_rate(nyu, step) for step in (499, 1000, 25_000)]
    assert rates == pytest.approx([3e-5, 6e-5 * 0.98**0.9, 6e-5 * 0.5**0.9])


@pytest.mark.parametrize("keep", ["last", None])
def test_no_checkpoint_is_picked_against_the_setting_or_by_a_few_frames(keep, scenes, tmp_path):
    run = train(scenes, tmp_path / "run", {"keep": keep}).run
    assert not (run / "best").exists()
    assert load_weights(run).source == str(run / "last")


def test_an_epoch_shows_every_frame():
    samples = Order(21, Settings(batch_size=8))
    epochs = [[samples.frame_at(position) for position in range(start, start + 24)] for start in (0, 24)]
    assert all(sorted(Counter(epoch).values()) == [1] * 18 + [2] * 3 for epoch in epochs)
    assert epochs[0] != epochs[1]


def test_accumulation_gives_the_gradient_of_the_whole_batch(scenes, tmp_path, monkeypatch):
    forward = Segmentation.forward
    monkeypatch.setattr(
        Segmentation, "forward", lambda self, *batch: forward(self.eval(), *batch)
    )  # no batch statistics

    def first_moments(accumulate):
        run = train(
            scenes, tmp_path / str(accumulate), {"steps": 1, "clip": 0, "scales": "0.5,1.5", "accumulate": accumulate}
        ).run
        return torch.cat([state["exp_avg"].flatten() for state in RunFolder(run).load().optimizer["state"].values()])

    whole = first_moments(1)
    assert (first_moments(3) - whole).norm() < 1e-4 * whole.norm()


@pytest.mark.parametrize("settings", [{"workers": 2}, {"checkpoint_activations": True}, {"save_minutes": 0}])
def test_how_the_machine_is_used_changes_no_weight(settings, scenes, tmp_path):
    assert_same_weights(
        train(scenes, tmp_path / "a").run / "last", train(scenes, tmp_path / "b", settings).run / "last"
    )


def test_bf16_trains_like_fp32(scenes, tmp_path):
    losses = [float(metrics(train(scenes, tmp_path / p, {"precision": p}).run)[0]["loss"]) for p in ("bf16", "fp32")]
    assert 0 < abs(losses[0] - losses[1]) < 0.1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_resumed_run_ends_the_same(number, scenes, tmp_path, monkeypatch):
    settings = {"steps": 9, "validations": 3}
    unbroken = train(scenes, tmp_path / "unbroken", settings).run
    at_step(monkeypatch, 3, lambda _: signal.raise_signal(number))
    with pytest.raises(dformerpp.Interrupted, match="--resume"):
        train(scenes, tmp_path / "run", settings)
    assert RunFolder(tmp_path / "run").load().step == 4
    run = dformerpp.train(scenes, tmp_path / "run", resume=True, device="cpu").run
    for kept in "best", "last":
        assert_same_weights(run / kept, unbroken / kept)
    assert metrics(run) == metrics(unbroken)


def test_a_full_disk_leaves_the_last_checkpoint_whole(scenes, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    at_step(monkeypatch, 2, lambda _: monkeypatch.setattr(os, "fsync", full))
    with pytest.raises(OSError, match="No space"):
        train(scenes, tmp_path / "run", {"save_minutes": 0})
    state = RunFolder(tmp_path / "run").load()
    assert state.step == 2
    torch.testing.assert_close(tensors_of(tmp_path / "run/last"), dict(state.model))
    assert not list((tmp_path / "run").rglob("*.partial"))


def test_a_non_finite_loss_stops_before_anything_is_spoilt(scenes, tmp_path, monkeypatch):
    at_step(monkeypatch, 2, lambda trainer: trainer.task.model.head.classifier.bias.data.fill_(torch.inf))
    with pytest.raises(InputError, match="not finite at step 3"):
        train(scenes, tmp_path / "run", {"save_minutes": 0})
    assert RunFolder(tmp_path / "run").load().step == 2
    assert all(tensor.isfinite().all() for tensor in tensors_of(tmp_path / "run/last").values())


def test_a_batch_of_ignored_pixels_has_zero_loss(own_scenes, tmp_path):
    with (own_scenes / "dataset.yaml").open("a") as description:
        description.write("ignore: [0]\n")
    for number in range(1, 24):
        Image.fromarray(np.zeros((48, 64), np.uint8)).save(own_scenes / f"Label/{number:05d}.png")
    losses = [float(row["loss"]) for row in metrics(train(own_scenes, tmp_path / "run").run)]
    assert 0 in losses
    assert np.isfinite(losses).all()


def test_a_run_is_never_overwritten_or_resumed_as_another(own_scenes, tmp_path):
    run = train(own_scenes, tmp_path / "run").run
    before = (run / "state.pt").read_bytes()
    with pytest.raises(InputError, match="already holds a run"):
        train(own_scenes, run)
    with pytest.raises(InputError, match=r"lr 0\.001, not 0\.5"):
        train(own_scenes, run, {"lr": "5e-1"}, resume=True)
    with pytest.raises(InputError, match="holds files and no run"):
        train(own_scenes, own_scenes, resume=True)
    with claimed(run), pytest.raises(InputError, match="Another process"):
        train(own_scenes, run, resume=True)
    Image.new("L", (64, 48), 1).save(own_scenes / "Label/00000.png")
    with pytest.raises(InputError, match="not those that"):
        train(own_scenes, run, resume=True)
    assert (run / "state.pt").read_bytes() == before


def test_classes_that_match_by_name_keep_their_classifier(run, own_scenes, tmp_path, said):
    (own_scenes / "dataset.yaml").write_text("ignore: [4, 5, 6, 7, 8]\nclasses: {1: Floor, 2: robot, 3: wall}")
    (own_scenes / "train.txt").write_text("00028\n00029\n")
    (own_scenes / "test.txt").write_text("00000\n")
    tuned = dformerpp.train(own_scenes, tmp_path / "tuned", init=run, settings={"steps": 1, "lr": 1e-9}).run
    ours, theirs = tensors_of(tuned / "last"), tensors_of(run / "best")
    assert ours["head.classifier.weight"].shape == (3, 128)
    for key in "head.classifier.weight", "head.classifier.bias":
        torch.testing.assert_close(ours[key][[0, 2]], theirs[key][[1, 0]])
    assert not torch.allclose(ours["head.classifier.weight"][1], theirs["head.classifier.weight"][1], atol=0.01)
    torch.testing.assert_close(ours["head.align.weight"], theirs["head.align.weight"])
    assert "The 2 that match by name keep their classifier. These start anew: robot." in said()
    assert yaml.safe_load((tuned / "settings.yaml").read_text())["size"] == "48x64"
    assert dformerpp.evaluate(own_scenes, tuned).trained_frames == 1  # the first run saw it


def test_the_crop_follows_the_frames_shape_and_not_that_of_init(run, tmp_path):
    render_dataset(tmp_path, {"train": 1}, size=(128, 72))
    plan = plan_for(tmp_path, init=run)
    assert (plan.config.size, plan.config.reference_size) == ((48, 64), (64, 36))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batchsize": 2, "sead": 1}, "(?s)Did you mean 'batch_size'.*Did you mean 'seed'"),
        ({"size": "240"}, "HEIGHTxWIDTH"),
        ({"crop": "8x8"}, "between 32"),
        ({"lr": "nan"}, "finite"),
        ({"steps": 0}, "steps is 0"),
        ({"accumulate": 5}, "cannot be split"),
        ({"precision": "fp16"}, "for GPUs"),
        ({"model": "nano"}, "dformerpp-nano"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, message, scenes, tmp_path):
    with pytest.raises(InputError, match=message):
        train(scenes, tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


def test_a_recipe_file_reads_numbers_as_people_write_them(tmp_path):
    (tmp_path / "mine.yaml").write_text("lr: 6e-5\nsteps: 10_000\nsize: 240 x 320\ncrop: [200, 300]\nflip: no\n")
    recipe = read_recipe(tmp_path / "mine.yaml")
    assert (recipe.lr, recipe.steps, recipe.size, recipe.crop, recipe.flip) == (
        6e-5,
        10_000,
        (240, 320),
        (200, 300),
        False,
    )
