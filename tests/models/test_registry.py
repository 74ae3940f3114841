import hashlib
import os
import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

import dformerpp
from dformerpp import InputError
from dformerpp.descriptions.pretrained import PretrainedEncoder
from dformerpp.models import registry
from dformerpp.models.dino import DinoShape
from dformerpp.models.families import dino_model
from support import QUICK, REPOSITORY, SmallEncoder, as_options, command, relative_error, tensors_of


@pytest.mark.parametrize(
    ("name", "variant", "message"),
    [
        ("dformerpp-nano", {"window": 4}, "odd number"),
        ("dformerpp-nano", {"fusion": "spars"}, "Did you mean 'sparse'"),
        ("dformer-tiny", {"pool": 7}, "has no setting pool"),
        ("dformerpp-dino-small", {"inputs": "depth"}, "has no setting inputs=depth"),
        ("timm:resnet188", {}, "Did you mean 'resnet18'"),
        ("timm:hf-hub:someone/model", {}, "Unknown timm model"),
        ("timm:vit_tiny_patch16_224", {}, "one input size only"),
    ],
)
def test_a_setting_that_a_model_lacks_is_refused(name, variant, message):
    with pytest.raises(InputError, match=message):
        dformerpp.create_model(name, **variant)


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_records", dict(registry._records))


@pytest.mark.filterwarnings("ignore")  # the converter warns of its own insides
def test_one_record_adds_a_frozen_encoder_of_another_patch_size(own_registry, scenes, scene, tmp_path, monkeypatch):
    torch.manual_seed(0)
    state = timm.create_model("test_vit", num_classes=0).state_dict()  # patches of 16 pixels, and six layers
    (tmp_path / "vit").mkdir()
    save_file(state, file := tmp_path / "vit/model.safetensors")
    monkeypatch.setenv("DFORMERPP_ENCODERS", str(tmp_path))
    source = PretrainedEncoder(
        repository="tests/vit", revision="0", sha256=hashlib.sha256(file.read_bytes()).hexdigest()
    )
    shape = DinoShape(encoder="test_vit", token_width=64, layers=(2, 5), blocks=1)
    registry.register_model(dino_model("patch16", shape, source, teacher_name="vit16"))

    settings = {"size": "96x128", "steps": 1, "batch_size": 2}
    trained = dformerpp.train(scenes, tmp_path / "run", model="patch16", settings=settings, device="cpu")
    assert trained.settings["views"].value == 8  # it has the family's defaults, and the token cache
    assert dformerpp.load_model(trained).encode_colour(torch.zeros(1, 3, 96, 128)).shape == (1, 6, 8, 2 * 64)
    exported = dformerpp.export(trained, out=tmp_path / "model.onnx")
    results = [dformerpp.Segmenter(each, "cpu", "fp32").predict(scene.rgb, scene.depth) for each in (trained, exported)]
    assert relative_error(*(result.probabilities for result in results)) < 1e-4

    registry.register_encoder("student", SmallEncoder)
    options = {"model": "student", "settings": settings, "device": "cpu"}
    distilled = dformerpp.pretrain(scenes, tmp_path / "distilled", objective="distill", teacher="vit16", **options)
    assert len(tensors_of(distilled.run / "last")["head.projections.0.bias"]) == 64
    losses = [
        dformerpp.train(scenes, tmp_path / name, teacher=teacher, **options).metrics["loss"]
        for name, teacher in (("taught", trained.run), ("alone", None))
    ]
    assert losses[0] != losses[1]


@pytest.fixture
def plugin(own_registry, tmp_path, monkeypatch):
    """An installed package with two entry points, beside a module that has none."""
    site = tmp_path / "site"
    (site / "plugin-1.dist-info").mkdir(parents=True)
    (site / "plugin-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1\n")
    (site / "plugin-1.dist-info/entry_points.txt").write_text(
        "[dformerpp.encoders]\nplugged = support:SmallEncoder\nbroken = no_such_module:Encoder\n"
    )
    (site / "stranger.py").write_text("open(__file__ + '.ran', 'w').close()")
    monkeypatch.syspath_prepend(site)
    return site


def test_the_command_finds_an_encoder_by_its_entry_point(plugin, scenes, tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(plugin), str(REPOSITORY / "tests")])}
    options = as_options(QUICK | {"model": "plugged", "steps": 1})
    assert command("train", scenes, "--out", tmp_path / "run", *options, env=environment).returncode == 0
    assert isinstance(dformerpp.load_model(tmp_path / "run").encoder, SmallEncoder)
    assert {"plugged", "broken"} < set(dformerpp.list_models())
    with pytest.raises(InputError, match="no_such_module:Encoder, which cannot be imported"):
        dformerpp.create_model("broken")


@pytest.mark.parametrize("name", ["stranger", "stranger:Encoder", "stranger.Encoder"])
def test_a_weights_file_cannot_have_a_module_imported(name, plugin, run, tmp_path):
    config = Path(shutil.copytree(run / "best", tmp_path / "weights"), "config.json")
    config.write_text(config.read_text().replace("dformerpp-nano", name))
    with pytest.raises(InputError, match="Unknown model"):
        dformerpp.Segmenter(config.parent)
    assert not (plugin / "stranger.py.ran").exists()


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(InputError, match="own models"):
        dformerpp.register_encoder("dformerpp-tiny", SmallEncoder)
