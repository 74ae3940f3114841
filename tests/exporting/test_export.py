import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import dformerpp
from dformerpp import InputError, Segmenter
from dformerpp.analysis.speed import Case
from dformerpp.data.rendering.scenes import render_scene
from dformerpp.exporting import api
from dformerpp.exporting.graph import WholeModel
from dformerpp.weights.exports import Interface
from dformerpp.weights.sources import load_weights
from support import agreement, relative_error

SIZE = (53, 73)  # no stage divides it evenly
pytestmark = pytest.mark.filterwarnings("ignore")  # the converters warn of their own insides


@pytest.fixture(scope="module")
def weights(run):
    loaded = load_weights(run)
    return replace(loaded, config=loaded.config.model_copy(update={"size": SIZE}))


@pytest.fixture(scope="module")
def onnx_file(weights, tmp_path_factory):
    done = dformerpp.export(weights, out=tmp_path_factory.mktemp("onnx"), size=SIZE)
    assert done.error < 1e-5
    return done.path


def test_onnx_goes_from_raw_frames_to_label_values_in_any_batch(onnx_file, weights):
    scenes, segmenter = [render_scene(seed, SIZE) for seed in range(3)], Segmenter(weights, "cpu")
    rgb, metres = np.stack([s.rgb for s in scenes]), np.stack([s.depth / 1000 for s in scenes]).astype(np.float32)
    metres[0, :5, :5], metres[1, -1, -1] = np.nan, np.inf
    labels, logits = onnxruntime.InferenceSession(onnx_file).run(None, {"rgb": rgb, "depth": metres})
    probabilities = torch.nn.functional.interpolate(torch.from_numpy(logits), SIZE, mode="bilinear").softmax(1)
    for number, expected in enumerate(map(segmenter.predict, rgb, metres)):
        assert relative_error(probabilities[number], expected.probabilities) < 1e-5
        assert (labels[number] == expected.labels).mean() > 0.999


def test_onnx_describes_itself_and_holds_nothing_random_or_private(onnx_file):
    model = onnx.load(onnx_file)
    onnx.checker.check_model(model)
    assert not [node for node in model.graph.node if node.op_type.startswith("Random") or node.domain]
    assert not [node for node in model.graph.node if "Sequence" in node.op_type]  # TensorRT has none
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert (metadata["config.json"]["labels"]["classes"]["2"], metadata["export.json"]["size"]) == ("floor", "53x73")
    assert dformerpp.__path__[0].encode() not in onnx_file.read_bytes()


def test_an_export_serves_as_weights(onnx_file, weights, scenes, tmp_path):
    exported, original, scene = Segmenter(onnx_file.parent), Segmenter(weights, "cpu"), render_scene(5, (106, 146))
    for depth, unit in (scene.depth, None), (1 / scene.depth.clip(1), "inverse"):
        assert agreement(*(each.predict(scene.rgb, depth, depth_unit=unit) for each in (exported, original))) > 0.999
    assert exported.predict(scene.rgb[:, :40], scene.depth[:, :40]).labels.shape == (106, 40)
    rendered = dformerpp.render(tmp_path / "scenes", 4, size=SIZE, seed=9)
    ours, expected = (dformerpp.evaluate(rendered, each, split="all").miou for each in (onnx_file, weights))
    assert ours == pytest.approx(expected, abs=0.05)
    assert dformerpp.evaluate(scenes, onnx_file, split="train").trained_frames == 24
    with pytest.raises(InputError, match="runs once"):
        dformerpp.evaluate(scenes, onnx_file, protocol="multiscale")
    with pytest.raises(InputError, match="only predicts"):
        dformerpp.train(scenes, tmp_path / "run", init=onnx_file)
    with pytest.raises(InputError, match="made from, and --backend"):
        Case(weights=str(onnx_file)).load()
    (tmp_path / "cut.onnx").write_bytes(onnx_file.read_bytes()[:100_000])
    with pytest.raises(InputError, match=r"cut\.onnx is cut short"):
        Segmenter(tmp_path / "cut.onnx")


def test_an_export_that_disagrees_is_not_kept(onnx_file, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "write_onnx", lambda _, __, path: shutil.copy(onnx_file, path))
    other = replace(weights, tensors=weights.tensors | {"head.classifier.bias": torch.arange(8.0) / 10})
    (tmp_path / "model.onnx").write_text("the earlier one")
    with pytest.raises(InputError, match="off PyTorch's"):
        dformerpp.export(other, out=tmp_path / "model.onnx", size=SIZE, overwrite=True)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("model.onnx", "the earlier one")]


@pytest.mark.slow
def test_openvino_in_int8(weights, scenes, tmp_path, capfd):
    done = dformerpp.export(weights, out=tmp_path / "m.xml", format="openvino", size=SIZE, calibration=scenes)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.bin", "m.xml"]
    assert "INFO:nncf" not in "".join(capfd.readouterr())
    assert 'element_type="i8"' in done.path.read_text()
    scene = render_scene(5, SIZE)
    expected = Segmenter(weights, "cpu").predict(scene.rgb, scene.depth).probabilities
    for precision in "fp32", "bf16":  # in one part, and in three
        found = Segmenter(done.path, precision=precision).predict(scene.rgb, scene.depth).probabilities
        assert 1e-5 < relative_error(found, expected) < 0.1


@pytest.mark.slow
def test_core_ml_converts_with_only_its_encoder_in_fp16(weights, tmp_path):
    import coremltools

    done = dformerpp.export(weights, out=tmp_path, format="coreml", size=SIZE)
    assert (done.error is None) == (sys.platform != "darwin")
    spec = coremltools.utils.load_spec(str(done.path))
    assert [each.name for each in (*spec.description.input, *spec.description.output)] == [
        "rgb",
        "depth",
        "labels",
        "logits",
    ]
    (block,) = spec.mlProgram.functions["main"].block_specializations.values()
    kinds = coremltools.proto.MIL_pb2.DataType.Name

    def types_of(name):
        return [kinds(each.outputs[0].type.tensorType.dataType) for each in block.operations if each.type == name]

    assert set(types_of("conv")) == {"FLOAT16"}
    assert set(types_of("matmul")[-30:]) == {"FLOAT32"}  # the factorisation
    assert types_of("log")[0] == "FLOAT32"  # the depth's encoding


@torch.no_grad()
def test_the_head_survives_features_that_would_overflow_fp16(weights):
    loud = replace(weights, tensors=weights.tensors | {"head.context_in.bias": torch.full((128,), 300.0)})
    interface = Interface(size=SIZE, depth_kind="metric", precision="fp16")
    halved, whole = (WholeModel(loud, interface, autocast=autocast) for autocast in (True, False))
    inputs = torch.from_numpy(render_scene(0, SIZE).rgb)[None], torch.rand(1, *SIZE)
    assert 0 < relative_error(halved(*inputs)[1], whole(*inputs)[1]) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "format", "precision", "bound"),
    [
        ("dformerpp-nano", "onnx", "fp16", 0.02),
        ("dformerpp-dino-small", "coreml", "fp16", None),
        ("dformer-tiny", "openvino", "fp32", 1e-4),
        ("dformer-tiny", "coreml", "fp32", None),
    ],
)
def test_the_other_formats_and_precisions(model, format, precision, bound, tmp_path):
    done = dformerpp.export(
        Case(model=model, size=SIZE).load(), out=tmp_path, format=format, size=SIZE, precision=precision
    )
    assert done.path.exists()
    assert bound is None or done.error < bound


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "onx"}, "Did you mean 'onnx'"),
        ({"precision": "int8"}, "precision for onnx"),
        ({"format": "openvino", "precision": "int8"}, "--calibration"),
        ({"size": "4000x4000"}, "smaller --size"),
        ({"depth_kind": "raw"}, "not trained on raw"),
        ({"format": "tensorrt"}, "pip install tensorrt"),
    ],
)
def test_mistakes_are_refused(options, message, run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(InputError, match=message):
        dformerpp.export(run, out=tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten_unasked(onnx_file, run):
    with pytest.raises(InputError, match="--overwrite"):
        dformerpp.export(run, out=onnx_file)


@pytest.mark.slow
def test_compiled_blocks_agree(weights):
    scene, expected = render_scene(0, SIZE), Segmenter(weights, "cpu")
    found = Segmenter(weights, "cpu", compile=True).predict(scene.rgb, scene.depth).probabilities
    assert relative_error(found, expected.predict(scene.rgb, scene.depth).probabilities) < 1e-5
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] in range(4, 7)  # six blocks in four shapes


@pytest.mark.slow
@pytest.mark.parametrize(("model", "parts_in_bf16"), [("dformerpp-nano", 2), ("dformerpp-dino-small", 3)])
def test_openvino_finds_in_the_graph_whether_the_head_reads_the_frame(model, parts_in_bf16, tmp_path):
    done = dformerpp.export(Case(model=model, size=SIZE).load(), out=tmp_path, format="openvino", size=SIZE)
    assert done.error < 1e-4
    assert len(Segmenter(done, precision="bf16")._runtime._parts) == parts_in_bf16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "format", "precision"),
    [
        ("dformerpp-dino-small", "onnx", "fp32"),
        ("dformerpp-dino-small", "openvino", "fp32"),
        ("dformerpp-nano", "openvino", "int8"),
    ],
)
def test_a_model_of_colour_alone_exports(model, format, precision, scenes, tmp_path):
    weights, scene = Case(model=model, variant={"inputs": "rgb"}, size=SIZE).load(), render_scene(5, (106, 146))
    done = dformerpp.export(
        weights, out=tmp_path, format=format, size=(106, 146), precision=precision, calibration=scenes
    )
    found, expected = Segmenter(done).predict(scene.rgb), Segmenter(weights, "cpu", "fp32").predict(scene.rgb)
    assert relative_error(found.probabilities, expected.probabilities) < (0.1 if precision == "int8" else 0.02)
