"""What earlier releases stored must still open and mean the same. Never regenerate the files in format-*/.

Tensors are too large to keep, so they are drawn from their stored names and shapes.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

import dformerpp
from dformerpp.data.estimated import estimator_of
from dformerpp.training.optimizers import create_optimizer
from dformerpp.training.run import Run
from dformerpp.weights.exports import ENCODER_INPUTS, FEATURES
from dformerpp.weights.sources import load_weights
from parity import seeded
from support import relative_error

HERE = Path(__file__).parent


def read(name):
    return json.loads((HERE / f"{name}.json").read_text())


def drawn(shapes):
    def one(key, shape):
        noise = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
        is_scale = len(shape) == 1 and key.endswith(("weight", "running_var"))
        return torch.tensor(
            1 + 0.1 * noise if is_scale else noise / np.sqrt(np.prod(shape[1:]) if len(shape) > 1 else 100)
        ).float()

    return {key: one(key, shape) for key, shape in shapes.items()}


def probabilities(stored, folder):
    (folder / "config.json").write_text(json.dumps(stored["config"]))
    safetensors.torch.save_file(drawn(stored["shapes"]), folder / "model.safetensors")
    rgb, grey = seeded.frame(70, 90)
    millimetres = np.where(rgb[..., 0] > 200, 0, 20 * grey.astype(np.uint16))
    return dformerpp.Segmenter(folder, "cpu", "fp32").predict(rgb, millimetres).probabilities[:, ::16, ::16]


@pytest.mark.parametrize(
    "name",
    [
        "format-1/dformerpp-nano",
        "format-1/dformerpp-dino-small",
        "format-2/nano-variant",
        "format-2/dformer-tiny",
        "format-2/two-resnets",
    ],
)
def test_weights_give_what_they_gave(name, tmp_path):
    stored = read(name)
    assert relative_error(probabilities(stored, tmp_path), stored["probabilities"]) < 1e-4


def test_a_run_opens_and_its_optimiser_state_finds_the_same_parameters(tmp_path):
    stored = read("format-1/run")
    torch.save(stored["state"], tmp_path / "state.pt")
    state = Run(tmp_path).load()
    assert (state.step, state.plan.steps, state.plan.val) == (2, 2, ("00004",))
    model = state.plan.config.create_model()
    optimizer = create_optimizer(model, state.plan.settings)
    optimizer.load_state_dict(state.optimizer)
    names = {parameter: name for name, parameter in model.named_parameters()}
    assert [names[parameter] for group in optimizer.param_groups for parameter in group["params"]] == stored["order"]


def test_a_run_at_the_frames_own_size_opens(tmp_path):
    state = read("format-1/run")["state"]
    state["plan"]["settings"]["size"] = "oxw"
    torch.save(state, tmp_path / "state.pt")
    Run(tmp_path).save(Run(tmp_path).load())
    assert Run(tmp_path).load().plan.settings.size == "own"
    assert "size: own" in (tmp_path / "settings.yaml").read_text()


def test_a_pretraining_run_opens(tmp_path):
    stored = read("format-2/pretraining-run")
    torch.save(stored, tmp_path / "state.pt")
    state = Run(tmp_path).load()
    assert (state.step, state.plan.objective, state.plan.config.labels) == (2, "classify", None)
    Run(tmp_path).save(state)
    assert torch.load(tmp_path / "state.pt")["plan"].items() >= stored["plan"].items()


def test_an_exports_description_opens(tmp_path):
    model = onnx.ModelProto()
    onnx.helper.set_model_props(model, read("format-2/export"))
    onnx.save(model, tmp_path / "model.onnx")
    exported = load_weights(tmp_path / "model.onnx")
    assert (exported.interface.size, exported.interface.depth_kind) == ((56, 84), "metric")
    assert exported.require_classes().names_by_value() == {1: "a", 2: "b", 5: "c"}
    assert (*ENCODER_INPUTS, FEATURES) == ("normalised_rgb", "encoded_depth", "features_")  # stored graphs have these


def test_a_record_of_estimated_depth_opens():
    assert estimator_of(HERE / "format-2") == "some/estimator"
