import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dformerpp.inference.score_map import ScoreMap

sides = st.integers(1, 90)


@given(st.integers(1, 300), sides, sides, sides, sides)
def test_results_are_those_of_pytorchs_resize_and_softmax(classes, rows, columns, height, width):
    logits = 3 * torch.randn(rows, columns, classes, generator=torch.Generator().manual_seed(0)).permute(2, 0, 1)
    expected = F.interpolate(logits[None].double(), (height, width), mode="bilinear")[0].softmax(0).numpy()
    scores = ScoreMap.whole(logits.numpy(), (height, width))
    np.testing.assert_allclose(scores.probabilities(), expected, atol=1e-4)
    np.testing.assert_allclose(scores.confidence(), expected.max(0), atol=1e-4)
    np.testing.assert_allclose(np.take_along_axis(expected, scores.winners()[None], 0)[0], expected.max(0), atol=1e-4)


@given(sides, st.integers(1, 300), sides)
def test_the_first_of_the_highest_scores_wins(rows, classes, columns):
    scores = np.random.default_rng(0).integers(-3, 0, (classes, rows, columns)).astype(np.float32)
    assert ScoreMap.whole(scores, (rows, columns)).winners().tolist() == scores.argmax(0).tolist()


def test_asking_for_one_result_changes_no_other():
    logits = np.random.default_rng(0).normal(size=(4, 6, 6)).astype(np.float32)
    scores, before = ScoreMap.whole(logits, (6, 6)), logits.copy()
    scores.confidence()
    assert (logits == before).all()
