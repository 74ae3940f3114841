"""Without PyTorch's private operators, everything still works, and the log says why it is slower."""

from types import SimpleNamespace

import pytest
import torch

import dformerpp
from dformerpp.data.rendering.scenes import render_dataset
from dformerpp.ops import private_api
from support import relative_error

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build has no oneDNN")


@pytest.fixture
def break_pytorch(monkeypatch):
    def forget_trials():
        private_api.onednn.cache_clear()
        private_api._fused_softmax_backward.cache_clear()

    def replace_operators(**operators):
        monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**operators))
        monkeypatch.delattr(torch, "_softmax_backward_data")
        forget_trials()

    yield replace_operators
    forget_trials()


def test_the_operators_pass_their_trial_on_this_release():
    assert private_api.onednn(torch.float32)
    assert private_api._fused_softmax_backward()


@pytest.mark.parametrize("model", ["dformerpp-dino-small", "dformerpp-tiny"])
def test_models_train_and_predict_the_same_without_them(model, break_pytorch, random_encoder, scene, tmp_path, said):
    def train_and_predict(out):
        settings = {"size": "56x75", "steps": 2, "batch_size": 2, "holdout": 0, "validations": 1, "cache_gb": 0}
        options = {"model": model, "init": "none", "settings": settings | {"precision": "fp32"}, "device": "cpu"}
        loss = dformerpp.train(dataset, out, **options).metrics["loss"]
        segmenters = (dformerpp.Segmenter(tmp_path / "with", "cpu", precision) for precision in ("fp32", "bf16"))
        return loss, *(segmenter.predict(scene.rgb, scene.depth).probabilities for segmenter in segmenters)

    render_dataset(dataset := tmp_path / "scenes", {"train": 4}, (56, 75))
    expected = train_and_predict(tmp_path / "with")
    break_pytorch()
    found = train_and_predict(tmp_path / "without")
    assert found[0] == pytest.approx(expected[0], rel=1e-3)
    assert relative_error(found[1], expected[1]) < 1e-5
    assert relative_error(found[2], expected[1]) < 0.02
    assert said().count("oneDNN operators for torch.float32 cannot be used (AttributeError") == 1
    assert "gradient of the softmax cannot be used" in said()


@pytest.mark.parametrize("changed", [lambda tokens: tokens, lambda *given: -torch.nn.functional.linear(*given[:3])])
def test_an_operator_with_other_arguments_or_answers_is_not_used(changed, break_pytorch):
    kept = {name: getattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_convolution_pointwise")}
    break_pytorch(_linear_pointwise=changed, **kept)
    assert private_api.onednn(torch.float32) is None


def test_the_public_gradient_of_the_softmax_is_autograds(break_pytorch):
    break_pytorch()
    scores, grad = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(0)).double()
    weights = scores.requires_grad_().softmax(-1)
    torch.testing.assert_close(
        private_api.softmax_backward(grad, weights), torch.autograd.grad(weights, scores, grad)[0]
    )
