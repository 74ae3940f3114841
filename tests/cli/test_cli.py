import json
import subprocess
import sys

import pytest
from PIL import Image

import dformerpp
from dformerpp.cli import main


@pytest.fixture
def cli(monkeypatch, capfd):
    """Runs the command in this process, and returns its status, stdout and stderr."""

    def call(*arguments):
        monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")
        monkeypatch.setattr(sys, "argv", ["dformerpp", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capfd.readouterr()

    return call


def test_help_needs_nothing_heavy():
    arguments = [sys.executable, "-X", "importtime", "-m", "dformerpp", "train", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "--resume" in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy"}


def test_a_huge_header_is_refused_without_waiting_for_pytorch(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 100000 100000 65535\n")
    Image.new("RGB", (4, 4)).save(tmp_path / "rgb.png")
    arguments = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "dformerpp",
        "predict",
        "rgb.png",
        "huge.pgm",
        "--out",
        "out",
    ]
    done = subprocess.run(arguments, capture_output=True, text=True, cwd=tmp_path)
    assert "Error: huge.pgm has over 64,000,000 pixels" in done.stderr
    assert "torch" not in done.stderr


def test_every_public_name_resolves():
    assert all(callable(getattr(dformerpp, name)) for name in dformerpp.__all__)


def test_predict_writes_labels_and_an_overlay(cli, run, scenes, tmp_path):
    status, stdout, _ = cli(
        "predict", scenes / "RGB/00000.png", scenes / "Depth/00000.png", "--weights", run, "--out", tmp_path
    )
    assert (status, stdout) == (0, f"Labelled 1 frame: {tmp_path / '00000.png'}\n")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["00000.png", "00000_overlay.jpg"]
    assert Image.open(tmp_path / "00000.png").size == (64, 48)


def test_check_exits_with_one_on_a_fault(cli, own_scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, stdout, _ = cli("check", own_scenes)
    assert status == 0
    assert all(part in stdout for part in ("pillar", "% holes", "scenes-contact-sheet.jpg", "Faults: 0"))
    (own_scenes / "dataset.yaml").unlink()
    status, stdout, _ = cli("check", own_scenes, "--json")
    assert (status, len(json.loads(stdout)["faults"])) == (1, 1)
    assert "  8: class 8" in cli("check", own_scenes)[1]


def test_evaluate_prints_a_table(cli, run, scenes):
    status, stdout, _ = cli("evaluate", scenes, "--weights", run, "--split", "train", "--limit", 2)
    assert status == 0
    assert all(part in stdout for part in ("pillar", "mIoU", "protocol single", "trained on 2 of these 2"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict {scenes}/RGB/00000.png --weights {run} --out {out}", "00000.png has no depth"),
        ("predict {scenes}/Depth/00000.png {scenes}/RGB/00000.png --weights {run} --out {out}", "swapped"),
        ("predict {scenes}/RGB {scenes}/Depth --weights {run} --out {out} --depth-unit ft", "depth unit must be"),
        ("predict {scenes}/RGB {scenes}/Depth --weights {run} --out {scenes}/train.txt/out", "Not a directory"),
        ("evaluate {scenes} --weights {scenes}", "no config.json"),
        ("evaluate {scenes} --weights {run} --protocol papr", "Did you mean 'paper'"),
        ("train {out} --out {out}", "is not a folder"),
        ("train {scenes} --out {out} --set steps", "KEY=VALUE"),
        ("train {scenes} --out {out} --recipe nyu", "paper-nyu"),
        ("predict {scenes}/RGB --weights {run} --out {out} --intrinsics 5,5,3,2", "--depth-unit"),
        ("prepare labelmee {scenes} --out {out}", "Did you mean 'labelme'"),
        ("prepare coco {scenes} --out {out}", "holds no COCO file"),
        ("demo --out {scenes}", "not empty"),
    ],
)
def test_a_mistake_is_one_line_on_stderr(line, message, cli, run, scenes, tmp_path):
    status, stdout, stderr = cli(*(word.format(scenes=scenes, run=run, out=tmp_path / "out") for word in line.split()))
    assert (status, stdout) == (1, "")
    assert stderr.startswith("Error: ")
    assert message in stderr
    assert stderr.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_the_demo_goes_from_nothing_to_overlays(tmp_path):
    scores = dformerpp.demo(tmp_path, scenes={"train": 4, "val": 1, "test": 2}, settings={"steps": 1})
    assert (len(scores.frame_accuracy), scores.trained_frames) == (2, 0)
    assert (tmp_path / "evaluation/report.html").exists()
    assert len(list((tmp_path / "predictions").glob("*_overlay.jpg"))) == 4


def test_models_lists_costs(cli):
    status, stdout, _ = cli("models", "dformerpp-nano", "--set", "decoder=rgb", "--size", "64x64")
    assert (status, "1,451,567" in stdout) == (0, True)


@pytest.mark.parametrize(
    "line",
    [
        "robustness {scenes} --weights {run} --fault shift --level 5 --limit 1",
        "features {scenes}/RGB/00000.png {scenes}/Depth/00000.png --weights {run}",
        "predictions {scenes} --weights {run} --weights {run}/last --limit 1",
        "statistics {scenes} {run} {run}/last --limit 1",
        "cost {scenes} --weights {run} --limit 1",
    ],
)
def test_each_analysis_writes_its_picture(line, cli, run, scenes, tmp_path):
    status, stdout, _ = cli(
        "analyze", *(word.format(scenes=scenes, run=run) for word in line.split()), "--out", tmp_path
    )
    assert (status, stdout.splitlines()[-1]) == (0, f"Picture: {tmp_path / line.split()[0]}.png")
    assert Image.open(tmp_path / f"{line.split()[0]}.png").width > 400


def test_a_dry_run_prints_each_setting_with_its_origin_and_downloads_nothing(cli, scenes, monkeypatch):
    monkeypatch.setattr("dformerpp.weights.format.load_encoder", None)
    status, stdout, stderr = cli("train", scenes, "--dry-run", "--init", "none", "--set", "seed=7", "--device", "cpu")
    rows = {line.split()[0]: line.split(None, 2)[1:] for line in map(str.strip, stdout.splitlines())}
    assert (status, rows["seed"], rows["optimizer"]) == (0, ["7", "given"], ["muon", "default for dino"])
    assert stderr.startswith("Training dformerpp-dino-small")
    assert cli("train", scenes)[::2] == (1, "Error: A run needs a folder. Name a new one as --out.\n")
