import csv
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchmetrics.functional import classification as oracle

import dformerpp
from dformerpp import InputError
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.readers.labels import Classes
from dformerpp.data.rendering.scenes import BALL, CLASSES
from dformerpp.evaluation import depth_worth as worth
from dformerpp.evaluation.metrics import Scores, confusion_matrix, worst_class
from dformerpp.evaluation.protocols import PROTOCOLS
from dformerpp.inference.runtimes.pytorch import runtime
from dformerpp.models.hamburger import HamburgerHead
from dformerpp.weights.format import Weights, build_model
from dformerpp.weights.sources import load_weights
from support import QUICK, save


def scores_of(confusion, protocol="single"):
    classes = Classes(classes={number: str(number) for number in range(len(confusion))})
    return Scores(np.array(confusion), classes, protocol, "test", {})


@given(st.integers(0, 1000), st.sampled_from([2, 7, 300]))
def test_metrics_agree_with_torchmetrics(seed, classes):
    rng = np.random.default_rng(seed)
    truth = rng.integers(-1, classes, (80, 90), np.int16)
    predicted = np.where(rng.random(truth.shape) < 0.6, truth.clip(0), rng.integers(0, classes, truth.shape, np.int16))
    scores = scores_of(confusion_matrix(truth, predicted, classes))
    arguments = torch.from_numpy(predicted).long(), torch.from_numpy(truth).long(), classes
    np.testing.assert_array_equal(scores.confusion, oracle.multiclass_confusion_matrix(*arguments, ignore_index=-1))
    expected = [
        oracle.multiclass_jaccard_index(*arguments, ignore_index=-1),
        oracle.multiclass_accuracy(*arguments, "micro", ignore_index=-1),
        oracle.multiclass_accuracy(*arguments, "macro", ignore_index=-1),
    ]
    ours = [scores.miou, scores.pixel_accuracy, scores.mean_accuracy]
    assert ours == pytest.approx([100 * value.item() for value in expected], rel=1e-5)
    for found, metric in (scores.precision, oracle.multiclass_precision), (scores.recall, oracle.multiclass_recall):
        np.testing.assert_allclose(found, 100 * metric(*arguments, "none", ignore_index=-1), rtol=1e-5)


def test_an_absent_class_counts_only_in_the_authors_protocol():
    confusion = [[3, 1, 0], [0, 4, 0], [0, 0, 0]]
    ours, theirs = scores_of(confusion), scores_of(confusion, "paper")
    assert (ours.miou, theirs.miou) == pytest.approx(((75 + 80) / 2, (75 + 80) / 3))
    assert ours.as_dict()["per_class"][2]["iou"] is None
    assert "stay out of" in ours.caveats()[0]
    assert "count as 0" in theirs.caveats()[0]


def test_evaluate_counts_what_predict_writes(run, scenes, segmenter):
    scores, expected = dformerpp.evaluate(scenes, run, device="cpu"), np.zeros((8, 8), np.int64)
    for name in (scenes / "test.txt").read_text().split():
        labels = segmenter.predict(scenes / f"RGB/{name}.png", scenes / f"Depth/{name}.png").labels
        np.add.at(expected, (np.asarray(Image.open(scenes / f"Label/{name}.png")) - 1, labels - 1), 1)
    assert (scores.split, scores.trained_frames, scores.confusion.dtype) == ("test", 0, np.int64)
    assert scores.confusion.sum() == 5 * 48 * 64
    assert np.abs(scores.confusion - expected).sum() <= 0.001 * expected.sum()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_protocol_scores(protocol, run, scenes):
    scores = dformerpp.evaluate(scenes, run, protocol=protocol, limit=2)
    assert (scores.as_dict()["protocol"], scores.as_dict()["frames"]) == (protocol, 2)
    assert scores.pixel_accuracy > 40


def test_scoring_trained_frames_is_said_even_under_other_names(run, own_scenes):
    for folder in "RGB", "Depth", "Label":
        shutil.copy(own_scenes / folder / "00000.png", own_scenes / folder / "00031.png")
    scores = dformerpp.evaluate(own_scenes, run)
    assert scores.as_dict()["trained_frames"] == 1
    assert "trained on 1 of these 5" in scores.caveats()[0]


def test_without_lists_the_held_out_frames_are_reused(own_scenes, tmp_path):
    for listed in own_scenes.glob("*.txt"):
        listed.unlink()
    result = dformerpp.train(own_scenes, tmp_path / "run", settings=QUICK)
    scores = dformerpp.evaluate(own_scenes, result.run)
    assert (scores.split, scores.trained_frames, scores.miou) == ("val", 0, result.scores.miou)
    assert list(scores.frame_accuracy) == (result.run / "val.txt").read_text().split() == ["00015", "00016", "00017"]
    assert dformerpp.evaluate(own_scenes, result.run, split="train").trained_frames == 29
    with pytest.raises(InputError, match="no test frames"):
        dformerpp.evaluate(own_scenes, result.run, split="test")


def test_weights_with_hardly_a_class_of_the_dataset_are_refused(run, own_scenes):
    (own_scenes / "dataset.yaml").write_text("ignore: [3, 4, 5, 6, 7, 8]\nclasses: {1: Wall, 2: road}")
    with pytest.raises(InputError, match=r"differ: 2 is 'floor' against 'road'"):
        dformerpp.evaluate(own_scenes, run)


def test_older_weights_are_scored_over_the_classes_that_both_have(run, scenes, own_scenes, tmp_path):
    """The values are reversed, and the balls are now lamps."""
    names = {9 - value: "lamp" if name == "ball" else name.upper() for value, name in CLASSES.items()}
    (own_scenes / "dataset.yaml").write_text(f"classes: {names}")
    for file in (own_scenes / "Label").iterdir():
        save(file, 9 - np.asarray(Image.open(file)))
    expected = dformerpp.evaluate(scenes, run).confusion
    expected[BALL - 1] = 0
    scores = dformerpp.evaluate(own_scenes, run, out=tmp_path / "out")
    np.testing.assert_array_equal(scores.confusion, expected)
    assert expected[:, BALL - 1].any()  # which would give it an IoU of 0
    assert scores.miou == pytest.approx(np.nanmean(np.delete(scores_of(expected).iou, BALL - 1)))
    assert "ball" not in [row["name"] for row in scores.as_dict()["per_class"]]
    assert "do not know lamp" in scores.caveats()[0]
    assert "has no ball" in (tmp_path / "out/report.html").read_text("utf-8")


def test_a_class_that_was_not_learnt_gets_a_plain_line():
    lines = scores_of([[900, 0, 100, 0], [30, 1, 9, 0], [0, 0, 2, 0], [0, 0, 0, 0]]).unlearnt_caveats()
    assert lines == [
        "The class 1 has not been learnt: in these frames, 75% of it is taken for 0.",
        "The class 2 has not been learnt: in these frames, only 2% of the pixels that are given it are right.",
    ]


def test_the_worst_class_of_a_frame_may_be_small_but_no_speck():
    confusion = np.array([[10_000, 0, 0, 500], [20, 0, 0, 0], [3, 0, 0, 0], [0, 0, 0, 500]])
    assert worst_class(confusion) == (1, 0, 20)
    assert worst_class(np.diag([3, 3])) is None


@pytest.mark.parametrize("most_frames", [40, 2])
def test_hidden_depth_scores_as_files_of_holes_do(most_frames, run, segmenter, own_scenes, monkeypatch, said):
    monkeypatch.setattr(worth, "MOST_FRAMES", most_frames)
    found = worth.depth_worth(segmenter, Dataset(own_scenes), dformerpp.evaluate(own_scenes, run))
    assert "all holes" not in said()
    if most_frames == 2:
        (own_scenes / "test.txt").write_text("00028\n00030\n")

    def labelled_miou():
        scores = dformerpp.evaluate(own_scenes, run)
        return scores.iou[scores.confusion.any(1)].mean()

    assert found.miou == labelled_miou()
    for file in (own_scenes / "Depth").iterdir():
        save(file, np.zeros((48, 64), np.uint16))
    assert found.miou_without_depth == labelled_miou() < found.miou


def test_the_report_stands_alone_and_keeps_names_as_text(own_scenes, tmp_path):
    description = own_scenes / "dataset.yaml"
    description.write_text(description.read_text().replace("wall", "=1+1"))
    description.write_text(
        description.read_text().replace("ball", "<script>a</script>").replace("box", r"$\bad$ 箱"), "utf-8"
    )
    run = dformerpp.train(own_scenes, tmp_path / "run", settings=QUICK).run
    scores = dformerpp.evaluate(own_scenes, run, out=tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;a" in page
    assert f"{scores.miou:.2f}" in page
    assert page.count("src=") == page.count('src="data:') == 1 + 4 * 5
    assert json.loads((tmp_path / "out/scores.json").read_text())["confusion"] == scores.confusion.tolist()
    rows = list(csv.DictReader((tmp_path / "out/class-scores.csv").read_text("utf-8-sig").splitlines()))
    assert [rows[0]["name"], rows[5]["name"], float(rows[0]["iou"])] == ["'=1+1", r"$\bad$ 箱", scores.iou[0]]
    with pytest.raises(InputError, match="not from an earlier evaluation"):
        dformerpp.evaluate(own_scenes, run, out=run)


@pytest.mark.parametrize(
    ("model", "protocol", "hardware", "expected"),
    [
        ("dformerpp-tiny", "single", True, torch.bfloat16),
        ("dformerpp-tiny", "single", False, torch.float32),
        ("dformerpp-tiny", "paper", True, torch.float32),
        ("dformer-tiny", "single", True, torch.float32),
    ],
)
def test_the_default_precision_is_bf16_only_where_it_pays_and_no_paper_is_matched(
    model, protocol, hardware, expected, scenes, run, monkeypatch
):
    config = load_weights(run).config.model_copy(update={"model": model})
    weights, seen = Weights(model, config, build_model(config).state_dict()), set()
    monkeypatch.setattr(runtime, "has_bf16", lambda _: hardware)
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, logits: seen.add(logits.dtype) if isinstance(module, HamburgerHead) else None
    ):
        dformerpp.evaluate(scenes, weights, protocol=protocol, limit=1, device="cpu")
    assert seen == {expected}
