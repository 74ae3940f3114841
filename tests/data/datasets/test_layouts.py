"""Datasets as their makers publish them."""

import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

import dformerpp
from dformerpp import InputError
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.datasets.pairing import pair
from dformerpp.data.rendering.scenes import render_scene
from support import describe, plan_for, save

SCENES = [render_scene(seed, (32, 40)) for seed in range(4)]
SPLITS = ("train", "train", "val", "test")


def write(root, *templates, more=""):
    for number, scene in enumerate(SCENES):
        fields = {"n": number, "clip": number // 2, "k": number % 2, "split": SPLITS[number]}
        for template, pixels in zip(templates, (scene.rgb, scene.depth, scene.labels), strict=True):
            save(root / template.format(**fields), pixels)
    return describe(root, more)


def scenes_of(dataset, names):
    """Which scene each frame shows, once its depth and labels have proved to be that scene's too."""
    found = []
    for frame in map(dataset.read, names):
        (number,) = (n for n, scene in enumerate(SCENES) if np.array_equal(scene.rgb, frame.rgb))
        np.testing.assert_allclose(np.nan_to_num(frame.depth.values), SCENES[number].depth / 1000, rtol=1e-6)
        np.testing.assert_array_equal(frame.labels + 1, SCENES[number].labels)
        found.append(number)
    return sorted(found)


@pytest.mark.parametrize(
    "templates",
    [
        ("rgb/left00000{n}.png", "depth/depth00000{n}.png", "labels/left00000{n}.png"),
        ("{n}-color.png", "{n}-depth.png", "{n}-label.png"),
        ("frames/{n}.png", "frames/{n}_depth.png", "frames/{n}_mask.png"),
        ("images/{n}-color.png", "images/{n}-depth.png", "images/{n}-label.png"),
        ("scene{clip}/{k}-color.png", "scene{clip}/{k}-depth.png", "scene{clip}/{k}-label.png"),
        ("c{clip}/color/{k}.png", "c{clip}/depth/{k}.png", "c{clip}/masks/{k}.png"),
        ("left/rgb/{n}.png", "left/depth/{n}.png", "left/label/{n}.png"),
        ("day/c{clip}/rgb/{k}.png", "day/c{clip}/depth/{k}.png", "day/c{clip}/label/{k}.png"),
        ("rgb/130503110{n}.175304.png", "depth/130503110{n}.160407.png", "labels/130503110{n}.175304.png"),
    ],
)
def test_usual_layouts_need_no_pattern(templates, tmp_path):
    dataset = Dataset(write(tmp_path, *templates))
    assert scenes_of(dataset, dataset.listed_for_training()) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "templates",
    [
        ("images/{split}/{k}.png", "depth/{split}/{k}.png", "labels/{split}/{k}.png"),
        ("images/{split}/{k}.png", "depth/{split}/{k}.png", "annotations/{split}/{k}.png"),
        ("img_dir/{split}/{k}.png", "depth/{split}/{k}.png", "ann_dir/{split}/{k}.png"),
        ("{split}/images/{k}.png", "{split}/depth/{k}.png", "{split}/masks/{k}.png"),
    ],
)
def test_folders_named_for_the_splits_are_the_splits(templates, tmp_path):
    dataset = Dataset(write(tmp_path, *templates))
    assert {split: scenes_of(dataset, names) for split, names in dataset.splits.items()} == {
        "train": [0, 1],
        "val": [2],
        "test": [3],
    }
    assert scenes_of(dataset, plan_for(tmp_path).train) == [0, 1]


def test_a_list_goes_before_a_folders_name_and_a_test_folder_is_never_trained_on_unasked(tmp_path):
    write(tmp_path, "rgb/{split}/{k}.png", "depth/{split}/{k}.png", "labels/{split}/{k}.png")
    (tmp_path / "test.txt").write_text("train/0")
    assert Dataset(tmp_path).listed_for_training() == ["train/1"]
    (tmp_path / "train.txt").write_text("test/1")
    assert Dataset(tmp_path).splits == {"train": ["test/1"], "val": ["val/0"], "test": ["train/0"]}


@pytest.mark.parametrize("inside", ["", "VOCdevkit/VOC2012/"])
def test_pascal_voc(inside, tmp_path):
    write(tmp_path, *(f"{inside}{folder}/2007_{{n}}.png" for folder in ("JPEGImages", "Depth", "SegmentationClass")))
    save(tmp_path / inside / "JPEGImages/only_boxes.png", SCENES[0].rgb[::-1])
    for path, text in {
        "Annotations/2007_0.xml": "",
        "ImageSets/Segmentation/train.txt": "2007_0\n2007_1\n",
        "ImageSets/Segmentation/val.txt": "2007_3\n",
    }.items():
        (tmp_path / inside / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / inside / path).write_text(text)
    plan, dataset = plan_for(tmp_path), Dataset(tmp_path)
    assert (scenes_of(dataset, plan.train), scenes_of(dataset, plan.val)) == ([0, 1], [3])


@pytest.mark.parametrize(
    ("templates", "patterns"),
    [
        (
            ("r{clip}/cam0/{k}.png", "r{clip}/z/{k}.png", "truth/r{clip}/{k}.png"),
            ("*/cam0/*.png", "*/z/*.*", "truth/*/*"),
        ),
        (
            ("a/r{clip}/r{clip}_{k}.png", "b/{k}-r{clip}.png", "c/r{clip}/{k}.png"),
            ("a/{take}/{take}_{n}.png", "b/{n}-{take}.png", "c\\{take}\\{n}.png"),
        ),
        (("x/{n}.png", "x/{n}_z.png", "x/{n}_t.png"), ("**/*.png", "**/*_z.png", "**/*_t.png")),
        (("{n}_c.png", "{n}.png", "{n}_t.png"), ("*_c.png", "*.png", "*_t.png")),
        (("a/{clip}/{k}.png", "b/{clip}/{k}.png", "c/{clip}/{k}.png"), ("a", "b/", "./c")),
    ],
)
def test_patterns_find_any_layout(templates, patterns, tmp_path):
    dataset = Dataset(
        write(tmp_path, *templates, more="paths:\n  rgb: '{}'\n  depth: '{}'\n  label: '{}'".format(*patterns))
    )
    assert scenes_of(dataset, dataset.colour_files) == [0, 1, 2, 3]
    (tmp_path / "test.txt").write_text(templates[0].format(n=3, clip=1, k=1))
    assert scenes_of(dataset, Dataset(tmp_path).splits["test"]) == [3]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("{rgb: 'a/*.png', depth: 'b/*/*.png'}", "same wildcards"),
        ("{rgb: 'a/*.jpg', depth: 'b/*.png', label: 'c/*.png'}", r"matches the rgb pattern.*a/0\.png"),
        ("\n  rgb: */a.png", "needs quotes"),
        ("{rgb: '*a*a*a*a*a*b'}", "too many wildcards"),
        ("", r"no RGB/ folder\. It holds a/, b/, c/.*paths:"),
    ],
)
def test_a_layout_that_is_not_found_says_what_is_there(paths, message, tmp_path):
    report = dformerpp.check(write(tmp_path, "a/{n}.png", "b/{n}.png", "c/{n}.png", more=f"paths: {paths}"), None)
    assert report.statistics["folders"] == ["a", "b", "c"]
    with pytest.raises(InputError, match=message):
        Dataset(tmp_path)


def test_a_moment_pairs_once_and_only_within_20_ms():
    depth = {name: name for name in ("1305031102.110000", "1305031102.500000", "b/1305031102.800000", "1001")}
    colour = ["1305031102.100000", "1305031102.115000", "1305031102.530000", "a/1305031102.800000", "1002"]
    assert pair(colour, depth) == {"1305031102.115000": "1305031102.110000"}


def test_the_depth_of_a_right_camera_is_not_given_to_the_left_one():
    assert not pair(["left_1"], {"1": "1", "right_1": "right_1"})


def test_pfm_and_npz_are_read_in_a_folder_but_never_before_another_file(own_scenes):
    expected = [Dataset(own_scenes).read(f"0000{number}").depth.values for number in range(3)]
    stored = [np.asarray(Image.open(own_scenes / f"Depth/0000{number}.png"), np.float32) for number in range(3)]
    cv2.imwrite(str(own_scenes / "Depth/00000.pfm"), stored[0])
    np.savez_compressed(own_scenes / "Depth/00001.npz", depth=stored[1], confidence=stored[0])
    np.savez(own_scenes / "Depth/00002.npz", stored[0])
    for number in range(2):
        (own_scenes / f"Depth/0000{number}.png").unlink()
    for number in range(3):
        np.testing.assert_array_equal(Dataset(own_scenes).read(f"0000{number}").depth.values, expected[number])


def test_labels_as_text_are_named_as_such(own_scenes):
    for file in (own_scenes / "Label").iterdir():
        file.rename(file.with_suffix(".txt"))
    with pytest.raises(InputError, match=r"\.txt, text, such as YOLO's labels, is not one that this command takes"):
        Dataset(own_scenes)


@pytest.mark.parametrize(
    ("name", "kind"), [("a.bag", "recording"), ("a.mp4", "video"), ("a.raw", "shape"), ("a.csv", "table")]
)
def test_other_formats_are_named_and_not_called_damaged(name, kind, segmenter, scene, tmp_path):
    (tmp_path / name).write_bytes(b"1,2,3\n" * 50)
    for arguments in [tmp_path / name], [scene.rgb, tmp_path / name]:
        with pytest.raises(InputError, match=rf"{kind}.* is not one that this command takes.*\.npy"):
            segmenter.predict(*arguments)


def test_predict_takes_one_folder_with_both_roles(run, segmenter, tmp_path):
    frames = write(tmp_path / "frames", "{n}-color.png", "{n}-depth.png", "{n}-label.png")
    written = dformerpp.predict(frames, frames, out=tmp_path / "out", weights=run)
    for file, scene in zip(written, SCENES, strict=True):
        np.testing.assert_array_equal(Image.open(file), segmenter.predict(scene.rgb, scene.depth).labels)
    for file in frames.glob("*-depth.png"):
        shutil.move(file, tmp_path)
    with pytest.raises(InputError, match="both colour and depth"):
        dformerpp.predict(frames, frames, out=tmp_path / "out", weights=run)
