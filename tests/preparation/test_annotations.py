import base64
import io
import json
import shutil
from itertools import groupby

import cv2
import numpy as np
import pycocotools.mask
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dformerpp
from dformerpp import InputError
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.rendering.scenes import render_scene
from dformerpp.preparation import coco
from support import save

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


CUP = [("cup", "rectangle", [[1, 1], [3, 3]])]


def tree(root, *paths):
    """Each colour or depth file shows a scene of its own. Returns the depth files' bytes."""
    for seed, path in enumerate(paths):
        scene = render_scene(seed, SIZE)
        save(root / f"{path.rstrip('*')}.png", scene.depth if "depth" in path else scene.rgb)
        if path.endswith("*"):
            labelme(root / f"{path.rstrip('*')}.json", CUP)
    return {(root / f"{path}.png").read_bytes(): path for path in paths if "depth" in path}


@pytest.mark.parametrize(
    ("source", "paths", "expected"),
    [
        ("rgb", ["rgb/kitchen/1*", "rgb/hall/1", "depth/hall/1", "depth/kitchen/1"], ["depth/kitchen/1"]),
        ("rgb", ["rgb/a/1*", "rgb/b/2*", "depth/1", "depth/2"], ["depth/1", "depth/2"]),
        ("rgb", ["rgb/1*", "depth/aligned/1"], ["depth/aligned/1"]),
        (".", ["a/rgb/1*", "b/rgb/1*", "a/depth/1", "b/depth/1"], ["a/depth/1", "b/depth/1"]),
        (".", ["1-color*", "1-depth", "2-depth"], ["1-depth"]),
        ("rgb", ["rgb/kitchen/7*", "rgb/hall/3*", "depth/hall/3", "depth/hall/7"], None),
        ("rgb", ["rgb/kitchen/7*", "rgb/7", "depth/7"], None),
        ("rgb", ["rgb/kitchen/7*", "depth/7", "depth/hall/3"], None),
        ("rgb", ["rgb/kitchen/7*", "rgb/hall/7", "depth/7"], None),
        ("kitchen", ["kitchen/7*", "hall/7", "depth/hall/7"], None),
        ("rgb", ["rgb/20270101-7*", "rgb/7", "depth/7"], None),
        ("extra", ["extra/7*", "rgb/7", "depth/7"], None),
    ],
)
def test_each_frame_gets_its_own_depth_or_is_refused(source, paths, expected, tmp_path):
    origins = tree(tmp_path / "data", *paths)
    if expected is None:
        with pytest.raises(InputError, match=r"no depth for \S*7\.png"):
            dformerpp.prepare("labelme", tmp_path / "data" / source, tmp_path / "out")
        return
    dataset = Dataset(dformerpp.prepare("labelme", tmp_path / "data" / source, tmp_path / "out"))
    assert [origins[file.read_bytes()] for file in dataset.depth_files.values()] == expected


def test_a_depth_folder_that_holds_whole_clips_gives_only_their_depth(tmp_path):
    origins = tree(tmp_path, "chosen/a/7*", "clips/a/depth/7", "clips/a/masks/7", "clips/a/rgb/7")
    out = dformerpp.prepare("labelme", tmp_path / "chosen", tmp_path / "out", depth=tmp_path / "clips")
    assert origins[(out / "Depth/7.png").read_bytes()] == "clips/a/depth/7"


def test_annotated_copies_get_the_depth_of_their_originals(tmp_path):
    tree(tmp_path, "chosen/7*", "depth/7")
    save(tmp_path / "rgb/7.png", render_scene(0, SIZE).rgb)
    assert list(Dataset(dformerpp.prepare("labelme", tmp_path / "chosen", tmp_path / "out")).depth_files) == ["7"]


def test_finding_the_images_of_many_clips_looks_at_each_once(tmp_path, monkeypatch):
    tree(tmp_path, *(f"{role}/seq{n}/0" for n in range(20) for role in ("images", "depth")))
    coco_file(tmp_path / "a.json", [f"seq{n}/0.png" for n in range(20)], [(0, 1, [box(0, 0, 9, 9)])], {1: "cup"})
    looks, split_of = [], coco._split_of
    monkeypatch.setattr(coco, "_split_of", lambda path: looks.append(path) or split_of(path))
    out = dformerpp.prepare("coco", tmp_path, tmp_path / "out")
    assert (out / "Depth/seq7/0.png").read_bytes() == (tmp_path / "depth/seq7/0.png").read_bytes()
    assert len(looks) <= 2 * 20


@pytest.mark.parametrize("image_path", ["../rgb/1.png", "../rgb/other.png"])
def test_a_rendered_mask_never_becomes_the_colour_image(image_path, tmp_path):
    tree(tmp_path, "rgb/1", "rgb/other", "depth/1", "depth/other")
    save(tmp_path / "labels/1.png", render_scene(0, SIZE).labels)
    labelme(tmp_path / "labels/1.json", CUP, imagePath=image_path)
    (colour,) = (dformerpp.prepare("labelme", tmp_path / "labels", tmp_path / "out") / "RGB").iterdir()
    assert colour.read_bytes() == (tmp_path / "labels" / image_path).read_bytes()
    shutil.rmtree(tmp_path / "rgb")
    with pytest.raises(InputError, match="image that is missing"):
        dformerpp.prepare("labelme", tmp_path / "labels", tmp_path / "again")


def test_rotated_boxes_rounded_masks_and_vast_circles(tmp_path):
    save_frames(tmp_path, ["a"])
    shapes = [
        ("a", "circle", [[-999_000, 12], [3.5, 12]]),
        ("b", "rotation", [[10, 2], [14, 2], [14, 5], [10, 5]]),
        ("c", "quadrilateral", [[20, 2], [24, 2], [24, 5], [20, 5]]),
        ("d", "mask", [[20.7, 10.7], [21.7, 10.7]], encoded(np.uint8([[1, 1]]))),
    ]
    labelme(tmp_path / "a.json", shapes)
    expected = np.zeros(SIZE, np.uint8)
    expected[:, :4], expected[2:6, 10:15], expected[2:6, 20:25], expected[11, 21:23] = 1, 2, 3, 4
    np.testing.assert_array_equal(labels_of(dformerpp.prepare("labelme", tmp_path, tmp_path / "out"), "a"), expected)


@pytest.mark.parametrize(("shape", "message"), [((None, "polygon"), "no class name"), (("cup", "cuboid"), "unknown")])
def test_a_shape_without_a_name_or_of_an_unknown_kind_is_refused(shape, message, tmp_path):
    save_frames(tmp_path, ["a"])
    labelme(tmp_path / "a.json", [(*shape, [[1, 1], [9, 1], [5, 9]])])
    with pytest.raises(InputError, match=message):
        dformerpp.prepare("labelme", tmp_path, tmp_path / "out")


def test_coco_rectangles_and_coordinates_as_text(tmp_path):
    save_frames(tmp_path, ["a"])
    regions = [(0, 1, [[str(number) for number in box(0, 0, 2, 2)]]), (0, 2, []), (0, 3, [])]
    coco_file(tmp_path / "a.json", ["a.png"], regions, {1: "a", 2: "b", 3: "c"})
    stored = json.loads((tmp_path / "a.json").read_text())
    stored["annotations"][1]["bbox"] = [4, 4, 6, 2]
    stored["annotations"][2] |= {"bbox": [20, 10, 8, 4], "attributes": {"rotation": 90}}
    (tmp_path / "a.json").write_text(json.dumps(stored))
    expected = np.zeros(SIZE, np.uint8)
    expected[:2, :2], expected[4:6, 4:10], expected[8:16, 22:26] = 1, 2, 3
    np.testing.assert_array_equal(labels_of(dformerpp.prepare("coco", tmp_path, tmp_path / "out"), "a"), expected)


def test_label_studios_names_and_its_size_before_an_exif_turn(tmp_path):
    scene, turned = render_scene(0, SIZE), Image.Exif()
    turned[0x0112] = 6
    save(tmp_path / "images/1a2b3c4d-a.jpg", scene.rgb, exif=turned)
    save(tmp_path / "depth/a.png", scene.depth)
    coco_file(tmp_path / "result.json", ["images/1a2b3c4d-a.jpg"], [(0, 1, [box(0, 0, 16, 6)])], {1: "cup"})
    expected = np.zeros((32, 24), np.uint8)
    expected[:8, :12] = 1  # half the width and a quarter of the height
    dataset = Dataset(dformerpp.prepare("coco", tmp_path / "result.json", tmp_path / ".out"))
    np.testing.assert_array_equal(dataset.read("1a2b3c4d-a").labels, expected)
    (tmp_path / "result.json").rename(tmp_path / "another-tool.json")
    with pytest.raises(InputError, match="EXIF tag"):
        dformerpp.prepare("coco", tmp_path, tmp_path / "out")


@pytest.mark.parametrize("copies", [["same"], ["flipped", "same", "cropped"], ["flipped"], ["cropped"]])
def test_only_the_true_one_of_roboflows_copies_gets_the_depth(copies, tmp_path):
    scene, source = render_scene(1, (120, 160)), tmp_path / "export"
    pictures = {"same": scene.rgb, "flipped": scene.rgb[:, ::-1], "cropped": cv2.resize(scene.rgb[9:, 12:], (160, 120))}
    names = [f"frame-1_jpg.rf.{number:032x}.jpg" for number in range(len(copies))]
    for name, copy in zip(names, copies, strict=True):
        save(source / "train" / name, pictures[copy])
    save(source / "depth/frame.1.png", scene.depth)
    stored = {
        "images": [{"id": number, "file_name": name} for number, name in enumerate(names)],
        "annotations": [{"image_id": 0, "category_id": 1, "segmentation": [box(0, 0, 9, 9)]}],
        "categories": [{"id": 1, "name": "cup"}],
    }
    (source / "train/_annotations.coco.json").write_text(json.dumps(stored))
    if "same" not in copies:
        with pytest.raises(InputError, match="flipped and cropped copies"):
            dformerpp.prepare("coco", source, tmp_path / "out")
        return
    kept = (dformerpp.prepare("coco", source, tmp_path / "out") / "RGB").iterdir()
    assert [file.name for file in kept] == [names[copies.index("same")]]
