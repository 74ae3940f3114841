"""Every model, recipe and ablation trains and reloads, and each setting changes what it says it does."""

import argparse
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dformerpp
from dformerpp.analysis.cost import cost_of
from dformerpp.models import RGBDEncoder, Variant, registry
from dformerpp.models.ablated_attention import AblatedAttention
from dformerpp.models.attention import DepthGuidedAttention
from dformerpp.models.geometry import Grid, geometry
from dformerpp.training.run_folder import RunFolder
from dformerpp.training.settings.recipes import RECIPES, read_recipe
from dformerpp.weights.format import build_model
from dformerpp.weights.sources import load_weights
from parity import seeded
from support import PRETRAINING, QUICK, relative_error, tensors_of

NANO, CPU = "dformerpp-nano", torch.device("cpu")
ONE_STEP = QUICK | {"steps": 1, "batch_size": 2}
ABLATIONS = [
    {"decoder": "fused"},
    {"decoder": "both"},
    {"fusion": "sparse"},
    {"depth_width": 0.25},
    {"window": 5},
    {"attention": "local"},
    {"attention": "global"},
    {"softmax": "separate"},
    {"pool": 3},
    {"inputs": "rgb"},
    {"inputs": "depth"},
    {"fusion": "sparse", "softmax": "separate", "attention": "local", "decoder": "both", "depth_width": 1},
]


def assert_reloads(run, scene):
    """The saved weights give what the trained model in the run's state gives, and so have lost nothing."""
    state, segmenter = RunFolder(run).load(), dformerpp.Segmenter(run, "cpu", "fp32")
    model = build_model(state.plan.config).eval()
    model.load_state_dict(model.state_dict() | dict(state.model))
    frame = segmenter.read(scene.rgb[:48, :64], scene.depth[:48, :64], None)
    inputs = segmenter._runtime.inputs(frame)
    expected = model(inputs[:, :3], inputs[:, 3:])[0].softmax(0)
    assert relative_error(segmenter.segment(frame).probabilities, expected) < 1e-4
    return state


@pytest.mark.parametrize("variant", ABLATIONS, ids=str)
def test_an_ablation_trains_saves_reloads_and_predicts(variant, run, scenes, scene, tmp_path):
    tuned = dformerpp.train(scenes, tmp_path / "run", init=run, settings=ONE_STEP | variant, device="cpu").run
    state = assert_reloads(tuned, scene)
    assert load_weights(tuned).config.variant == Variant(**variant)
    # A parameter without a gradient would stop a run in several processes.
    assert len(state.optimizer["state"]) == len(list(build_model(state.plan.config).parameters()))
    key = "encoder.stages.2.blocks.1.rgb_update.mlp.expand.weight"
    assert relative_error(state.model[key], tensors_of(run / "best")[key]) < 0.05  # what both variants have is kept


@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_a_recipe_trains_saves_reloads_and_predicts(name, random_encoder, photos, scenes, scene, tmp_path):
    objective, options = read_recipe(name).objective, {"device": "cpu", "init": "none", "recipe": name}
    settings = ONE_STEP | {"crop": "48x64"}
    if objective in ("classify", "distill"):
        data, short = (photos, PRETRAINING | {"steps": 1}) if objective == "classify" else (scenes, settings)
        options = {"device": "cpu", "init": dformerpp.pretrain(data, tmp_path / "first", settings=short, **options).run}
    assert_reloads(dformerpp.train(scenes, tmp_path / "run", settings=settings, **options).run, scene)


def test_a_recipe_extends_another(tmp_path):
    sun = read_recipe("paper-sunrgbd")
    assert (sun.lr, sun.epochs, sun.channel_order, sun.needs_init) == (8e-5, 300, "bgr", True)
    assert [sun.for_model(model)["drop_path"] for model in ("dformer-large", "dformerpp-base")] == [0.2, 0.4]
    (tmp_path / "mine.yaml").write_text("extends: paper-nyu\nsteps: 7\ndrop_path: 0")
    mine = read_recipe(tmp_path / "mine.yaml").for_model("dformerpp-tiny")
    assert (mine["steps"], mine["epochs"], mine["drop_path"]) == (7, None, 0)


def layer_and_inputs(side=16, **variant):
    torch.manual_seed(0)
    layer = AblatedAttention(48, 24, 16, Variant(**variant))
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.2)
    layout = geometry(Grid(4, 4, (64, 64), variant.get("pool", 0)), (side, side), CPU)
    return layer, torch.randn(1, side, side, 48), torch.randn(1, side, side, 24), layout


def test_without_changes_the_plain_layer_is_the_released_one():
    layer, *inputs = layer_and_inputs()
    released = DepthGuidedAttention(48, 24, 16)
    released.load_state_dict(layer.state_dict())
    assert relative_error(layer(*inputs), released(*inputs)) < 1e-6


@pytest.mark.parametrize("window", [1, 3, 7])
def test_local_attention_reaches_its_window_and_no_further(window):
    layer, rgb, depth, layout = layer_and_inputs(attention="local", window=window)
    (grad,) = torch.autograd.grad(layer(rgb, depth.requires_grad_(), layout)[0, 8, 8].sum(), depth)
    assert torch.equal(
        grad[0].any(-1),
        (torch.stack(torch.meshgrid([torch.arange(16)] * 2, indexing="ij")) - 8).abs().amax(0) <= window // 2,
    )


@pytest.mark.parametrize(("attention", "tells"), [("global", False), ("both", True)])
def test_global_attention_cannot_tell_a_neighbour_from_the_rest_of_its_pool(attention, tells):
    layer, rgb, depth, layout = layer_and_inputs(attention=attention)
    swapped = rgb.clone()
    swapped[0, 8, [9, 11]] = rgb[0, 8, [11, 9]]
    assert (relative_error(layer(swapped, depth, layout)[0, 8, 8], layer(rgb, depth, layout)[0, 8, 8]) > 1e-4) == tells


@pytest.mark.parametrize("softmax", ["separate", "joint"])
def test_a_wider_window_and_equations_4_and_5_against_one_query_written_out(softmax):
    layer, rgb, depth, layout = layer_and_inputs(8, softmax=softmax, window=5)
    pooled = [
        pooler.norm(F.adaptive_avg_pool2d(F.gelu(pooler.mix(x)).permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1))
        for pooler, x in ((layer.rgb_pooler, rgb), (layer.depth_pooler, depth))
    ]
    near, far = (
        (layer.key_value.rgb(x) + layer.key_value.depth(e)).reshape(-1, 2, 2, 24)[:, :, 1]  # the second head
        for x, e in ((rgb[:, :4, 2:7], depth[:, :4, 2:7]), pooled)
    )
    queries = layer.rgb_query(rgb)[0, 1, 4, 24:], layer.depth_query(depth)[0, 1, 4, 24:]
    biases = layer.window_bias[1, 5:], next(layer.position_bias(layout).bands(4, torch.float32))[1, 8 + 4]
    if softmax == "separate":
        pairs = zip((near, far), biases, strict=True)
        expected = sum((kv[:, 0] @ sum(queries) / math.sqrt(24) + bias).softmax(0) @ kv[:, 1] for kv, bias in pairs)
    else:
        units, sharpeners = [F.normalize(q, dim=0) for q in queries], (layer.rgb_sharpener, layer.depth_sharpener)
        query = sum((q + s.embedding[1]) * F.softplus(s.temperature[1]) for q, s in zip(units, sharpeners, strict=True))
        both = torch.cat([near, far])
        weights = (F.normalize(both[:, 0]) @ query * math.log(24) + torch.cat(biases)).softmax(0)
        extra = (units[0] @ layer.window_tokens[1] + layer.window_offset[1])[5:]
        expected = (weights + F.pad(extra, (0, 4))) @ both[:, 1]
    assert relative_error(layer(rgb, depth, layout)[0, 1, 4, 24:], expected) < 1e-5


def test_a_fixed_pool_makes_the_cost_linear():
    growth = [
        cost_of(NANO, (960, 1280), 40, pool=pool).macs / cost_of(NANO, (480, 640), 40, pool=pool).macs
        for pool in (7, 0)
    ]
    assert growth[0] < 4.3 < 6 < growth[1]
    assert {layer_and_inputs(side, pool=7)[3].pooled_tokens for side in (4, 16, 50)} == {49}


def test_sparse_fusion_lets_depth_in_only_at_a_stages_last_block():
    blocks = dformerpp.create_model(NANO, fusion="sparse").encoder.stages[2].blocks
    rgb, layout = torch.randn(1, 4, 4, 96), geometry(blocks.grid, (4, 4), CPU)
    same = [torch.equal(*(block(rgb, torch.randn(1, 4, 4, 48), layout)[0] for _ in range(2))) for block in blocks]
    assert same == [True, True, False]


@pytest.mark.parametrize(("decoder", "width"), [("rgb", 192), ("fused", 192), ("both", 192 + 48)])
def test_the_decoder_sees_the_depth_stream_only_if_asked(decoder, width):
    encoder = dformerpp.create_model(NANO, decoder=decoder, depth_width=0.25).encoder
    inputs = torch.randn(1, 3, 64, 64), torch.randn(1, 1, 64, 64)
    before = encoder(*inputs)[-1]
    encoder.stages[3].depth_norm.register_forward_hook(lambda _, __, depth: depth + 1)
    assert (before.shape[-1], torch.equal(encoder(*inputs)[-1], before)) == (width, decoder == "rgb")


@pytest.mark.parametrize("model", [NANO, "dformer-tiny", "timm:test_resnet"])
def test_every_family_pretrains_and_fine_tunes_with_its_depth_parts_frozen(model, photos, scenes, scene, tmp_path):
    first = dformerpp.pretrain(
        photos, tmp_path / "a", recipe="imagenet-rgb", settings=PRETRAINING | {"model": model}
    ).run
    second = dformerpp.train(scenes, tmp_path / "b", init=first, settings=ONE_STEP | {"model": model}).run
    settings = QUICK | {"model": model, "freeze_depth": True, "steps": 2, "lr": 1e-2}
    frozen = assert_reloads(dformerpp.train(scenes, tmp_path / "c", init=second, settings=settings).run, scene).model
    kept = {key for key, value in tensors_of(second / "best").items() if torch.equal(value, frozen[key])}
    assert kept >= {key for key in frozen if "depth" in key} > set()
    assert not {key for key in kept if "depth" not in key and key.endswith(".weight")}


def test_timms_weights_start_both_backbones(scenes, tmp_path, monkeypatch):
    import timm

    create = timm.create_model

    def without_network(name, pretrained, **options):
        model = create(name, False, **options)
        if pretrained:
            nn.init.constant_(model.layer1[0].conv1.weight, 0.25)
        return model

    monkeypatch.setattr(timm, "create_model", without_network)
    settings = ONE_STEP | {"model": "timm:test_resnet"}
    tensors = tensors_of(dformerpp.train(scenes, tmp_path / "run", init="timm", settings=settings).run / "best")
    for stream in "rgb", "depth":
        assert (tensors[f"encoder.{stream}.layer1.0.conv1.weight"] - 0.25).abs().max() < 1e-3


def test_an_encoder_of_ones_own(scenes, scene, tmp_path, monkeypatch):
    class Mine(RGBDEncoder):
        widths = (8, 8, 8)

        def __init__(self, variant):
            super().__init__(variant)
            self.convs = nn.ModuleList(nn.Conv2d(4, 8, stride, stride) for stride in (8, 16, 32))
            self.mix = nn.Linear(8, 8)

        def features(self, rgb, depth):
            maps = [conv(torch.cat([rgb, depth], 1)).permute(0, 2, 3, 1) for conv in self.convs]
            return [each @ self.mix.weight.T + self.mix.bias for each in maps]  # so the layer must stay as it is

    monkeypatch.setattr(registry, "_records", dict(registry._records))
    dformerpp.register_encoder("mine", Mine)
    assert_reloads(dformerpp.train(scenes, tmp_path / "run", settings=ONE_STEP | {"model": "mine"}).run, scene)


def test_the_released_dformer_files_load_with_their_extra_keys(scenes, scene, tmp_path):
    theirs = seeded.state_dict("dformer-tiny")
    norms = {f"backbone.norm{n}.{part}": torch.ones(4) for n in range(4) for part in ("weight", "bias")}
    torch.save({"model": theirs}, tmp_path / "plain.pth")
    torch.save({"model": theirs | norms, "epoch": 1, "optimizer": {}}, tmp_path / "NYUv2_DFormer_Tiny.pth")
    results = [
        dformerpp.Segmenter(file).predict(scene.rgb, scene.depth).probabilities for file in tmp_path.glob("*.pth")
    ]
    np.testing.assert_array_equal(*results)

    encoder = {key.removeprefix("backbone."): value for key, value in theirs.items() if key.startswith("backbone.")}
    last = ("layer_scale_1_e", "layer_scale_2_e", "attn.proj_e.weight", "mlp_e2.fc1.bias", "mlp_e2.norm.weight")
    extras = {key: torch.ones(3) for key in ("pred.weight", *(f"stages.3.1.{name}" for name in last))}
    torch.save(
        {"state_dict": encoder | extras, "args": argparse.Namespace()}, path := tmp_path / "DFormer_Tiny.pth.tar"
    )
    run = dformerpp.train(scenes, tmp_path / "run", init=path, settings=ONE_STEP | {"model": None, "lr": 1e-9}).run
    ours = tensors_of(run / "best")["encoder.stages.3.blocks.1.depth_gate.values.weight"]
    torch.testing.assert_close(ours, encoder["stages.3.1.attn.q_cut.weight"])
