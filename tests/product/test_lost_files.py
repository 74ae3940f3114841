"""No command removes or replaces what it did not write, or trusts a damaged file."""

import errno
import json
import os
import shutil
import zlib

import numpy as np
import pytest
import safetensors.torch
import torch
import trimesh
from PIL import Image, PngImagePlugin

import dformerpp
from dformerpp import InputError
from dformerpp.claims import claimed
from dformerpp.token_cache import TokenCache
from dformerpp.training.run_folder import RunFolder
from dformerpp.training.tasks.segmentation import Segmentation
from support import QUICK, save, tensors_of

EVERYTHING = {"confidence": True, "intrinsics": "50,50,32,24"}
WRITERS = {
    "train": lambda data, run, out: dformerpp.train(data, out),
    "pretrain": lambda data, run, out: dformerpp.pretrain(data, out),
    "prepare": lambda data, run, out: dformerpp.prepare("coco", data, out),
    "predict": lambda data, run, out: dformerpp.predict(data / "RGB", data / "Depth", out=out, weights=run),
    "predict one": lambda data, run, out: predict(data, run, out),
    "evaluate": lambda data, run, out: dformerpp.evaluate(data, run, out=out),
    "export": lambda data, run, out: dformerpp.export(run, out=out),
    "import": lambda data, run, out: dformerpp.import_checkpoint(run / "state.pt", out),
    "render": lambda data, run, out: dformerpp.render(out, 2),
    "demo": lambda data, run, out: dformerpp.demo(out),
    "estimate": lambda data, run, out: dformerpp.estimate_depth(data / "RGB", out, shard="1/2"),
    "analyze": lambda data, run, out: dformerpp.analyze_cost(data, run, out=out),
}


def predict(scenes, run, out, **options):
    return dformerpp.predict(scenes / "RGB/00000.png", scenes / "Depth/00000.png", out=out, weights=run, **options)


def names_in(folder):
    return sorted(file.name for file in folder.iterdir())


def zero_the_middle(file):
    content = file.read_bytes()
    file.write_bytes(
        content[: len(content) // 2] + bytes(len(content) // 4) + content[len(content) // 2 + len(content) // 4 :]
    )


@pytest.mark.parametrize("command", WRITERS)
def test_a_second_job_is_refused_and_writes_nothing(command, scenes, run, tmp_path):
    with claimed(tmp_path / "out"), pytest.raises(InputError, match="Another process is writing"):
        WRITERS[command](scenes, run, tmp_path / "out")
    assert not names_in(tmp_path)


def test_jobs_on_different_parts_of_a_folder_run_side_by_side(tmp_path):
    with claimed(tmp_path, "a"), claimed(tmp_path, "b"):
        for part in "a", None:
            with pytest.raises(InputError, match="Another process"), claimed(tmp_path, part):
                pass
    assert not names_in(tmp_path)


def test_a_run_is_claimed_while_its_frames_are_still_being_checked(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(Segmentation, "summarise_data", lambda *_: dformerpp.train(scenes, tmp_path, settings=QUICK))
    with pytest.raises(InputError, match="Another process"):
        dformerpp.train(scenes, tmp_path, settings=QUICK)


def test_prepare_never_removes_its_input(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    save(source / "0.png", np.zeros((48, 64, 3), np.uint8))
    shape = {"label": "cup", "points": [[1, 1], [30, 1], [9, 30]]}
    (source / "0.json").write_text(json.dumps({"imagePath": "0.png", "shapes": [shape]}))
    save(tmp_path / "unaligned/0.png", np.full((40, 40), 900, np.uint16))
    with pytest.raises(InputError, match="Align"):
        dformerpp.prepare("labelme", source, out, depth=tmp_path / "unaligned")
    for folder in out / ".preparing/Depth", out / "Depth":
        mine = save(folder / "0.png", np.full((48, 64), 900, np.uint16))
        with pytest.raises(InputError):
            dformerpp.prepare("labelme", source, out, depth=folder)
        assert mine.exists()


@pytest.mark.parametrize("name", ["00000.png", "00000_overlay.jpg", "00000_confidence.png", "00000.ply"])
def test_one_rule_for_every_output_of_predict(name, scenes, run, tmp_path):
    for _ in range(2):
        predict(scenes, run, tmp_path, **EVERYTHING)
    for content in (tmp_path / name).read_bytes() + b"edited", b"someone's":
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name}, which dformerpp did not write"):
            predict(scenes, run, tmp_path, **EVERYTHING)
        assert (tmp_path / name).read_bytes() == content


def test_signed_files_are_whole_and_stale_ones_go(scenes, run, tmp_path):
    predict(scenes, run, tmp_path, **EVERYTHING)
    for name in "00000.png", "00000_overlay.jpg":
        Image.open(tmp_path / name).verify()
        assert np.asarray(Image.open(tmp_path / name)).shape[1] == 64
    assert len(trimesh.load(tmp_path / "00000.ply").vertices) > 2000
    (tmp_path / "00000.ply").write_bytes(b"someone's")
    predict(scenes, run, tmp_path)
    assert names_in(tmp_path) == ["00000.ply", "00000.png", "00000_overlay.jpg"]


def test_the_predictions_of_earlier_releases_are_still_replaced(scenes, run, tmp_path):
    labels, signature = np.ones((48, 64), np.uint8), PngImagePlugin.PngInfo()
    signature.add_text("dformerpp", f"{zlib.crc32(labels.tobytes()):08x}")
    save(tmp_path / "00000.png", labels, pnginfo=signature)
    save(tmp_path / "00000_overlay.jpg", labels)
    (tmp_path / "00000.ply").write_bytes(b"ply\nformat binary_little_endian 1.0\ncomment written by dformerpp\n")
    predict(scenes, run, tmp_path)
    assert names_in(tmp_path) == ["00000.png", "00000_overlay.jpg"]


@pytest.mark.parametrize(("command", "name"), [("evaluate", "class-scores.csv"), ("analyze", "cost.json")])
def test_edited_results_are_not_replaced(command, name, scenes, run, tmp_path):
    for _ in range(2):
        WRITERS[command](scenes, run, tmp_path)
    with (tmp_path / name).open("a") as file:
        file.write("my notes")
    with pytest.raises(InputError, match=f"{name}.*edited"):
        WRITERS[command](scenes, run, tmp_path)


def test_check_leaves_another_picture_of_its_sheets_name(scenes, tmp_path):
    sheet = dformerpp.check(scenes, tmp_path).contact_sheet
    assert dformerpp.check(scenes, tmp_path).contact_sheet == sheet
    sheet.write_bytes(b"someone's")
    assert (dformerpp.check(scenes, tmp_path).contact_sheet, sheet.read_bytes()) == (None, b"someone's")


def test_an_export_removes_what_a_killed_one_left_and_never_a_folder_of_its_name(run, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / ".model.exporting").mkdir()
    monkeypatch.setattr("dformerpp.exporting.api.write_onnx", interrupt)
    with pytest.raises(KeyboardInterrupt):
        dformerpp.export(run, out=tmp_path)
    assert not names_in(tmp_path)
    (tmp_path / "model.onnx").mkdir()
    with pytest.raises(InputError, match="is a folder"):
        dformerpp.export(run, out=tmp_path, overwrite=True)


def test_zeroed_weights_and_runs_are_refused_and_weights_without_a_checksum_open(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    safetensors.torch.save_file(tensors_of(run / "last"), copy / "last/model.safetensors")
    assert dformerpp.Segmenter(copy / "last").classes[1] == "wall"
    zero_the_middle(copy / "best/model.safetensors")
    with pytest.raises(InputError, match=r"model\.safetensors is .*damaged"):
        dformerpp.Segmenter(copy)
    with (copy / "state.pt").open("r+b") as file:  # inside one tensor, so that the archive's structure is whole
        file.seek(file.read().index(tensors_of(run / "last")["head.align.weight"].numpy().tobytes()))
        file.write(bytes(64))
    with pytest.raises(InputError, match=r"state\.pt is damaged"):
        RunFolder(copy).load()


def test_zeroed_tokens_are_encoded_again(tmp_path, monkeypatch):
    monkeypatch.setenv("DFORMERPP_CACHE", str(tmp_path))
    cache, rgb = TokenCache(10**6), torch.rand(1, 3, 16, 16)
    cache.tokens("encoder", rgb, torch.exp)
    zero_the_middle(next(tmp_path.rglob("*.safetensors")))
    assert cache.tokens("encoder", rgb, torch.exp).equal(rgb.exp())


def test_a_full_disk_names_the_file_that_render_could_not_write(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Image.Image, "save", full)
    with pytest.raises(OSError, match=r"No space.*00000\.png"):
        dformerpp.render(tmp_path, 2, size="32x32")
