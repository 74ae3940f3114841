import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dformerpp.data.augmentation.views import View
from dformerpp.data.readers.labels import IGNORED


@given(st.integers(0, 1000))
def test_a_view_moves_image_and_labels_together(seed):
    labels = np.random.default_rng(seed).integers(0, 9, (5, 6)).repeat(12, 0).repeat(12, 1).astype(np.int16)
    view = View.draw(np.random.default_rng(seed), labels.shape, (50, 64), [0.5, 1, 1.75], flip=True)
    image, moved = view.of_image(np.dstack([labels + 1] * 4).astype(np.float32)), view.of_labels(labels)
    assert image.shape == (50, 64, 4)
    assert not image[moved == IGNORED].any()
    unblended = np.abs(image[..., 3] - (moved + 1)) < 1e-4
    assert unblended.mean() > 0.8


def test_padding_is_centred_with_the_odd_pixel_last():
    padded = View(True, (1, 2), (0, 0), (4, 5)).of_labels(np.array([[1, 2]], np.int16))
    assert padded.tolist() == [[-1] * 5, [-1, 2, 1, -1, -1], [-1] * 5, [-1] * 5]
