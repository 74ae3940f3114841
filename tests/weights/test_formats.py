"""What earlier releases stored must still open and mean the same. Never regenerate the files in format-*/.

Tensors are too large to keep, so they are drawn from their stored names and shapes.
"""

import base64
import json
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from PIL import Image

import dformerpp
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.datasets.estimated import estimator_of
from dformerpp.training.optimizers import create_optimizer
from dformerpp.training.run_folder import RunFolder
from dformerpp.weights.exports import ENCODER_INPUTS, FEATURES
from dformerpp.weights.format import build_model
from dformerpp.weights.sources import open_weights
from parity import seeded
from support import QUICK, REPOSITORY, relative_error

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


def holds_all_of(new, old):
    return all(holds_all_of(new[key], value) for key, value in old.items()) if isinstance(old, dict) else new == old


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
    state = RunFolder(tmp_path).load()
    assert (state.step, state.plan.steps, state.plan.val) == (2, 2, ("00004",))
    model = build_model(state.plan.config)
    optimizer = create_optimizer(model, state.plan.settings)
    optimizer.load_state_dict(state.optimizer)
    names = {parameter: name for name, parameter in model.named_parameters()}
    assert [names[parameter] for group in optimizer.param_groups for parameter in group["params"]] == stored["order"]


def test_a_run_at_the_frames_own_size_opens(tmp_path):
    state = read("format-1/run")["state"]
    state["plan"]["settings"]["size"] = "oxw"
    torch.save(state, tmp_path / "state.pt")
    RunFolder(tmp_path).save(RunFolder(tmp_path).load())
    assert RunFolder(tmp_path).load().plan.settings.size == "own"
    assert "size: own" in (tmp_path / "settings.yaml").read_text()


def test_a_pretraining_run_opens(tmp_path):
    stored = read("format-2/pretraining-run")
    torch.save(stored, tmp_path / "state.pt")
    state = RunFolder(tmp_path).load()
    assert (state.step, state.plan.objective, state.plan.config.labels) == (2, "classify", None)
    RunFolder(tmp_path).save(state)
    assert holds_all_of(torch.load(tmp_path / "state.pt")["plan"], stored["plan"])


def test_an_exports_description_opens(tmp_path):
    model = onnx.ModelProto()
    onnx.helper.set_model_props(model, read("format-2/export"))
    onnx.save(model, tmp_path / "model.onnx")
    exported = open_weights(tmp_path / "model.onnx")
    assert (exported.interface.size, exported.interface.depth_kind) == ((56, 84), "metric")
    assert exported.require_classes().names_by_value() == {1: "a", 2: "b", 5: "c"}
    assert (*ENCODER_INPUTS, FEATURES) == ("normalised_rgb", "encoded_depth", "features_")  # stored graphs have these


def test_an_older_export_for_inverse_depth_reads_depth_so(tmp_path):
    model, texts = onnx.ModelProto(), read("format-2/export")
    onnx.helper.set_model_props(model, texts | {"export.json": texts["export.json"].replace('"metric"', '"inverse"')})
    onnx.save(model, tmp_path / "model.onnx")
    assert open_weights(tmp_path / "model.onnx").config.usual_depth.unit == "inverse"


def test_a_dataset_of_the_first_releases_reads_and_hashes_as_it_did(tmp_path):
    stored = read("format-2/dataset")
    for name, content in stored["files"].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(base64.b64decode(content))
    dataset = Dataset(tmp_path)
    assert dataset.splits == stored["splits"]
    assert dataset.digest(list(stored["frames"])) == stored["digest"]  # or its runs could not resume
    for name, expected in stored["frames"].items():
        frame = dataset.read(name)
        assert expected["fingerprint"] in dataset.fingerprints(name)
        assert (frame.rgb.tolist(), frame.labels.tolist()) == (expected["rgb"], expected["labels"])
        np.testing.assert_array_equal(frame.depth.values, expected["depth"])


def test_a_record_of_estimated_depth_opens():
    assert estimator_of(HERE / "format-2") == "some/estimator"


# Run by the released code. It leaves a stopped run, a finished one, what they predict and, if it can, exports.
AS_RELEASED = """
import json, signal, sys
from pathlib import Path
import numpy as np
import dformerpp
from dformerpp.data.scenes import render_dataset
from dformerpp.training.loop import Loop

assert Path(dformerpp.__file__).is_relative_to(Path.cwd())
render_dataset(Path("data"), {"train": 12, "test": 3}, size=(48, 64))
settings = json.loads(sys.argv[1])
dformerpp.train("data", "whole", settings=settings, device="cpu")
weights = ["whole"]
if hasattr(dformerpp, "export"):
    weights.append(dformerpp.export("whole", out="model.onnx", depth_kind="inverse").path)
    weights.append(dformerpp.export("whole", out="model.xml", format="openvino").path)
for each in weights:
    unit = "inverse" if str(each).endswith("onnx") else None
    result = dformerpp.Segmenter(each, "cpu").predict("data/RGB/00012.png", "data/Depth/00012.png", depth_unit=unit)
    np.save(f"{each}.npy", result.probabilities)
np.save("confusion.npy", dformerpp.evaluate("data", "whole", split="val", device="cpu").confusion)
update = Loop._update
Loop._update = lambda *arguments: signal.raise_signal(signal.SIGINT) or update(*arguments)
try:
    dformerpp.train("data", "stopped", settings=settings, device="cpu")
except dformerpp.Interrupted:
    pass
"""


@pytest.mark.slow
@pytest.mark.parametrize(("commit", "exports"), [("da3ae42", []), ("8e78043", ["model.onnx", "model.xml"])])
def test_what_a_release_itself_writes_opens_whole(commit, exports, tmp_path):
    archive = subprocess.run(["git", "archive", f"{commit}:src"], capture_output=True, cwd=REPOSITORY)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    subprocess.run([sys.executable, "-c", AS_RELEASED, json.dumps(QUICK)], cwd=tmp_path, check=True)

    data = tmp_path / "data"
    frame = [np.asarray(Image.open(data / role / "00012.png")) for role in ("RGB", "Depth")]
    for name in "whole", *exports:
        found = dformerpp.Segmenter(tmp_path / name, "cpu").predict(*frame).probabilities
        assert relative_error(found, np.load(tmp_path / f"{name}.npy")) < 1e-5
    scores = dformerpp.evaluate(data, tmp_path / "whole", split="val", device="cpu")
    assert np.abs(scores.confusion - np.load(tmp_path / "confusion.npy")).sum() <= 0.002 * scores.confusion.sum()
    assert dformerpp.evaluate(data, tmp_path / "whole", split="train", device="cpu").trained_frames == 11
    resumed = dformerpp.train(data, tmp_path / "stopped", resume=True, device="cpu")
    losses = [[row["loss"] for row in RunFolder(run).load().history] for run in (resumed.run, tmp_path / "whole")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
