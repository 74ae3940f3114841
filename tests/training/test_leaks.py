"""No scored frame shapes the weights, and where that cannot be had, the score says so."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import dformerpp
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.datasets.holdout import hold_out
from dformerpp.data.datasets.likeness import Groups, Likeness
from dformerpp.data.rendering.scenes import render_dataset, render_scene
from dformerpp.training.frame_choice import choose_frames
from support import QUICK, describe, plan_for, save

NAMINGS = {
    "in folders": lambda clip, frame: f"clip{clip}/{frame}",
    "numbered": lambda clip, frame: f"{10 * clip + frame:04d}",
    "with prefixes": lambda clip, frame: f"take{clip}_{frame}",
    "shuffled": lambda clip, frame: f"{(37 * (10 * clip + frame)) % 101}",
}


def write_clips(root, naming, clips=5, speed=0, seed=0):
    """Ten frames of each scene, with a sensor's noise, from a camera that pans by `speed` pixels a frame."""
    rng, clip_of = np.random.default_rng(seed), {}
    for clip in range(clips):
        scene = render_scene(100 * seed + clip, (48, 64 + 9 * speed))
        for frame in range(10):
            clip_of[name := naming(clip, frame)], view = clip, np.s_[:, speed * frame : speed * frame + 64]
            rgb, depth = scene.rgb[view], scene.depth[view]
            save(root / f"RGB/{name}.png", (rgb + rng.integers(-2, 3, rgb.shape)).clip(0, 255).astype(np.uint8))
            save(root / f"Depth/{name}.png", depth + (depth > 0) * rng.integers(0, 3, depth.shape, np.uint16))
            save(root / f"Label/{name}.png", scene.labels[view])
    describe(root)
    return clip_of


def train(dataset, out, small_model, **options):
    return dformerpp.train(dataset, out, settings=QUICK | {"model": small_model, "steps": 1}, **options)


@settings(max_examples=12)
@given(st.sampled_from(list(NAMINGS)), st.sampled_from([0, 2]), st.integers(0, 1000))
def test_no_held_out_frame_has_a_twin_in_training(tmp_path_factory, naming, speed, seed):
    root = tmp_path_factory.mktemp("clips")
    clip_of = write_clips(root, NAMINGS[naming], speed=speed * (naming != "shuffled"), seed=seed)
    chosen = choose_frames(Dataset(root), 0.1)
    assert (len(chosen.train), len(chosen.val), chosen.provenance.look_alikes) == (40, 10, ())
    assert {clip_of[name] for name in chosen.val}.isdisjoint(clip_of[name] for name in chosen.train)


@pytest.mark.parametrize("naming", ["in folders", "numbered"])
def test_under_a_fixed_camera_a_whole_take_is_held_out(naming, tmp_path):
    scene, rng, clip_of = render_scene(0, (48, 64)), np.random.default_rng(0), {}
    for clip, frame in np.ndindex(5, 10):
        clip_of[name := NAMINGS[naming](clip, frame)] = clip
        rgb = (scene.rgb + rng.integers(-2, 3, scene.rgb.shape)).clip(0, 255).astype(np.uint8)
        rgb[20:25, 10 * clip : 10 * clip + 5] = 255
        for role, pixels in ("RGB", rgb), ("Depth", scene.depth + frame + 10 * clip), ("Label", scene.labels):
            save(tmp_path / role / f"{name}.png", pixels)
    chosen = choose_frames(Dataset(describe(tmp_path)), 0.1)
    assert (len(chosen.val), len({clip_of[name] for name in chosen.val})) == (10, 1)
    assert len(chosen.provenance.look_alikes) == 10


def test_where_no_clip_can_be_held_out_the_score_says_so(small_model, tmp_path):
    write_clips(tmp_path / "data", NAMINGS["in folders"], clips=2)
    result = train(tmp_path / "data", tmp_path / "run", small_model)
    for scores in result.scores, dformerpp.evaluate(tmp_path / "data", result):
        assert (len(scores.frame_accuracy), scores.as_dict()["look_alike_frames"]) == (2, 2)
        assert "flatter" in scores.caveats()[0]


def test_a_test_list_that_cuts_through_a_clip_is_flagged(small_model, tmp_path):
    write_clips(root := tmp_path / "data", NAMINGS["numbered"])
    (root / "test.txt").write_text("\n".join(["0003", "0013", *(f"{number:04d}" for number in range(40, 50))]))
    (root / "val.txt").write_text("\n".join(f"{number:04d}" for number in range(30, 40)))
    assert dformerpp.evaluate(root, train(root, tmp_path / "run", small_model)).look_alike_frames == 2


def test_a_clip_with_the_only_frames_of_a_class_stays_in_training():
    clips = {str(number): number // 10 for number in range(50)}
    pixels = {name: np.array([100, 50 * (clip == 2)]) for name, clip in clips.items()}
    assert len(held := hold_out(pixels, 0.1, [clips, {name: int(name) for name in clips}])) == 10
    assert {clips[name] for name in held} in ({0}, {1}, {3}, {4})


def test_a_few_odd_frames_beside_one_vast_group_are_no_hold_out():
    pixels = {str(number): np.array([1, number < 45]) for number in range(50)}
    assert any(pixels[name][1] for name in hold_out(pixels, 0.1, [{name: int(name) // 45 for name in pixels}]))


def test_a_few_new_frames_are_not_all_held_out():
    pixels = {str(number): np.ones(1) for number in range(105)}
    assert len(hold_out(pixels, 0.1, barred=[str(number) for number in range(100)])) == 1


def test_different_scenes_are_not_grouped():
    groups = Groups.of({str(seed): Likeness.of(render_scene(seed, (24, 32)).rgb) for seed in range(200)})
    assert len(set(groups.named.values())) == 200


@pytest.mark.parametrize(("suffix", "options"), [(".png", {"compress_level": 9}), (".bmp", {}), (".jpg", {})])
def test_a_test_frame_that_was_saved_again_is_not_trained_on(suffix, options, own_scenes):
    Image.open(own_scenes / "RGB/00000.png").save(own_scenes / f"RGB/copy{suffix}", **options)
    for role in "Depth", "Label":
        shutil.copy(own_scenes / role / "00000.png", own_scenes / role / "copy.png")
    (own_scenes / "test.txt").write_text("copy")
    assert plan_for(own_scenes).train == tuple(f"{number:05d}" for number in range(1, 24))


def test_evaluate_knows_a_trained_frame_by_its_pixels(run, own_scenes):
    Image.open(own_scenes / "RGB/00000.png").save(own_scenes / "RGB/00030.png", compress_level=9)
    assert dformerpp.evaluate(own_scenes, run).trained_frames == 1


def test_the_test_frames_never_pick_the_weights(own_scenes, small_model, tmp_path):
    shutil.copy(own_scenes / "test.txt", own_scenes / "val.txt")
    result = train(own_scenes, tmp_path / "run", small_model)
    validated = list(result.scores.frame_accuracy)
    assert validated
    assert set(validated) < set(Dataset(own_scenes).splits["train"])
    assert list(dformerpp.evaluate(own_scenes, result, split="val").frame_accuracy) == validated
    assert not dformerpp.evaluate(own_scenes, result).leak_caveats()


def test_test_frames_that_an_earlier_run_validated_on_are_flagged(run, own_scenes):
    (own_scenes / "val.txt").replace(own_scenes / "test.txt")
    assert dformerpp.evaluate(own_scenes, run).validated_frames == 3


def test_with_more_frames_the_old_hold_out_stays_and_grows_by_unseen_ones(small_model, tmp_path):
    for name, count in ("first", 20), ("more", 40):
        render_dataset(tmp_path / name, {"train": count}, size=(32, 32))
    first = train(tmp_path / "first", tmp_path / "run", small_model)
    old, new = set(first.scores.frame_accuracy), set(plan_for(tmp_path / "more", model=None, init=str(first.run)).val)
    assert (len(old), len(new), old < new) == (2, 4, True)
    assert min(new - old) >= "00020"
