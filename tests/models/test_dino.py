import copy
import math

import pytest
import torch

import dformerpp
from dformerpp.models import dino
from dformerpp.models.surfaces import FOCAL_LENGTH, surface_features
from dformerpp.models.upsampling import GuidedUpsampler
from support import relative_error


@pytest.fixture(scope="module")
def model(random_encoder):
    model = dformerpp.create_model("dformerpp-dino-small")
    model.encoder.load_state_dict(random_encoder)
    return model.eval()


def test_no_parameter_is_left_uninitialised():
    size = 33, 47
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # fills new memory with NaN, which shows what is left uninitialised
    try:
        model = dformerpp.create_model("dformerpp-dino-small", 3, reference_size=(56, 70))
    finally:
        torch.use_deterministic_algorithms(False)
    logits = model(torch.randn(1, 3, *size), torch.randn(1, 1, *size))
    assert logits.shape == (1, 3, *size)
    logits.square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@torch.no_grad()
def test_our_attention_is_timms(model, monkeypatch):
    monkeypatch.setattr(dino, "SCORES_IN_CACHE", 300)
    layer, tokens = model.encoder.blocks[0].attn, 5 * torch.randn(2, 36, 384)
    assert relative_error(dino.Bf16Attention(layer)(tokens), layer(tokens)) < 1e-5


@torch.no_grad()
def test_bf16_tokens_are_close_to_fp32(model):
    rgb = torch.randn(2, 3, 70, 98)
    with torch.autocast("cpu"):
        ours = copy.deepcopy(model).freeze(torch.bfloat16).encode_colour(rgb)
    assert ours.dtype == torch.bfloat16
    assert relative_error(ours.float(), model.encode_colour(rgb)) < 0.02


@pytest.mark.parametrize("pitch", [0, 0.3])
def test_surface_features_find_the_floor_and_the_wall(pitch):
    rows, columns = 120, 160
    down = ((torch.arange(rows) - (rows - 1) / 2) / (FOCAL_LENGTH * columns))[:, None].expand(rows, columns)
    drop, ahead = down * math.cos(pitch) + math.sin(pitch), math.cos(pitch) - down * math.sin(pitch)
    to_floor, to_wall = torch.where(drop > 0, 1.2 / drop, torch.inf), 4 / ahead
    depth = torch.minimum(to_floor, to_wall)
    features = surface_features(3 * (depth.log() - depth.log().mean())[None, None])[0]
    tilt, height = features[4], (features[6] + 1) / 3 * depth.log().mean().exp()
    assert tilt[-5, 80].item() == pytest.approx(1, abs=0.01)
    assert tilt[20, 80].item() == pytest.approx(0, abs=0.03)
    torch.testing.assert_close(height, 1.2 - depth * drop, atol=0.1, rtol=0)


def test_upsampling_only_blends_the_logits_nearby():
    torch.manual_seed(0)
    logits = torch.zeros(1, 5, 6, 2)
    logits[..., 0], logits[0, 1, 4, 1] = 7, 1
    fine = GuidedUpsampler(8, 3, 4)(
        logits, torch.randn(1, 5, 6, 8), torch.randn(1, 4, 40, 48), torch.randn(1, 3, 20, 24)
    )[0]
    torch.testing.assert_close(fine[0], torch.full((20, 24), 7.0))
    reached = torch.zeros(20, 24, dtype=torch.bool)
    reached[:12, 12:] = True
    assert torch.equal(fine[1] > 0, reached)
