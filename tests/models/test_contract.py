"""What every family of models must do. A small member stands for each; `make test-full` adds released ones."""

import copy

import pytest
import torch

import dformerpp
from dformerpp.data.readers.labels import Classes
from dformerpp.data.rendering.scenes import render_scene
from dformerpp.descriptions.preprocessing import Preprocessing
from dformerpp.inference.runtimes.pytorch.inputs import encode_frame
from dformerpp.models import registry
from dformerpp.models.dformer import DFormerShape
from dformerpp.models.encoder import EncoderShape
from dformerpp.models.families import conference_model, custom_model, paper_model, two_backbone_model
from dformerpp.models.preprocessing import Preprocessor
from dformerpp.weights.config import Config
from dformerpp.weights.format import Weights, build_model
from support import SmallEncoder, relative_error

SIZE = (67, 85)  # no stride divides it
CLASSES = 3
pytestmark = pytest.mark.filterwarnings("ignore")  # the converters warn of their own insides

SMALL_MEMBERS = {
    record.name: record
    for record in (
        paper_model("paper", EncoderShape(widths=(24, 24, 48, 48), blocks=(1, 1, 1, 1), bias_width=16), head_width=32),
        conference_model("conference", DFormerShape(widths=(16, 16, 32, 32), blocks=(1, 1, 1, 1))),
        two_backbone_model("two-backbones", "test_resnet"),
        custom_model("custom", SmallEncoder),
    )
}
RELEASED = ["dformerpp-tiny", "dformer-tiny", "timm:resnet18"]


@pytest.fixture(
    scope="module",
    params=[*SMALL_MEMBERS, "dformerpp-dino-small", *(pytest.param(name, marks=pytest.mark.slow) for name in RELEASED)],
)
def weights(request, random_encoder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_records", registry._records | SMALL_MEMBERS)
        record = registry.find_record(request.param)
        config = Config(
            model=record.name,
            reference_size=(64, 96),
            size=SIZE,
            preprocessing=Preprocessing(depth_encoding=record.depth_encoding),
            labels=Classes(classes={1: "a", 2: "b", 7: "c"}),
            encoder=record.pretrained_encoder,
        )
        torch.manual_seed(0)
        yield Weights(record.name, config, config.stored_part(build_model(config).state_dict()))


@pytest.fixture(scope="module")
def model(weights):
    return weights.create_model().eval()


def frames(batch, size):
    return torch.randn(batch, 4, *size, generator=torch.Generator().manual_seed(1)).split([3, 1], 1)


def test_every_parameter_gets_a_finite_gradient(model):
    trained = copy.deepcopy(model).train()
    trained(*frames(2, SIZE)).square().mean().backward()
    lacking = [name for name, each in trained.named_parameters() if each.grad is None or not each.grad.isfinite().all()]
    assert lacking == []


@pytest.mark.parametrize("size", [(1, 1), (28, 90), (33, 47), (130, 106)])
@torch.no_grad()
def test_any_size_gives_logits_of_that_size(model, size):
    logits = model(*frames(1, size))
    assert logits.shape == (1, CLASSES, *size)
    assert logits.isfinite().all()


@torch.no_grad()
def test_the_record_tells_the_truth_about_the_encoder(model, weights):
    (rgb, depth), record = frames(1, SIZE), registry.find_record(weights.config.model)
    features = model.encode(rgb, depth)
    assert len(features) == model.feature_count
    assert features[-1].equal(model.encode(rgb, -depth)[-1]) == record.encodes_colour_alone
    if record.encodes_colour_alone:
        assert model.encode_colour(rgb).equal(features[0])
    assert all(each.ndim == 4 for each in model.feature_maps(rgb, depth).values())


def test_saved_weights_predict_what_the_model_gave(model, weights, tmp_path):
    weights.save(tmp_path)
    scene, segmenter = render_scene(0, SIZE), dformerpp.Segmenter(tmp_path, "cpu", "fp32")
    inputs = encode_frame(segmenter.read(scene.rgb, scene.depth, None), Preprocessor(weights.config.preprocessing))
    expected = model(inputs[:, :3], inputs[:, 3:])[0].softmax(0)
    assert relative_error(segmenter.predict(scene.rgb, scene.depth).probabilities, expected) < 1e-5


def test_the_onnx_export_predicts_the_same(weights, tmp_path):
    export, scene = dformerpp.export(weights, out=tmp_path, size=SIZE), render_scene(5, SIZE)
    found, expected = (
        dformerpp.Segmenter(each, "cpu", "fp32").predict(scene.rgb, scene.depth) for each in (export, weights)
    )
    assert relative_error(found.probabilities, expected.probabilities) < 1e-4
