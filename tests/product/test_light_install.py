"""An export predicts without PyTorch. The quick tests hide the other packages, and the slow one really installs."""

import re
import shutil
import subprocess
import sys
import venv

import numpy as np
import pytest
import tifffile
from PIL import Image

import dformerpp
from dformerpp.data.rendering.scenes import CLASSES
from support import QUICK, REPOSITORY, save

CAMERA = "100,100,63.5,47.5"
HIDDEN = ["torch", "torchvision", "timm", "numba", "triton", "transformers", "lightning_fabric", "safetensors"]
HIDDEN += ["huggingface_hub", "matplotlib", "jinja2", "pycocotools", "imagecodecs", "scipy", "onnxscript"]
HIDING = f"import sys; sys.modules.update(dict.fromkeys({HIDDEN}))\n"
AS_COMMAND = "from dformerpp.cli import main; main()"
AS_LIBRARY = f"""
import sys, numpy, dformerpp
export, rgb, depth, out = sys.argv[1:]
result = dformerpp.Segmenter(export).predict(rgb, depth, depth_unit="mm", intrinsics="{CAMERA}")
points = result.point_cloud.points
numpy.savez(out, labels=result.labels, confidence=result.confidence, overlay=result.overlay(), points=points)
"""


@pytest.fixture(scope="module")
def export(small_model, scenes, tmp_path_factory):
    """Its graph scales the frames, and a class has a name that only the bundled font can write."""
    folder = tmp_path_factory.mktemp("light")
    dataset = shutil.copytree(scenes, folder / "scenes")
    (dataset / "dataset.yaml").write_text(f"classes: {CLASSES | {1: 'стена'}}", "utf-8")
    run = dformerpp.train(dataset, folder / "run", settings=QUICK | {"model": small_model, "steps": 20, "lr": 1e-2})
    return dformerpp.export(run, out=folder / "model.onnx", size=(96, 128)).path


def assert_as_the_whole_install(interpreter, prelude, export, scene, folder):
    frame = save(folder / "rgb.png", scene.rgb), save(folder / "depth.png", scene.depth)
    expected = dformerpp.Segmenter(export).predict(*frame, depth_unit="mm", intrinsics=CAMERA)
    assert len(np.unique(expected.labels)) > 1

    subprocess.run([interpreter, "-c", prelude + AS_LIBRARY, export, *frame, folder / "result.npz"], check=True)
    found = np.load(folder / "result.npz")
    assert np.array_equal(found["labels"], expected.labels)
    assert np.array_equal(found["overlay"], expected.overlay())
    np.testing.assert_allclose(found["confidence"], expected.confidence, atol=1e-5)
    np.testing.assert_allclose(found["points"], expected.point_cloud.points)

    options = "--weights", export, "--out", folder / "out", "--confidence", "--depth-unit", "mm", "--intrinsics", CAMERA
    subprocess.run([interpreter, "-c", prelude + AS_COMMAND, "predict", *frame, *options], check=True)
    written = sorted(file.name for file in (folder / "out").iterdir())
    assert written == ["rgb.ply", "rgb.png", "rgb_confidence.png", "rgb_overlay.jpg"]
    assert np.array_equal(Image.open(folder / "out/rgb.png"), expected.labels)


def test_an_export_predicts_with_the_heavy_packages_hidden(export, scene, tmp_path):
    assert_as_the_whole_install(sys.executable, HIDING, export, scene, tmp_path)


def test_what_needs_more_says_so(export, scenes, scene, tmp_path):
    rgb = save(tmp_path / "rgb.png", scene.rgb)
    tifffile.imwrite(tmp_path / "depth.tiff", scene.depth, compression="lzw")
    for arguments, advice in (
        (["train", scenes], "install all of dformerpp"),
        (["predict", scenes / "RGB", scenes / "Depth"], "nyu-small needs PyTorch"),
        (["predict", rgb, "--weights", export, "--estimate-depth"], "Estimating depth needs PyTorch"),
        (["predict", rgb, tmp_path / "depth.tiff", "--weights", export], "pip install imagecodecs"),
    ):
        command = [sys.executable, "-c", HIDING + AS_COMMAND, *arguments, "--out", tmp_path / "out"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, advice in done.stderr, done.stderr.count("\n")) == (1, True, 1), done.stderr


def test_the_light_install_asks_for_the_versions_that_are_tested():
    def requirements(path):
        return set(re.findall(r'"([\w-]+>=[\d.]+)"', path.read_text()))

    assert set() < requirements(REPOSITORY / "light/pyproject.toml") < requirements(REPOSITORY / "pyproject.toml")


@pytest.mark.slow
def test_a_real_light_install(export, scene, tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    interpreter = tmp_path / "venv/bin/python"
    subprocess.run([interpreter, "-m", "pip", "install", "--quiet", f"{REPOSITORY / 'light'}[onnx]"], check=True)
    assert not list((tmp_path / "venv").rglob("site-packages/torch"))
    assert sum(file.lstat().st_size for file in (tmp_path / "venv").rglob("*")) < 500e6
    assert_as_the_whole_install(interpreter, "", export, scene, tmp_path)
