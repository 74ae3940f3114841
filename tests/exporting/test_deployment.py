"""What is deployed is what was scored: one frame gets the same labels through every interface, with no option."""

import json
import shutil
import zlib
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dformerpp
from dformerpp import InputError, Segmenter
from dformerpp.data.frames import Frame
from dformerpp.data.readers.depth import DepthStorage, interpret
from dformerpp.data.rendering.scenes import render_scene
from dformerpp.evaluation.metrics import confusion_matrix
from dformerpp.exporting import api, scaling
from dformerpp.training.run_folder import RunFolder
from dformerpp.weights.exports import Interface
from dformerpp.weights.sources import load_weights
from support import QUICK, agreement, describe, plan_for, save

pytestmark = pytest.mark.filterwarnings("ignore")  # the converters warn of their own insides
STORED = {
    "mm": lambda mm: mm,
    "m": lambda mm: mm.astype(np.float32) / 1000,
    "0.0002": lambda mm: 5 * mm,
    "sunrgbd": lambda mm: mm << 3 | mm >> 13,
    "relative": lambda mm: (mm // 32).astype(np.uint8),
    "inverse": lambda mm: (2e7 / np.where(mm > 0, mm, 4000)).astype(np.uint16),
    "raw": lambda mm: mm + 20000,
}


def write_frames(root, unit, size, count):
    for seed in range(count):
        scene = render_scene(seed, size)
        save(root / f"RGB/{seed}.png", scene.rgb)
        save(root / f"Depth/{seed}.{'npy' if unit == 'm' else 'png'}", STORED[unit](scene.depth))
        save(root / f"Label/{seed}.png", scene.labels)
    return describe(root, f"depth_unit: {unit}")


@pytest.fixture(scope="module")
def small_run(small_model, scenes, tmp_path_factory):
    settings = QUICK | {"model": small_model, "steps": 30, "lr": 3e-3}
    return dformerpp.train(scenes, tmp_path_factory.mktemp("small"), settings=settings).run


def tuned(small_run, dataset, out):
    return dformerpp.train(dataset, out, init=small_run, settings={"steps": 1, "lr": 1e-9, "holdout": 0}).run


@pytest.mark.parametrize(
    "unit",
    [unit if unit in ("mm", "inverse", "raw") else pytest.param(unit, marks=pytest.mark.slow) for unit in STORED],
)
def test_every_interface_gives_the_same_labels(unit, small_run, tmp_path):
    rng = np.random.default_rng(zlib.crc32(unit.encode()))
    frame_size, export_size = ((3 * n, 4 * n) for n in rng.integers(11, 50, 2).tolist())
    dataset = write_frames(tmp_path / "dataset", unit, frame_size, 1)
    run = tuned(small_run, dataset, tmp_path / "run")
    export = dformerpp.export(run, out=tmp_path / "model.onnx", size=export_size)
    rgb, depth = (
        shutil.copy(
            next((dataset / role).iterdir()), tmp_path / f"{role}{'.npy' if (role, unit) == ('Depth', 'm') else '.png'}"
        )
        for role in ("RGB", "Depth")
    )
    scene = render_scene(0, frame_size)
    expected = Segmenter(run).predict(scene.rgb, STORED[unit](scene.depth), depth_unit=unit)
    assert (
        agreement(Segmenter(run).predict(scene.rgb, STORED[unit](scene.depth)[::-1], depth_unit=unit), expected) < 0.9
    )
    confusion = confusion_matrix(scene.labels - 1, expected.class_numbers, 8)
    for number, weights in enumerate([run, export]):
        assert agreement(Segmenter(weights).predict(scene.rgb, STORED[unit](scene.depth)), expected) >= 0.999
        (written,) = dformerpp.predict(rgb, depth, out=tmp_path / str(number), weights=weights)
        assert (np.asarray(Image.open(written)) == expected.labels).mean() >= 0.999
        scored = dformerpp.evaluate(dataset, weights).confusion
        assert np.abs(scored - confusion).sum() <= 0.002 * confusion.sum()


@given(st.integers(0, 10**6), st.sampled_from(["metric", "relative"]))
def test_the_graphs_scaling_is_that_of_a_frame(seed, kind):
    source, target = (tuple(each) for each in np.random.default_rng(seed).integers(32, 130, (2, 2)).tolist())
    target = (target[0], max(32, round(target[0] * source[1] / source[0])))
    scene = render_scene(seed, source)
    frame = Frame(
        "", scene.rgb, interpret(np.where(scene.depth, scene.depth, np.nan), "mm" if kind == "metric" else kind)
    )
    module = scaling.FrameScaling(Interface(size=source, scaled_to=target, depth_kind=kind, precision="fp32"))
    rgb, depth = module(torch.tensor(frame.rgb)[None], torch.tensor(frame.depth.values)[None])
    expected = frame.resized(target)
    assert np.abs(rgb[0].numpy() - expected.rgb).max() <= 1
    np.testing.assert_allclose(depth[0], expected.depth.values, rtol=1e-4, atol=1e-3)


def test_a_program_of_ones_own_gets_the_weights_labels_from_a_larger_export(small_run, tmp_path):
    scenes = [render_scene(seed, (144, 192)) for seed in range(2)]
    session = onnxruntime.InferenceSession(dformerpp.export(small_run, out=tmp_path, size="144x192").path)
    metres = np.stack([scene.depth for scene in scenes]).astype(np.float32) / 1000
    (labels,) = session.run(["labels"], {"rgb": np.stack([scene.rgb for scene in scenes]), "depth": metres})
    for scene, found in zip(scenes, labels, strict=True):
        assert (found == Segmenter(small_run).predict(scene.rgb, scene.depth).labels).mean() >= 0.999

    content = bytearray((tmp_path / "model.onnx").read_bytes())
    content[len(content) // 2 : len(content) // 2 + 1000] = bytes(1000)
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InputError, match="checksum"):
        Segmenter(tmp_path / "model.onnx")


def test_the_check_refuses_a_graph_that_does_not_scale(small_run, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "working_size", lambda _, size: size)
    with pytest.raises(InputError, match="off PyTorch's"):
        dformerpp.export(small_run, out=tmp_path, size="144x192")


@pytest.mark.slow
@pytest.mark.parametrize("size", [(36, 48), (150, 200)])
def test_openvino_and_core_ml_scale_too(size, small_run, tmp_path):
    scene, expected = render_scene(0, (90, 120)), Segmenter(small_run)
    export = dformerpp.export(small_run, out=tmp_path, format="openvino", size=size)
    assert agreement(*(each.predict(scene.rgb, scene.depth) for each in (Segmenter(export), expected))) >= 0.999
    assert dformerpp.export(small_run, out=tmp_path, format="coreml", size=size).path.exists()
    content = (tmp_path / "model.bin").read_bytes()
    (tmp_path / "model.bin").write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(InputError, match="checksum"):
        Segmenter(export)


def test_an_export_has_the_size_of_whole_frames_and_not_of_a_crop(scenes):
    config = plan_for(scenes, size=(96, 200), crop=(32, 32)).config
    assert api._usual_size(config) == (96, 128)
    assert api._usual_size(config.model_copy(update={"frame_size": None})) == (96, 200)


def test_a_description_above_the_frames_goes_before_the_weights(small_run, tmp_path):
    dataset, scene = write_frames(tmp_path / "dataset", "inverse", (48, 64), 1), render_scene(0, (48, 64))
    segmenter, files = Segmenter(small_run), (dataset / "RGB/0.png", dataset / "Depth/0.png")
    inverse, metric = (
        segmenter.predict(scene.rgb, STORED["inverse"](scene.depth), depth_unit=u) for u in ("inverse", "mm")
    )
    assert agreement(inverse, metric) < 0.9
    assert agreement(segmenter.predict(*files), inverse) == 1
    assert agreement(segmenter.predict(*files, depth_unit="mm"), metric) == 1


def test_another_tools_dataset_yaml_is_passed_by(small_run, scene, tmp_path):
    (tmp_path / "dataset.yaml").write_text("names: [unclosed")
    files = save(tmp_path / "rgb.png", scene.rgb), save(tmp_path / "depth.png", scene.depth)
    assert agreement(*(Segmenter(small_run).predict(*frame) for frame in (files, (scene.rgb, scene.depth)))) == 1


def test_a_point_cloud_takes_its_unit_from_a_description_and_never_from_the_weights(small_run, tmp_path):
    dataset, scene = write_frames(tmp_path, "0.0002", (48, 64), 1), render_scene(0, (48, 64))
    result = Segmenter(small_run).predict(dataset / "RGB/0.png", dataset / "Depth/0.png", intrinsics="50,50,32,24")
    np.testing.assert_allclose(result.point_cloud.points[:, 2], scene.depth[scene.depth > 0] / 1000, rtol=1e-6)
    with pytest.raises(InputError, match="never guesses"):
        Segmenter(small_run).predict(scene.rgb, scene.depth, intrinsics="50,50,32,24")


def test_another_sort_of_number_is_read_by_its_type():
    trained_on = DepthStorage(unit="sunrgbd", types=("uint16",))
    assert interpret(np.full((2, 2), 2.5), None, trained_on=trained_on).values[0, 0] == 2.5
    assert interpret(np.full((2, 2), 8000, np.uint16), None, trained_on=trained_on).values[0, 0] == pytest.approx(1)


def test_resuming_an_older_run_records_its_unit(small_run, tmp_path):
    dataset = write_frames(tmp_path / "dataset", "inverse", (48, 64), 2)
    run = RunFolder(tuned(small_run, dataset, tmp_path / "run"))
    state, weights = run.load(), load_weights(run.path)
    forgetful = weights.config.model_copy(update={"depth_storage": None})
    run.save(replace(state, plan=state.plan.model_copy(update={"config": forgetful})))
    forgetful.save(run.path / "last")
    dformerpp.train(dataset, run.path, resume=True)
    assert json.loads((run.path / "last/config.json").read_text())["depth_storage"]["unit"] == "inverse"


@pytest.mark.parametrize("shift", [0, 9])
def test_a_point_cloud_of_unregistered_depth_is_not_made_in_silence(shift, small_run, tmp_path, said):
    scene, options = render_scene(1, (120, 160)), {"depth_unit": "mm", "intrinsics": "130,130,80,60"}
    files = save(tmp_path / "rgb.png", scene.rgb), save(tmp_path / "depth.png", np.roll(scene.depth, shift, 1))
    dformerpp.predict(*files, out=tmp_path / "out", weights=small_run, **options)
    segmenter = Segmenter(small_run)
    for _ in range(3):
        segmenter.predict(*files, **options)
    assert said().count("edges lie 9 px right") == (2 if shift else 0)


@pytest.mark.parametrize("setting", [{"depth_encoding": "nyu-grey"}, {"channel_order": "bgr"}, {"recipe": "paper-nyu"}])
def test_a_dino_model_takes_only_the_input_that_it_is_built_for(setting, scenes):
    with pytest.raises(InputError, match="takes RGB and log depth"):
        plan_for(scenes, model="dformerpp-dino-small", init="none", **setting)
