import json
import re
import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import dformerpp
from dformerpp import InputError
from dformerpp.checking.sheet import EDGE_COLOUR
from dformerpp.data.checks.registration import edge_pair, measure_offset
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.frames import read_frame
from dformerpp.data.rendering.scenes import render_scene
from support import QUICK, plan_for


def rewrite(folder, change, pattern="*.png"):
    for file in folder.glob(pattern):
        Image.fromarray(change(np.asarray(Image.open(file)))).save(file)


def messages(findings):
    return "\n".join(finding.message for finding in findings)


def test_a_clean_dataset_has_no_findings_and_true_statistics(scenes, tmp_path):
    report = dformerpp.check(scenes, tmp_path)
    assert (report.faults, report.warnings, report.suggested_yaml) == ([], [], None)
    labels, depths = (np.stack([Image.open(f) for f in (scenes / role).iterdir()]) for role in ("Label", "Depth"))
    facts = json.loads(json.dumps(report.as_dict(), allow_nan=False))
    assert [row["pixels"] for row in facts["classes"]] == np.bincount(labels.ravel())[1:].tolist()
    assert facts["classes"][2]["frames"] == (labels == 3).any((1, 2)).sum()
    assert facts["depth"]["holes"] == pytest.approx(100 * (depths == 0).mean())
    assert facts["depth"]["nearest"] == pytest.approx(depths[depths > 0].min() / 1000)
    assert facts["depth"]["farthest"] == pytest.approx(depths.max() / 1000)
    assert facts["depth"]["offset"]["is_registered"]
    assert Image.open(report.contact_sheet).width > 1500


def test_every_fault_is_reported_at_once_with_its_files(own_scenes):
    Image.new("L", (32, 24), 99).save(own_scenes / "Label/00001.png")  # two faults in one file
    (own_scenes / "Depth/00001.png").write_text("and a third in the same frame")
    Image.new("L", (64, 48), 77).save(own_scenes / "Label/00002.png")
    Image.new("L", (32, 24), 1).save(own_scenes / "Label/00003.png")
    Image.new("L", (32, 24), 1).save(own_scenes / "Label/00004.png")
    (own_scenes / "RGB/00005.png").write_bytes(b"")
    (own_scenes / "Depth/00006.png").rename(own_scenes / "Depth/stray.png")
    shutil.copy(own_scenes / "RGB/00007.png", own_scenes / "RGB/00007.bmp")
    (own_scenes / "val.txt").write_text("00024\n00000\n")
    (own_scenes / "test.txt").write_text("nowhere\n")
    report = dformerpp.check(own_scenes, None)

    def files_of(words):
        (finding,) = (finding for finding in report.faults + report.warnings if words in finding.message)
        return [name.removeprefix(f"{own_scenes}/") for name in finding.files]

    assert files_of("ignore: 77, 99.") == ["Label/00001.png", "Label/00002.png"]
    assert files_of("is 24x32") == ["Label/00003.png", "Label/00004.png"]
    assert files_of("cut short") == ["Depth/00001.png", "RGB/00005.png"]
    assert files_of("no depth file") == ["RGB/00006.png"]
    assert files_of("no colour image for") == ["Depth/stray.png"]
    assert files_of("train.txt and val.txt both name") == ["RGB/00000.png"]
    assert files_of("line 1 ('nowhere')") == ["test.txt"]
    assert "both frame '00007'" in messages(report.faults)


def test_train_refuses_the_same_faults_before_it_writes(own_scenes, tmp_path):
    Image.new("L", (64, 48), 99).save(own_scenes / "Label/00001.png")
    (own_scenes / "Depth/00025.png").unlink()
    with pytest.raises(InputError) as refusal:
        dformerpp.train(own_scenes, tmp_path / "run", settings=QUICK)
    faults = dformerpp.check(own_scenes, None).faults
    assert len(faults) == 2
    assert all(fault.message in str(refusal.value) for fault in faults)
    assert not (tmp_path / "run").exists()


def shuffled_palette(file):
    image = Image.open(file)
    image.putpalette(np.random.default_rng(int(file.stem)).integers(0, 256, 768, np.uint8).tobytes())
    image.save(file)


@pytest.mark.parametrize(
    ("spoil", "warning"),
    [
        (lambda root: rewrite(root / "Depth", lambda d: (d >> 8).astype(np.uint8)), "only 8 bits"),
        (lambda root: rewrite(root / "Depth", lambda d: d * 0, "00003.png"), "all holes or one value in .*00003"),
        (lambda root: rewrite(root / "Depth", lambda d: d // 1000), "typical distance reads as 0.00"),
        (lambda root: rewrite(root / "Depth", lambda d: np.roll(d, 4, 1)), "4 px right and 0 px"),
        (lambda root: rewrite(root / "Depth", lambda d: d[:, ::-1]), "at no offset"),
        (lambda root: rewrite(root / "Label", lambda v: v.clip(max=7)), r"No training frame holds pillar \(8\)"),
        (lambda root: [shuffled_palette(file) for file in (root / "Label").iterdir()], "palette of .* differs"),
        (lambda root: shutil.copy(root / "RGB/00001.png", root / "RGB/00030.png"), "two splits: 00001 = 00030"),
        (lambda root: Image.open(root / "RGB/00001.png").save(root / "RGB/00002.png"), "once: 00001 = 00002"),
        (lambda root: (root / "val.txt").write_text("00024"), "No list names .*00025.png, .*00026.png"),
    ],
)
def test_what_looks_wrong_is_a_warning(spoil, warning, own_scenes):
    spoil(own_scenes)
    report = dformerpp.check(own_scenes, None)
    assert not report.faults
    assert re.search(warning, messages(report.warnings)), report.warnings


def test_a_copy_of_a_scored_frame_is_not_trained_on(own_scenes):
    shutil.copy(own_scenes / "RGB/00030.png", own_scenes / "RGB/00001.png")
    shutil.copy(own_scenes / "RGB/00025.png", own_scenes / "RGB/00002.png")
    plan = plan_for(own_scenes)
    assert plan.train == ("00000", *(f"{number:05d}" for number in range(3, 24)))


@pytest.mark.parametrize("coloured", [False, True])
def test_the_suggested_description_makes_the_dataset_whole(coloured, own_scenes):
    expected = Dataset(own_scenes).read("00003").labels
    (own_scenes / "dataset.yaml").unlink()
    if coloured:
        rewrite(own_scenes / "Label", lambda v: np.dstack([v, 0 * v, 200 - v]))
        Image.new("RGB", (64, 48), "white").save(own_scenes / "Label/00000.png")
    for file in (own_scenes / "Depth").iterdir():
        Image.fromarray(np.asarray(Image.open(file), np.float32)).save(file.with_suffix(".tiff"))
        file.unlink()
    report = dformerpp.check(own_scenes, None)
    assert "dataset.yaml is missing" in messages(report.faults)
    (own_scenes / "dataset.yaml").write_text(report.suggested_yaml)
    assert not dformerpp.check(own_scenes, None).faults
    assert Dataset(own_scenes).depth_unit == 0.001  # floats, but too large for metres
    np.testing.assert_array_equal(Dataset(own_scenes).read("00003").labels, expected)


@pytest.fixture(scope="module")
def rendered():
    return [render_scene(seed, (120, 160)) for seed in range(4)]


@settings(max_examples=8)
@given(st.integers(-12, 12), st.integers(-8, 8), st.sampled_from([1, 0.7, 1.2]))
def test_the_offset_of_unregistered_depth_is_measured(rendered, right, down, zoom):
    move = np.array([[zoom, 0, right + 79.5 * (1 - zoom)], [0, zoom, down + 59.5 * (1 - zoom)]])
    frames = [read_frame(s.rgb, cv2.warpAffine(s.depth, move, (160, 120), flags=cv2.INTER_NEAREST)) for s in rendered]
    offset = measure_offset([edge_pair(frame, (120, 160)) for frame in frames], (120, 160))
    assert (offset.right, offset.down) == pytest.approx((right, down), abs=1.3)
    assert offset.zoom == pytest.approx(zoom, rel=0.02)
    if zoom != 1 or abs(right) + abs(down) > 3 or (right, down) == (0, 0):
        assert offset.is_registered == ((right, down, zoom) == (0, 0, 1))


def test_the_contact_sheet_draws_the_depths_edge_where_it_lies(tmp_path):
    depth = np.full((384, 512), 1000, np.uint16)
    depth[:, 300:] = 3000
    for role, pixels in ("RGB", np.full((384, 512, 3), 90, np.uint8)), ("Depth", depth):
        (tmp_path / role).mkdir()
        Image.fromarray(pixels).save(tmp_path / role / "a.png")
    row = np.asarray(Image.open(dformerpp.check(tmp_path, tmp_path).contact_sheet), int)[200, :512]
    assert np.flatnonzero(np.abs(row - EDGE_COLOUR).sum(1) < 60).tolist() == [299, 300]
    with pytest.raises(InputError, match="taken for a frame"):
        dformerpp.check(tmp_path, tmp_path / "RGB")


def test_a_link_to_a_folder_above_repeats_no_frame(own_scenes):
    (own_scenes / "RGB/again").symlink_to(own_scenes / "RGB")
    assert len(Dataset(own_scenes).colour_files) == 32


def test_palettes_in_another_order_are_ambiguous(own_scenes):
    colours = np.random.default_rng(0).integers(0, 256, (9, 3), np.uint8)
    for name, order in ("00000", np.arange(9)), ("00001", np.r_[0, 8:0:-1]):
        image = Image.fromarray(order[np.asarray(Image.open(own_scenes / f"Label/{name}.png"))].astype(np.uint8))
        image.putpalette(colours[order].tobytes())
        image.save(own_scenes / f"Label/{name}.png")
    assert re.search(
        "00001.png has the colours .* in another order", messages(dformerpp.check(own_scenes, None).faults)
    )
