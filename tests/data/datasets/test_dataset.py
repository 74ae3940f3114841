import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dformerpp import InputError
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.datasets.description import read_description
from dformerpp.data.datasets.holdout import hold_out
from dformerpp.data.datasets.splits import read_split
from dformerpp.data.readers.labels import IGNORED, Classes
from support import plan_for


def describe(tmp_path, text):
    (tmp_path / "dataset.yaml").write_text(text, "utf-8")
    return read_description(tmp_path / "dataset.yaml")


def paletted(values):
    image = Image.fromarray(np.array(values, np.uint8))
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
    return image


@pytest.mark.parametrize(
    ("classes", "ignore", "image", "expected"),
    [
        ([7, 0, 3], [255], Image.fromarray(np.array([[0, 3, 7, 255]], np.uint8)), [0, 1, 2, IGNORED]),
        ([1, 2], [0], paletted([[2, 1, 0, 0]]), [1, 0, IGNORED, IGNORED]),
        (range(1000), [], Image.fromarray(np.array([[999, 256, 0]], np.uint16)), [999, 256, 0]),
        ([0, 255], [], Image.fromarray(np.array([[True, False]])), [1, 0]),
        ([0, 1], [], Image.fromarray(np.array([[True, False]])), [1, 0]),
        ([4, 9], [], Image.fromarray(np.array([[[9] * 3, [4] * 3]], np.uint8)), [1, 0]),
        (
            ["#804080", "#0000FF"],
            ["#000000"],
            Image.fromarray(np.uint8([[[128, 64, 128], [0, 0, 255], [0, 0, 0]]])),
            [1, 0, IGNORED],
        ),
    ],
)
def test_label_files_become_class_numbers_and_back(classes, ignore, image, expected, tmp_path):
    classes = Classes(classes={value: f"class {value}" for value in classes}, ignore=ignore)
    image.save(tmp_path / "labels.png")
    assert classes.read(tmp_path / "labels.png").tolist() == [expected]
    classes.image(classes.values[None]).save(tmp_path / "ours.png")
    assert classes.read(tmp_path / "ours.png").tolist() == [list(range(len(classes.names)))]


def test_yaml_keeps_names_as_typed(tmp_path):
    description = describe(tmp_path, "\ufeffdepth_unit: 2e-4\r\nignore: 0\r\nclasses:\r\n  010: no\r\n  2:\xa01.10\r\n")
    assert (description.depth_unit, description.ignore) == (0.0002, (0,))
    assert description.names_by_value() == {2: "1.10", 10: "no"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("depth_units: mm\nclasses: {1: a}", "Did you mean 'depth_unit'"),
        ("classes:\n  1: a\n  1: b", "line 3: 1 is given twice"),
        ("classes:\n  1: a\n  01: b", "1 is given twice"),
        ("classes:\n  #804080: road", "colours quoted"),
        ("classes: [wall, floor]", "value: name"),
        ("classes: {1: a}\nignore: [1]", "both a class and ignored"),
        ("classes: {1: a, '#000000': b}", "mix numbers with colours"),
        ("classes: {wall: 1}", "whole number"),
        ("classes: {1: a}\ndepth_unit: feet", "depth unit must be"),
        ("classes: {1: a", "line 1"),
        ("", "no settings"),
    ],
)
def test_a_faulty_description_names_its_fault(text, message, tmp_path):
    with pytest.raises(InputError, match=f"dataset.yaml.*{message}"):
        describe(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "7\nroom/a b.1\n",
        "image_path,label\n7,1\nroom/a b.1,2\n",
        "\ufeff7.jpg\r\n\r\n  room\\a b.1.JPG  \r\n7\r\n",
        "RGB/7.jpg\tLabel/8.png\nRGB/room/a b.1.jpg Label/8.png",
        "# the best frames\n/data/set/RGB/7.png,8\n./room/a b.1 3\n,\n",
        '"RGB/7.jpg";"8"\n"room/a b.1"',
        "RGB/7 Label/8\nroom/a b.1 Label/8",
    ],
)
def test_lists_name_the_same_frames(text, tmp_path):
    (tmp_path / "train.txt").write_bytes(text.encode())
    assert read_split(tmp_path / "train.txt", {"7", "8", "room/a", "room/a b.1"}) == ["7", "room/a b.1"]


def test_a_list_that_names_no_frame_is_refused(tmp_path):
    (tmp_path / "train.txt").write_text("7\nRGB/9.jpg Label/7.png\n")
    with pytest.raises(InputError, match="line 2"):
        read_split(tmp_path / "train.txt", {"7"})


@given(st.integers(1, 900), st.floats(0, 0.5))
def test_held_out_frames_are_few_runs_of_the_right_total(count, share):
    held = sorted(map(int, hold_out({str(number): np.ones(2) for number in range(count)}, share)))
    assert len(set(held)) == len(held) == min(round(share * count), count - 1)
    assert (np.diff(held) > 1).sum() < 8


def test_the_frames_that_hold_a_rare_class_stay_in_training():
    common = {str(number): np.array([100, 0]) for number in range(50)}
    assert "25" in hold_out(common, 0.1)
    held = hold_out(common | {"25": np.array([90, 10])}, 0.1)
    assert len(held) == 5
    assert "25" not in held


def test_folders_pair_by_name_however_they_are_spelt(scenes, own_scenes):
    for old, new, pattern in (
        ("RGB", "images", "{}-color.PNG"),
        ("Depth", "depth", "{}.depth.png"),
        ("Label", "Masks", "mask_{}.png"),
    ):
        (own_scenes / new / "küche 1").mkdir(parents=True)
        (own_scenes / new / "._00001.png").write_bytes(b"junk")
        for file in (own_scenes / old).iterdir():
            file.rename(own_scenes / new / "küche 1" / pattern.format(file.stem))
        (own_scenes / old).rmdir()
    for listed in own_scenes.glob("*.txt"):
        listed.unlink()
    (own_scenes / "depth/küche 1/00003.depth.png").unlink()
    dataset = Dataset(own_scenes)
    ours, expected = dataset.read("küche 1/00004-color"), Dataset(scenes).read("00004")
    np.testing.assert_array_equal(ours.depth.values, expected.depth.values)
    np.testing.assert_array_equal(ours.labels, expected.labels)
    with pytest.raises(InputError, match=r"no depth file for .*00003-color"):
        dataset.require_files(dataset.listed_for_training())


@pytest.mark.parametrize(("path", "message"), [("masks/", "Rename all but one"), ("RGB/00001.jpg", "both frame")])
def test_ambiguity_is_refused(path, message, own_scenes):
    (own_scenes / path).mkdir() if path.endswith("/") else (own_scenes / path).touch()
    with pytest.raises(InputError, match=message):
        Dataset(own_scenes)


def test_frames_of_other_splits_are_never_trained_on(own_scenes, said):
    (own_scenes / "test.txt").write_text("00002\n")
    plan = plan_for(own_scenes)
    assert (len(plan.train), "00002" in plan.train) == (23, False)
    assert "Not training on 00002" in said()
    (own_scenes / "train.txt").unlink()
    assert len(Dataset(own_scenes).listed_for_training()) == 32 - 3 - 1


def test_three_equal_channels_of_sixteen_bits_are_not_cut_to_eight(tmp_path):
    cv2.imwrite(tmp_path / "labels.png", np.dstack([np.array([[0, 1, 300]], np.uint16)] * 3))
    assert Classes(classes={0: "a", 1: "b", 300: "c"}).read(tmp_path / "labels.png").tolist() == [[0, 1, 2]]


def test_a_pasted_description_reads_as_a_clean_one(tmp_path):
    description = describe(tmp_path, "```yaml\ndepth_unit:\nclasses:\n\t1: wall\n   2:\tfloor\n```\n")
    assert (description.depth_unit, description.names_by_value()) == (None, {1: "wall", 2: "floor"})
