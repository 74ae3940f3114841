import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import dformerpp
from dformerpp.analysis import robustness
from dformerpp.analysis.activations import PAPERS_LAYER, components
from dformerpp.analysis.cost import cost_of
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.inference import drawing
from dformerpp.weights.sources import load_weights
from support import command, relative_error


def test_nanos_macs_by_hand():
    total = attention = 0
    widths, pooled = (24, 48, 96, 192), 15 * 20
    for stage, (c, blocks) in enumerate(zip(widths, (1, 1, 3, 1), strict=True)):
        n, d = 120 * 160 // 4**stage, c // 2
        total += n * (9 * (c // 2 * c + d // 2 * d) if stage else 49 * (3 * c + d))
        colour_update, depth_update = (n * (c * w + 8 * w * w + 36 * w) for w in (c, d))
        if stage < 3:
            layers = n * (c * c + d * c + c * c + d * d) + (n + pooled) * (c + d) * 2 * c + depth_update
        else:
            layers = n * (c + d) * 3 * c
        attention += blocks * n * c * (2 * (9 + pooled) + 9 if stage < 3 else 2 * n)
        total += blocks * (layers + colour_update)
    features, bases, codes = torch.rand(4800, 128), torch.rand(128, 16), torch.rand(4800, 16)
    with FlopCounterMode(display=False) as factorisation:
        _ = features @ bases, codes @ bases.T
        for step in range(8):
            _ = features @ bases, codes @ (bases.T @ bases)
            _ = (features.T @ codes, bases @ (codes.T @ codes)) if step < 7 else None
    head = 4800 * 128 * (48 + 96 + 192 + 3 * 128 + 40) + factorisation.get_total_flops() // 2
    cost = cost_of("dformerpp-nano", (480, 640), 40)
    assert (cost.macs, cost.attention_macs, cost.parameters) == (total + attention + head, attention, 1_451_567)


@pytest.mark.parametrize("model", ["dformer-tiny", "dformerpp-dino-small", "timm:resnet18"])
def test_other_families_cost_about_what_pytorch_counts(model):
    built, size = dformerpp.create_model(model).eval().requires_grad_(False), (112, 140)
    with (
        FlopCounterMode(display=False) as counter,
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        torch.autocast("cpu"),
    ):
        built.encoder(torch.zeros(1, 3, *size), *[torch.zeros(1, 1, *size)] * ("dino" not in model))
    (cost,) = dformerpp.model_costs([model], size)
    assert counter.get_total_flops() / 2 < cost.macs < counter.get_total_flops() / 2 + 7e8  # the head is the rest


def test_robustness_starts_at_evaluates_score_and_falls(run, scenes, tmp_path):
    found = dformerpp.analyze_robustness(scenes, run, out=tmp_path, levels=[60], split="train", device="cpu")
    clean = dformerpp.evaluate(scenes, run, split="train", device="cpu").miou
    assert [(row["fault"], row["level"], row["miou"] == clean) for row in found.rows] == [
        (fault, level, not level) for fault in ("shift", "holes", "noise") for level in (0, 60)
    ]
    assert all(row["miou"] < clean - 1 for row in found.rows if row["level"])
    assert json.loads((tmp_path / "robustness.json").read_text()) == found.rows
    assert Image.open(found.picture).width > 1000


def test_the_shift_is_the_papers():
    values, moves = np.arange(100 * 200, dtype=np.float32).reshape(100, 200), []
    for seed in range(200):
        moved = robustness.shifted(values, 0.2, np.random.default_rng(seed))
        down, right = np.subtract((50, 100), divmod(int(moved[50, 100]), 200))
        assert np.isfinite(moved).sum() == (100 - abs(down)) * (200 - abs(right))
        moves.append((down, right))
    np.testing.assert_allclose([np.min(moves, 0), np.max(moves, 0)], [[-20, -40], [20, 40]], atol=1)


def test_statistics_find_a_shift_where_it_was_put(run, scenes, tmp_path):
    weights, key = load_weights(run), "encoder.stages.1.rgb_embedding.norm."
    doubled = {key + part: 2 * weights.tensors[key + part] for part in ("weight", "bias")}
    replace(weights, tensors=weights.tensors | doubled).save(tmp_path / "after")
    rows = dformerpp.analyze_statistics(scenes, run, tmp_path / "after", out=tmp_path, limit=3).rows
    shifts = {row["layer"]: (row["mean_shift"], row["deviation_shift"]) for row in rows}
    assert {shift for layer, shift in shifts.items() if ".stages.0." in layer} == {(0, 0)}
    assert shifts[PAPERS_LAYER][1] == pytest.approx(np.log(2), rel=1e-4)


def test_features_are_drawn_by_their_principal_components(run, scene, tmp_path):
    features = torch.randn(9, 7, 6, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 7)
    left, values, _ = np.linalg.svd((features - features.mean((0, 1))).reshape(63, 6).numpy())
    assert relative_error(components(features).abs().reshape(63, 3), np.abs(left[:, :3] * values[:3])) < 1e-5
    picture = Image.open(dformerpp.analyze_features(scene.rgb, scene.depth, [run, run / "last"], out=tmp_path).picture)
    assert picture.size == (4 * 327, 5 * 268)


def test_predictions_stand_beside_the_labels(run, segmenter, scenes, tmp_path):
    picture = np.asarray(Image.open(dformerpp.analyze_predictions(scenes, [run], out=tmp_path, limit=1).picture))
    dataset = Dataset(scenes)
    frame = dataset.read(dataset.splits["test"][2])
    for column, numbers in (2, frame.labels), (3, segmenter.segment(frame).class_numbers):
        panel = picture[28 : 28 + 240 : 5, 327 * column : 327 * column + 320 : 5]
        np.testing.assert_array_equal(panel, drawing.painted(numbers, dataset.classes))


def test_accuracy_against_cost(run, scenes, tmp_path):
    (row,) = dformerpp.analyze_cost(scenes, run, out=tmp_path).rows
    assert row["miou"] == dformerpp.evaluate(scenes, run).miou
    assert row["macs"] == dformerpp.model_costs(["dformerpp-nano"], "48x64", 8)[0].macs


@pytest.mark.slow
def test_the_benchmark_checks_what_it_times(run):
    options = "--size", "48x64", "--repeats", 1, "--device", "cpu", "--json"
    done = command("benchmark", "--weights", run, "--training", "--precision", "bf16", "--precision", "int8", *options)
    (timing,) = json.loads(done.stdout)
    assert (timing["mode"], timing["precision"], timing["batch_size"]) == ("training", "bf16", 2)
    assert timing["frames_per_second"] == pytest.approx(2 / timing["seconds"])
    assert 100 < timing["peak_megabytes"] < 5000
    assert 1e-4 < timing["error"] < 0.05
    assert (timing["within_tolerance"], done.returncode) == ((True, 0) if timing["error"] <= 0.02 else (False, 1))
