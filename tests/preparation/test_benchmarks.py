"""Each converter on a miniature download in the official format, with known depths and labels."""

import csv
import json
import math
import shutil
import struct

import h5py
import numpy as np
import pytest
import scipy.io
from PIL import Image

import dformerpp
from dformerpp import InputError
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.rendering.scenes import render_scene
from dformerpp.inference.runtimes.pytorch.inputs import encode_frame
from dformerpp.models import Preprocessing, Preprocessor
from dformerpp.preparation.benchmarks import cityscapes, kitti360, stanford
from dformerpp.preparation.writer import DatasetWriter

SIZE = (6, 8)
RGB = render_scene(0, SIZE).rgb


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels)).save(path)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def starting(values, dtype):
    """An image whose top row starts with `values`, and which holds the first of them elsewhere."""
    image = np.full(SIZE, values[0], dtype)
    image[0, : len(values)] = values
    return image


def prepared(name, source):
    out = dformerpp.prepare(name, source, source.parent / "out")
    assert not dformerpp.check(out, None).faults
    return Dataset(out)


def assert_frame(dataset, name, depths, classes):
    frame = dataset.read(name)
    np.testing.assert_allclose(frame.depth.values[0, : len(depths)], depths, rtol=1e-3)
    assert [[*dataset.classes.names, None][number] for number in frame.labels[0, : len(classes)]] == classes
    return frame


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def nyu(source):
    with h5py.File(source / "nyu_depth_v2_labeled.mat", "w", userblock_size=512) as file:
        file["images"] = np.stack([RGB.T // (number + 1) for number in range(3)])
        file["depths"] = np.stack([starting([0.7134, 9.995, number + 1], np.float32).T for number in range(3)])
        file["labels"] = np.stack([starting([0, 21, 11, 894], np.uint16).T] * 3)
    mapping = np.full((1, 894), 40, np.uint8)
    mapping[0, [20, 10, 893]] = 1, 2, 38
    scipy.io.savemat(source / "classMapping40.mat", {"mapClass": mapping})
    scipy.io.savemat(source / "splits.mat", {"trainNdxs": np.uint16([[1], [3]]), "testNdxs": np.uint16([[2]])})
    return source


def test_nyu(nyu, said):
    dataset = prepared("nyu", nyu)
    assert dataset.splits == {"train": ["0", "2"], "test": ["1"]}
    frame = assert_frame(dataset, "2", [0.713, 9.995, 3], [None, "wall", "floor", "otherstructure"])
    np.testing.assert_array_equal(frame.rgb, RGB // 3)
    assert "2 train, not 795" in said()


def test_a_conversion_that_was_stopped_goes_on(nyu, tmp_path, monkeypatch):
    save_image, saved = DatasetWriter.save, []

    def stopping(writer, role, name, pixels):
        if name == "2" and not saved:
            raise KeyboardInterrupt
        save_image(writer, role, name, pixels)

    monkeypatch.setattr(DatasetWriter, "save", stopping)
    with pytest.raises(KeyboardInterrupt):
        dformerpp.prepare("nyu", nyu, tmp_path / "out")
    assert not (tmp_path / "out/dataset.yaml").exists()
    saved.append((tmp_path / "out/.preparing/Label/0.png").stat().st_ino)
    assert len(prepared("nyu", nyu).colour_files) == 3
    assert (tmp_path / "out/Label/0.png").stat().st_ino == saved[0]


def test_all_missing_and_damaged_parts_are_named(nyu, tmp_path):
    (nyu / "nyu_depth_v2_labeled.mat").write_bytes(b"half")
    with pytest.raises(InputError, match=r"labeled\.mat is cut short"):
        dformerpp.prepare("nyu", nyu, tmp_path / "out")
    for name in "splits.mat", "classMapping40.mat":
        (nyu / name).unlink()
    with pytest.raises(InputError, match=r"lacks splits\.mat \(https.*classMapping40\.mat"):
        dformerpp.prepare("nyu", nyu, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "labels", "stored", "encoding", "greys"),
    [
        ("nyu", "Label", np.dstack([starting([0, 37, 255], np.uint8)] * 4), "nyu-grey", [0, 37, 255]),
        ("sunrgbd", "labels", starting([8000, 52456, 0], np.uint16), "sun-grey", [8000 >> 8, 52456 >> 8, 0]),
    ],
)
def test_the_authors_folders_give_the_greys_that_their_loader_reads(name, labels, stored, encoding, greys, source):
    for split in "train", "test":
        save(source / f"Set/RGB/{split}_0.jpg", RGB)
        save(source / f"Set/Depth/{split}_0.png", stored)
        np.save(source / f"Set/Depth/{split}_0.npy", np.ones(SIZE))
        save(source / f"Set/{labels}/{split}_0.png", starting([1, 0, 37], np.uint8))
        write(source / f"Set/{split}.txt", f"RGB/{split}_0.jpg\t{labels}/{split}_0.png\n")
    frame = assert_frame(prepared(name, source), "test_0", [], ["wall", None, "bag"])
    encoded = encode_frame(frame, Preprocessor(Preprocessing(depth_encoding=encoding)))[0, 3, 0, :3]
    np.testing.assert_allclose(255 * (0.28 * encoded + 0.48), greys, atol=1e-3)


def sun_download(source, samples):
    """`samples` has the labels of each folder. The first is for training."""
    server = "/n/fs/sun3d/data/SUNRGBD/"
    entries = [(f"{server}{folder}//image/0000144.jpg", "0000144.jpg", "0000144.png") for folder in samples]
    toolbox = source / "SUNRGBDtoolbox"
    for folder in "Metadata", "traintestSUNRGBD":
        (toolbox / folder).mkdir(parents=True)
    fields = [(name, object) for name in ("rgbpath", "rgbname", "depthname")]
    scipy.io.savemat(toolbox / "Metadata/SUNRGBDMeta.mat", {"SUNRGBDMeta": np.array(entries, fields)})
    train = np.array([f"{server}/{next(iter(samples))}/"], object)
    scipy.io.savemat(toolbox / "traintestSUNRGBD/allsplit.mat", {"alltrain": train})
    with h5py.File(toolbox / "Metadata/SUNRGBD2Dseg.mat", "w") as file:
        references = [[file.create_dataset(f"#refs#/{n}", data=each.T).ref] for n, each in enumerate(samples.values())]
        file.create_dataset("SUNRGBD2Dseg/seglabel", data=references, dtype=h5py.ref_dtype)


def test_sunrgbd(source):
    folders = (
        "kv2/kinect2data/000002_2014-05-26_rgbf000103-resize",
        "xtion/sun3ddata/home_at/scan.1/0000001-000000031880",
    )
    sun_download(source, {folder: starting([number, 0, 25], float) for number, folder in enumerate(folders, 1)})
    for folder in folders:
        save(source / "SUNRGBD" / folder / "image/0000144.jpg", RGB)
        save(source / "SUNRGBD" / folder / "depth/0000144.png", starting([8000, 1, 0], np.uint16))
    dataset = prepared("sunrgbd", source)
    assert dataset.splits == {"train": [folders[0]], "test": [folders[1]]}
    assert_frame(dataset, folders[1], [1, 8.192, np.nan], ["floor", None, "tv"])
    assert dataset.depth_files[folders[0]].samefile(source / "SUNRGBD" / folders[0] / "depth/0000144.png")


def test_stanford(source):
    write(
        source / "semantic_labels.json", json.dumps(["<UNK>_0_<UNK>_0_0", *["beam_1_a_1_1"] * 3400, "window_2_b_1_1"])
    )
    indices, stem = starting([3401, 0, 0x0D0D0D, 1], np.uint32), "camera_ab_office_1_frame_0_domain"
    for area in "area_1", "area_5b":
        save(source / area / f"data/rgb/{stem}_rgb.png", RGB)
        write(source / area / f"data/rgb/._{stem}_rgb.png", "junk")
        save(source / area / f"data/depth/{stem}_depth.png", starting([512, 65535, 1280], np.uint16))
        save(
            source / area / f"data/semantic/{stem}_semantic.png",
            np.dstack([indices >> n for n in (16, 8, 0)]).astype("u1"),
        )
    dataset = prepared("stanford", source)
    assert dataset.splits == {"train": [f"area_1/{stem}"], "test": [f"area_5b/{stem}"]}
    assert_frame(dataset, f"area_5b/{stem}", [1, np.nan, 2.5], ["window", None, None, "beam"])


def test_cityscapes_and_a_partial_download(source, tmp_path):
    for number, split in enumerate(["train", "train", "val", "test"]):
        stem = f"{split}/ulm/ulm_000000_00001{number}"
        save(source / f"leftImg8bit_trainvaltest/leftImg8bit/{stem}_leftImg8bit.png", RGB)
        save(source / f"disparity/{stem}_disparity.png", starting([256 * 50 + 1, 0, 1, 257, 513], np.uint16))
        save(source / f"gtFine/{stem}_gtFine_labelIds.png", starting([7, 33, 0, 29], np.uint8))
        write(source / f"camera/{stem}_camera.json", '{"extrinsic": {"baseline": 0.2}, "intrinsic": {"fx": 2250}}')
    (source / "camera/train/ulm/ulm_000000_000011_camera.json").unlink()
    with pytest.raises(InputError, match=r"lacks .*000011_camera\.json.*--skip-missing"):
        dformerpp.prepare("cityscapes", source, tmp_path / "out")
    dataset = Dataset(dformerpp.prepare("cityscapes", source, tmp_path / "out", skip_missing=True))
    assert dataset.splits == {"train": ["ulm_000000_000010"], "val": ["ulm_000000_000012"]}
    assert_frame(dataset, "ulm_000000_000012", [9, np.nan, np.nan, np.nan, 225], ["road", "bicycle", None, None])


def mfnet_download(source, image):
    for number, split in enumerate(["train", "val", "test"]):
        save(source / f"ir_seg_dataset/images/0000{number}N.png", image)
        save(source / f"ir_seg_dataset/labels/0000{number}N.png", np.resize(np.uint8([0, 8]), image.shape[:2]))
        write(source / f"ir_seg_dataset/{split}.txt", f"0000{number}N\r\n0000{number}N_flip\r\n")


def test_mfnet(source):
    mfnet_download(source, np.dstack([RGB, starting([0, 255, 9], np.uint8)]))
    frame = assert_frame(prepared("mfnet", source), "00001N", [0, 255, 9], ["unlabeled", "bump"])
    assert frame.depth.kind == "raw"
    np.testing.assert_array_equal(frame.rgb, RGB)  # also where the fourth channel would make it transparent


def test_kitti360(source):
    # The scanner's axes are forward, left and up. The camera sits 1 m ahead of it, and is rectified by a half turn.
    write(source / "calibration/calib_cam_to_velo.txt", "0 0 1 1  1 0 0 0  0 1 0 0\n")
    perspective = (
        "calib_time: 09-Jan-2012 14:00:15\nR_rect_00: -1 0 0 0 -1 0 0 0 1\nP_rect_00: 10 0 4 0 0 10 3 0 0 0 1 0\n"
    )
    write(source / "calibration/perspective.txt", perspective)
    scan = np.float32([[11, 4, 3, 0], [21, 8, 6, 0], [6, 1, 1.5, 0], [-9, -3, -3, 0], [2, 50, 0, 0]])
    for number, split in enumerate(["train", "val"]):
        drive, frame = "2013_05_28_drive_0000_sync", f"{number:010d}"
        image, label = f"data_2d_raw/{drive}/image_00/data_rect", f"data_2d_semantics/train/{drive}/image_00/semantic"
        save(source / f"{image}/{frame}.png", RGB)
        save(source / f"{label}/{frame}.png", starting([26, 34, 35, 37, 44], np.uint8))
        write(source / f"data_3d_raw/{drive}/velodyne_points/data/{frame}.bin", scan.tobytes())
        write(
            source / f"data_2d_semantics/train/2013_05_28_drive_{split}_frames.txt",
            f"{image}/{frame}.png {label}/{frame}.png",
        )
    dataset = prepared("kitti360", source)
    frame = assert_frame(dataset, dataset.splits["val"][0], [10, np.nan, 5], ["car", "building", "fence", "pole", None])
    assert np.isfinite(frame.depth.values).sum() == 2


def test_ade20k(source, estimators, said):
    write(
        source / "ADE/objectInfo150.txt",
        "Idx\tRatio\tTrain\tVal\tName\n1\t0.1\t1\t1\twall\n2\t0.1\t1\t1\tpool table, snooker\n",
    )
    for folder, name in ("training", "ADE_train_00000001"), ("validation", "ADE_val_00000001"):
        save(source / f"ADE/images/{folder}/{name}.jpg", RGB)
        save(source / f"ADE/annotations/{folder}/{name}.png", starting([2, 0, 1], np.uint8))
    out = dformerpp.prepare("ade20k", source, source.parent / "out")
    assert f"estimate-depth {out / 'RGB'}" in said()
    dformerpp.estimate_depth(out / "RGB", out / "Depth", estimator=estimators("dpt"))
    frame = assert_frame(Dataset(out), "ADE_val_00000001", [], ["pool table", None, "wall"])
    assert (frame.depth.kind, frame.depth.is_blank()) == ("relative", False)


def protobuf(*fields):
    def varint(number):
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    def encode(number, value):
        if isinstance(value, bytes):
            return varint(number << 3 | 2) + varint(len(value)) + value
        return (
            varint(number << 3 | 5) + struct.pack("<f", value)
            if isinstance(value, float)
            else varint(number << 3) + varint(value)
        )

    return b"".join(encode(*field) for field in fields)


def test_scenenet(source, said):
    write(source / "write_class13_nyuv2_labels.py", "raise SystemExit\nTABLE = {\n '04593077':4, '00017222': 7}")
    instances = (
        protobuf((1, 0), (4, 1)),
        protobuf((1, 300), (2, b"04593077"), (4, 4)),
        protobuf((1, 2), (2, b"00017222")),
    )
    views = [(3, protobuf((1, 25 * number), (2, protobuf((1, 0.5))))) for number in range(9)]
    trajectories = [(1, protobuf(*((2, each) for each in instances), *views, (4, path))) for path in (b"0/223", b"1/5")]
    write(source / "train_protobufs/scenenet_rgbd_train_0.pb", protobuf(*trajectories))
    # A wall 4 m ahead, as a pinhole camera of 60 by 45 degrees measures it along its rays.
    rows, columns = np.mgrid[:6, :8] + 0.5
    rays = np.dstack(
        [(columns - 4) / (4 / math.tan(math.pi / 6)), (rows - 3) / (3 / math.tan(math.pi / 8)), rows * 0 + 1]
    )
    for number in range(0, 225, 25):
        save(source / f"train/0/223/photo/{number}.jpg", RGB)
        save(source / f"train/0/223/depth/{number}.png", np.rint(4000 * np.linalg.norm(rays, axis=2)).astype(np.uint16))
        save(source / f"train/0/223/instance/{number}.png", starting([300, 0, 2], np.uint16))
    dataset = prepared("scenenet", source)
    assert dataset.splits == {"train": [f"train/0/223/{number}" for number in (25, 100, 175)]}
    assert_frame(dataset, "train/0/223/100", [4] * 8, ["chair", None, "objects"])
    assert "1 trajectories have not been downloaded" in said()
    assert len(Dataset(dformerpp.prepare("scenenet-all", source, source.parent / "all")).colour_files) == 9


def table(real_data, name):
    return list(csv.reader((real_data / "tables" / name).read_text().splitlines(), delimiter="\t"))[1:]


@pytest.mark.slow
def test_the_official_nyu_tables_give_the_published_split_and_classes(real_data, source):
    with h5py.File(source / "nyu_depth_v2_labeled.mat", "w") as file:
        file["images"], file["depths"] = np.zeros((1449, 3, 895, 1), "u1"), np.ones((1449, 895, 1), "f4")
        file["labels"] = np.broadcast_to(np.arange(895, dtype="u2")[:, None], (1449, 895, 1))
    for name in "splits.mat", "classMapping40.mat":
        shutil.copy(real_data / "tables" / name, source)
    dataset = Dataset(dformerpp.prepare("nyu", source, source.parent / "out"))
    assert (dataset.read("0").labels[0] + 1).tolist() == [
        0,
        *(int(row[1]) for row in table(real_data, "nyu_894_to_40.tsv")),
    ]
    for split, names in dataset.splits.items():
        assert [int(name) + 1 for name in names] == np.loadtxt(real_data / f"tables/nyu_{split}_indices.txt").tolist()
    assert dataset.splits == Dataset(real_data / "nyuv2").splits


@pytest.mark.slow
def test_the_class_mappings_are_the_official_ones(real_data):
    ours = stanford.class_of_each_index(real_data / "tables/semantic_labels.json")
    for first, last, train_id, name in table(real_data, "stanford_index_ranges.tsv"):
        assert set(ours[int(first) : int(last) + 1]) == {(int(train_id) + 1) % 256}
        assert name == "<UNK>" or stanford.CLASSES[int(train_id)] == name
    for name, class_of in ("cityscapes", {n: n for n in cityscapes.CLASSES}), ("kitti360", kitti360.CLASS_OF_ID):
        official = {int(row[0]): int(row[1]) for row in table(real_data, f"{name}_label_ids.tsv") if row[1] != "255"}
        assert {key: sorted(cityscapes.CLASSES).index(value) for key, value in class_of.items()} == official
    names = {int(row[0]): row[2] for row in table(real_data, "cityscapes_label_ids.tsv") if row[1] != "255"}
    assert names == cityscapes.CLASSES


@pytest.mark.slow
def test_real_samples_decode_to_sensible_values(real_data, tmp_path):
    samples = real_data / "samples"
    for folder in "a", "b":
        shutil.copytree(samples / "sunrgbd-raw", tmp_path / "sun/SUNRGBD/kv2" / folder)
    sun_download(tmp_path / "sun", dict.fromkeys(["kv2/a", "kv2/b"], np.ones((530, 730))))
    depth = Dataset(dformerpp.prepare("sunrgbd", tmp_path / "sun", tmp_path / "1")).read("kv2/a").depth.values
    assert 0.4 < np.nanmin(depth) < np.nanmedian(depth) < 5

    mfnet_download(tmp_path / "mfnet", np.asarray(Image.open(samples / "mfnet/01477D.png")))
    frame = Dataset(dformerpp.prepare("mfnet", tmp_path / "mfnet", tmp_path / "2")).read("00000N")
    assert frame.depth.values.std() > 5
    assert abs(np.corrcoef(frame.depth.values.ravel(), frame.rgb.mean(2).ravel())[0, 1]) < 0.9

    for part in "images", "annotations":
        shutil.copytree(samples / "ade20k" / part, tmp_path / "ade" / part / "validation")
    shutil.copy(samples / "ade20k/objectInfo150.txt", tmp_path / "ade")
    dataset = Dataset(dformerpp.prepare("ade20k", tmp_path / "ade", tmp_path / "3"), needs_depth=False)
    assert dataset.classes.names == [row[1].split(",")[0] for row in table(real_data, "ade20k_classes.tsv")]
    top_row = dataset.read("ADE_val_00000001").labels[5]
    assert dataset.classes.names[np.bincount(top_row[top_row >= 0]).argmax()] == "sky"
