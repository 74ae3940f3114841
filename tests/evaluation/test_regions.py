import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from dformerpp.evaluation.metrics import confusion_matrix
from dformerpp.evaluation.regions import count_regions


def regions(truth, predicted, classes):
    return count_regions(truth, predicted, confusion_matrix(truth, predicted, classes)).tolist()


def test_found_missed_and_false_regions():
    truth, predicted = np.zeros((2, 60, 60), np.int16)
    truth[:10, :10], predicted[:10, :5] = 1, 1  # half of it: found
    truth[:10, 20:30], predicted[:10, 20:24] = 1, 1  # less: missed, but its prediction is no false one
    predicted[20:30, :10] = 1  # false
    predicted[20:23, 20:23] = truth[20:23, 30:33] = 1  # specks
    truth[40:50, :10], predicted[40:50, :10] = -1, 1  # nobody knows
    diagonal = np.arange(35, 55)
    truth[diagonal, diagonal] = predicted[diagonal, diagonal] = 1  # a crack is one region
    assert regions(truth, predicted, 3) == [[1, 0, 0], [2, 1, 1], [0, 0, 0]]


@given(st.integers(0, 1000))
def test_regions_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(-1, 4, (12, 15), np.int16).repeat(3, 0).repeat(3, 1)
    predicted = rng.integers(0, 4, (9, 9), np.int16).repeat(4, 0).repeat(5, 1)

    def right_shares(mask):
        numbered, count = ndimage.label(mask, np.ones((3, 3)))
        scored = [(numbered == region) & (truth >= 0) for region in range(1, count + 1)]
        return np.array([(truth == predicted)[each].mean() for each in scored if each.sum() >= 16])

    for number, found in enumerate(regions(truth, predicted, 4)):
        labelled, guessed = right_shares(truth == number), right_shares(predicted == number)
        assert found == [(labelled >= 0.5).sum(), (labelled < 0.5).sum(), (guessed == 0).sum()]
