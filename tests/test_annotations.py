import base64
import io
import json
from itertools import groupby

import numpy as np
import pycocotools.mask
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dformerpp
from dformerpp import InputError
from dformerpp.data.dataset import Dataset
from dformerpp.data.scenes import render_scene
from dformerpp.preparation import coco

SIZE = (24, 32)


def save_frames(source, names, images="."):
    for seed, name in enumerate(names):
        scene = render_scene(seed, SIZE)
        for path, pixels in (source / images / name, scene.rgb), (source / "depth" / name.split("/")[-1], scene.depth):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"{path}.png")


def encoded(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def labelme(path, shapes, **fields):
    shapes = [dict(zip(("label", "shape_type", "points", "mask"), shape, strict=False)) for shape in shapes]
    stored = {"shapes": shapes, "imagePath": f"{path.stem}.png", "imageHeight": 24, "imageWidth": 32} | fields
    path.write_text(json.dumps(stored), "utf-8-sig")


def labels_of(dataset, name):
    return np.asarray(Image.open(dataset / "Label" / f"{name}.png"))


def test_labelme_shapes_become_labels(tmp_path, said):
    source, out = tmp_path / "source", tmp_path / "out"
    save_frames(source, ["a 1.5", "b", "c", "forgotten"])
    (source / "camera.json").write_text('{"fx": 500}')
    labelme(
        source / "a 1.5.json",
        [
            ("Tisch ä", "rectangle", [[20, 12], [2, 2]]),
            ("cup", "polygon", [[4, 4], [8, 4], [8, 6], [4, 6]]),
            ("__ignore__", None, [[25, -5], [40, -5], [40, 3], [25, 3]]),
            ("cup", "mask", [[1, 20], [3, 21]], encoded(np.uint8([[1, 0, 1], [0, 1, 0]]))),
            ("wire", "line", [[0, 0], [9, 9]]),
        ],
        imagePath="..\\old name.png",
    )
    labelme(source / "b.json", [("Cup ", "circle", [[15, 12], [15, 20]])], imagePath="c.png")
    rgb = np.asarray(Image.open(source / "c.png"))
    labelme(source / "c.json", [], imageData=encoded(rgb))
    (source / "c.png").unlink()
    dformerpp.prepare("labelme", source, out, depth_unit="mm")

    dataset = Dataset(out)
    assert dataset.classes.names_by_value() == {0: "background", 1: "cup", 2: "Tisch ä"}
    assert (dataset.classes.ignore, dataset.depth_unit) == ((255,), 0.001)
    expected = np.zeros(SIZE, np.uint8)
    expected[2:13, 2:21], expected[4:7, 4:9], expected[:4, 25:], expected[[20, 20, 21], [1, 3, 2]] = 2, 1, 255, 1
    np.testing.assert_array_equal(labels_of(out, "a 1.5"), expected)
    distance = np.hypot(*(np.mgrid[:24, :32] - np.array([12, 15])[:, None, None]))
    assert (labels_of(out, "b")[distance < 7.5].min(), labels_of(out, "b")[distance > 9].max()) == (1, 0)
    np.testing.assert_array_equal(dataset.read("c").rgb, rgb)
    assert (out / "Depth/b.png").read_bytes() == (source / "depth/b.png").read_bytes()
    assert all(words in said() for words in ("forgotten.png, so that is left out", "no area"))
    assert not dformerpp.check(out, None).faults


def test_a_failed_conversion_is_no_dataset_and_a_finished_one_is_never_replaced(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    save_frames(source, ["a", "b"])
    labelme(source / "a.json", box := [("cup", "rectangle", [[1, 1], [3, 3]])])
    labelme(source / "b.json", box, imageHeight=32, imageWidth=24)
    with pytest.raises(InputError, match=r"b\.json was drawn on 32x24"):
        dformerpp.prepare("labelme", source, out)
    assert not (out / "dataset.yaml").exists()
    labelme(source / "b.json", box)
    (source / "a.json").unlink()
    dataset = Dataset(dformerpp.prepare("labelme", source, out, ignore_unlabelled=True))
    assert (list(dataset.colour_files), dataset.classes.names, dataset.classes.ignore) == (["b"], ["cup"], (0,))
    for taken in out, source:
        with pytest.raises(InputError, match="not empty"):
            dformerpp.prepare("labelme", source, taken)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda source: (source / "depth/a.png").rename(source / "depth/z.png"), r"no depth for .*a\.png"),
        (lambda source: (source / "depth").rename(source / "z"), "--depth"),
        (lambda source: (source / "a.png").unlink(), "image that is missing"),
        (lambda source: (source / "a.json").write_text('{"shapes": ['), "not whole JSON"),
        (lambda source: (source / "a.json").write_text('{"shapes": [{}]}'), "lacks 'label'"),
        (lambda source: labelme(source / "a.json", [("cup", "polygon", [[0, 0], [1e12, 1], [3, 3]])]), "far outside"),
    ],
)
def test_faulty_annotations_are_refused_by_name(spoil, message, tmp_path):
    save_frames(tmp_path / "source", ["a"])
    labelme(tmp_path / "source/a.json", [("cup", "rectangle", [[1, 1], [3, 3]])])
    spoil(tmp_path / "source")
    with pytest.raises(InputError, match=message):
        dformerpp.prepare("labelme", tmp_path / "source", tmp_path / "out")


def runs_of(mask):
    """COCO's runs go down the columns, and start with the zeros."""
    return [0] * int(mask[0, 0]) + [len(list(run)) for _, run in groupby(mask.T.ravel())]


def compressed(runs):
    return pycocotools.mask.frPyObjects({"size": SIZE, "counts": runs}, *SIZE)["counts"].decode()


@given(st.integers(0, 1000), st.sampled_from([list, compressed]))
def test_run_lengths_give_their_mask(seed, form):
    mask, labels = np.random.default_rng(seed).random(SIZE) < 0.97, np.zeros(SIZE, np.uint16)
    coco._paint("file", [(300, {"size": list(SIZE), "counts": form(runs_of(mask))})], labels)
    np.testing.assert_array_equal(labels, 300 * mask)


def coco_file(path, names, regions, categories):
    path.parent.mkdir(parents=True, exist_ok=True)
    stored = {
        "images": [{"id": n, "file_name": name, "height": 24, "width": 32} for n, name in enumerate(names)],
        "annotations": [dict(zip(("image_id", "category_id", "segmentation"), each, strict=True)) for each in regions],
        "categories": [{"id": number, "name": name} for number, name in categories.items()],
    }
    path.write_text(json.dumps(stored))


def box(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def test_coco_keeps_its_ids_and_splits_and_small_things_lie_on_top(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    save_frames(source, ["train2027/a", "val2027/b"], "images")
    categories = {0: "unused", 3: "cup", 700: "table"}
    regions = [(0, 3, [box(4, 4, 8, 6), box(28, 20, 40, 30)]), (0, 700, [box(2, 2, 20, 12)]), (0, 3, [[0, 0, 9, 9]])]
    coco_file(source / "annotations/instances_train2027.json", ["a.png"], regions, categories)
    coco_file(source / "annotations/instances_val2027.json", ["C:\\data\\val2027\\b.png"], [], categories)
    dataset = Dataset(dformerpp.prepare("coco", source, out))
    assert dataset.classes.names_by_value() == {0: "background", 3: "cup", 700: "table"}
    assert dataset.splits == {"train": ["train2027/a"], "val": ["val2027/b"]}
    expected = np.zeros(SIZE, int)
    expected[2:12, 2:20], expected[4:6, 4:8], expected[20:, 28:] = 700, 3, 3
    np.testing.assert_array_equal(labels_of(out, "train2027/a"), expected)
    assert (out / "Depth/val2027/b.png").read_bytes() == (source / "depth/b.png").read_bytes()


def test_a_coco_class_with_the_id_zero_does_not_become_background(tmp_path):
    save_frames(tmp_path, ["a"])
    coco_file(tmp_path / "result.json", ["../../a.png"], [(0, 0, [box(0, 0, 2, 2)])], {0: "cup"})
    out = dformerpp.prepare("coco", tmp_path / "result.json", tmp_path / "out")
    assert Dataset(out).classes.names_by_value() == {0: "background", 1: "cup"}
    assert labels_of(out, "a").sum() == 4


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([], "box without an outline"),
        ({"size": [32, 24], "counts": [768]}, r"size \[32, 24\]"),
        ({"size": [24, 32], "counts": [5, 5000]}, "do not add up"),
        ({"size": [24, 32], "counts": compressed([5, 5000])}, "do not add up"),
        ({"size": [24, 32], "counts": compressed([5, 5])}, "do not add up"),
        ([box(0, 0, 1e9, 1e9)], "far outside"),
    ],
)
def test_faulty_coco_regions_are_refused(segmentation, message, tmp_path):
    save_frames(tmp_path, ["a"])
    coco_file(tmp_path / "result.json", ["a.png"], [(0, 1, segmentation)], {1: "cup"})
    with pytest.raises(InputError, match=message):
        dformerpp.prepare("coco", tmp_path, tmp_path / "out")
