import copy
import math
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dformerpp
from dformerpp.models import position
from dformerpp.models.geometry import Grid, geometry
from dformerpp.models.layers import FeedForward, add_branch
from dformerpp.ops import bands
from dformerpp.ops.attention.queries import sharpen
from support import relative_error

CPU = torch.device("cpu")


def nano(**options):
    torch.manual_seed(0)
    return dformerpp.create_model("dformerpp-nano", 5, reference_size=(64, 96), **options)


def frames(batch=2, size=(64, 96)):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(batch, 3, *size, generator=generator), torch.randn(batch, 1, *size, generator=generator)


def gradients(model):
    torch.manual_seed(2)
    model(*frames()).square().mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def literal_bias(module, stride, reference_size, size):
    """The MLP on every query and key of the reference map, then two bilinear resizes."""
    pool, offsets = 32 // stride, []
    for side in reference_size:
        queries = torch.arange(side // stride, dtype=torch.float32)
        keys = F.adaptive_avg_pool1d(queries[None], len(queries) // pool)[0]
        t = 8 * (queries[:, None] - keys) / (224 // stride - 1)
        offsets.append(t.sign() * torch.log2(1 + t.abs()) / 3)
    pairs = torch.stack(torch.broadcast_tensors(offsets[0][:, None, :, None], offsets[1][None, :, None, :]), -1)
    hidden = F.linear(pairs, module.hidden.weight, module.hidden.bias).relu()
    bias = F.linear(hidden, module.output.weight, module.output.bias).permute(4, 0, 1, 2, 3)
    over_keys = F.interpolate(bias.flatten(1, 2), (size[0] // pool, size[1] // pool), mode="bilinear")
    over_queries = F.interpolate(over_keys.flatten(2).mT.unflatten(2, bias.shape[1:3]), size, mode="bilinear")
    return over_queries.flatten(2).mT


@given(st.sampled_from([4, 8, 16, 32]), st.tuples(*[st.integers(32, 150)] * 2), st.tuples(*[st.integers(8, 21)] * 2))
def test_position_bias_at_any_reference_size(stride, reference_size, size):
    torch.manual_seed(0)
    module = position.PositionBias(heads=2, hidden=16)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    module.hidden.weight.data[:2, 1] = 0  # units that never switch along a row
    bias = module(geometry(Grid(stride, 32 // stride, reference_size), size, CPU))
    ours, expected = (
        torch.cat(list(bias.bands(1, torch.float32)), 1),
        literal_bias(module, stride, reference_size, size),
    )
    assert relative_error(ours, expected) < 1e-5
    direction = torch.randn_like(ours)
    both = [torch.autograd.grad(output, list(module.parameters()), direction) for output in (ours, expected)]
    assert relative_error(*(torch.cat([part.flatten() for part in parts]) for parts in both)) < 1e-4


@given(st.integers(4, 23), st.integers(4, 23), st.booleans())
def test_pooling_is_adaptive_average_pooling(rows, columns, as_products):
    tokens = torch.randn(2, rows, columns, 3, generator=torch.Generator().manual_seed(0))
    expected = F.adaptive_avg_pool2d(tokens.permute(0, 3, 1, 2), (rows // 4, columns // 4)).permute(0, 2, 3, 1)
    with patch.object(torch.compiler, "is_compiling", lambda: as_products):  # as on a GPU and in exports
        torch.testing.assert_close(geometry(Grid(8, 4, (64, 64)), (rows, columns), CPU).pool(tokens), expected)


@pytest.mark.parametrize("band", [1, 300, 1200])
def test_feed_forward_in_bands_equals_the_whole(band):
    torch.manual_seed(0)
    mlp, tokens = FeedForward(6, 2), torch.randn(3, 7, 5, 6, requires_grad=True)
    hidden = F.linear(mlp.norm(mlp.outer_norm(tokens)), mlp.expand.weight, mlp.expand.bias).permute(0, 3, 1, 2)
    expected = F.linear(F.gelu(hidden + mlp.conv(hidden)).permute(0, 2, 3, 1), mlp.reduce.weight, mlp.reduce.bias)
    with patch.object(bands, "CPU_BAND", band), patch("dformerpp.models.layers.SMALL_HIDDEN_LAYER", 0):
        ours = mlp(tokens)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [tokens, *mlp.parameters()]) for y in (ours, expected)))


@pytest.mark.parametrize("size", [(1, 1), (16, 16), (28, 90), (29, 29), (33, 47), (130, 106)])
def test_any_input_size(size):
    logits = nano().eval()(*frames(1, size))
    assert logits.shape == (1, 5, *size)
    assert logits.isfinite().all()


def test_nano_is_one_to_two_million_parameters():
    assert 1e6 < sum(parameter.numel() for parameter in dformerpp.create_model("dformerpp-nano").parameters()) < 2e6


def test_every_parameter_gets_a_gradient():
    assert [name for name, gradient in gradients(nano()).items() if gradient is None or not gradient.any()] == []


def test_recomputing_activations_changes_no_gradient():
    recomputing = nano(drop_path=0.3)
    recomputing.recompute_activations()
    torch.testing.assert_close(gradients(recomputing), gradients(nano(drop_path=0.3)))


def test_epsilons_are_the_released_ones():
    norms = {name: module.eps for name, module in nano().named_modules() if hasattr(module, "eps")}
    for name, eps in norms.items():
        expected = 1e-3 if name.startswith("head.") else 1e-5 if "_embedding." in name or "_pooler." in name else 1e-6
        assert eps == expected, name
    assert set(norms.values()) == {1e-3, 1e-5, 1e-6}


def test_initial_values_and_stochastic_depth():
    torch.manual_seed(0)
    model = dformerpp.create_model("dformerpp-tiny", drop_path=0.2)
    stage = model.encoder.stages[2]
    attention, mlp = stage.blocks[0].attention, stage.blocks[0].rgb_update.mlp
    deviations = [
        (mlp.expand.weight, 0.02),
        (mlp.conv.weight, math.sqrt(2 / 9)),
        (stage.rgb_embedding.conv.weight, math.sqrt(2 / (9 * 192))),
        (attention.rgb_pooler.mix.weight, math.sqrt(2 / 192)),
        (attention.window_tokens, 0.02),
        (attention.window_bias, 0.0004),
        (attention.rgb_sharpener.embedding, 0.02),
        (model.head.squeeze.weight, math.sqrt(2 / 672)),
    ]
    for parameter, deviation in deviations:
        assert parameter.std().item() == pytest.approx(deviation, rel=3 / math.sqrt(parameter.numel()))
    assert F.softplus(attention.depth_sharpener.temperature).flatten().tolist() == pytest.approx([1 / 0.24] * 8)
    assert not any(parameter.any() for name, parameter in model.named_parameters() if name.endswith(".bias"))
    rates = [block.rgb_update.drop_path for stage in model.encoder.stages for block in stage.blocks]
    assert rates == pytest.approx([0.01 * number for number in range(21)])


def test_stochastic_depth_drops_whole_images_and_keeps_the_mean():
    update = nano(drop_path=0.25).encoder.stages[3].blocks[0].rgb_update
    added = add_branch(torch.zeros(2000, 2, 2, 1), torch.ones(2000, 2, 2, 1), update.drop_path).flatten(1)
    assert (added == added[:, :1]).all()
    assert added.unique().tolist() == pytest.approx([0, 4 / 3])
    assert added.mean().item() == pytest.approx(1, abs=0.04)


def test_a_frozen_model_agrees_and_repeats():
    model = nano()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    frozen = copy.deepcopy(model).freeze()
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with torch.inference_mode():
        first, *later = (frozen(*frames()) for _ in range(3))  # the bias is built, then kept, then reused
    assert all(torch.equal(first, logits) for logits in later)
    assert relative_error(first, model.eval()(*frames())) < 1e-5
    assert relative_error(frozen(*(batch[1:] for batch in frames())), first[1:]) < 1e-5
    gradients(model.train())  # what inference mode cached must serve training too


def test_kept_biases_stay_within_their_limit():
    frozen = nano().freeze()
    biases = [module for module in frozen.modules() if isinstance(module, position.FrozenPositionBias)]

    def kept():
        return sum(bias.latest.nbytes for bias in biases if bias.latest.keep)

    with patch.object(position, "CACHE_BYTES", 12_000):
        for size in (64, 96), (64, 64), (64, 96):
            frozen(*frames(1, size))
            assert kept() == 0
            frozen(*frames(1, size))
            assert 0 < kept() <= 12_000


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_is_close_and_trains(dtype):
    model = nano().eval()
    with torch.autocast("cpu", dtype):
        logits = model(*frames())
    assert relative_error(logits.float().softmax(1), model(*frames()).softmax(1)) < 0.05
    logits.float().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_route_for_other_devices_keeps_every_tensor_on_the_device():
    model = nano(drop_path=0.1).to("meta")
    with patch("torch.autocast"):  # there is none for this device
        logits = model(*(batch.to("meta") for batch in frames()))
    logits.sum().backward()
    assert logits.shape == (2, 5, 64, 96)
    assert all(parameter.grad.is_meta for parameter in model.parameters())


def test_unknown_model_names_the_nearest():
    with pytest.raises(dformerpp.InputError, match="Did you mean 'dformerpp-tiny'"):
        dformerpp.create_model("dformerpp-tny")


def test_a_query_of_zeros_stays_finite_in_fp16():
    by = nano().encoder.stages[0].blocks[0].attention.depth_sharpener()
    queries = torch.zeros(1, 1, 24)
    torch.testing.assert_close(sharpen(queries.half(), by, 6.0), sharpen(queries, by, 6.0))


def test_the_depth_stream_has_nothing_of_the_colour_backbone():
    model = dformerpp.create_model("timm:hgnetv2_b0")
    model.encoder.rgb.depth_conv = model.head.depthwise = torch.nn.Identity()
    assert model.depth_stream() == [model.encoder.depth]


def test_compile_reaches_every_encoder(monkeypatch):
    compiled = []
    monkeypatch.setattr(torch.nn.Module, "compile", lambda module, **_: compiled.append(module))
    for name in "dformerpp-dino-small", "timm:test_resnet":
        (model := dformerpp.create_model(name)).compile_blocks()
        reached = sum(parameter.numel() for module in compiled for parameter in module.parameters())
        assert reached > 0.9 * sum(parameter.numel() for parameter in model.encoder.parameters())
        compiled.clear()


def test_the_documented_subpackage_needs_no_import_of_its_own():
    subprocess.run([sys.executable, "-c", "import dformerpp; dformerpp.models.RGBDEncoder"], check=True)
