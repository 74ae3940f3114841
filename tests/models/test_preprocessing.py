import io

import matplotlib.image
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dformerpp.data.frames import read_frame
from dformerpp.data.rendering.scenes import render_scene
from dformerpp.inference.runtimes.pytorch.inputs import encode_frame
from dformerpp.models import Preprocessing, Preprocessor

SCENE = render_scene(7, (60, 80))
ENCODINGS = ["standard", "log", "nyu-grey", "sun-grey", "linear-grey"]


def encode(depth, encoding="standard", unit=None):
    frame = read_frame(np.zeros((*depth.shape, 3), np.uint8), depth, depth_unit=unit)
    return encode_frame(frame, Preprocessor(Preprocessing(depth_encoding=encoding, raw=unit == "raw")))[0, 3].numpy()


def as_grey(encoded):
    return np.rint((encoded * 0.28 + 0.48) * 255)


def test_nyu_grey_is_what_matplotlib_saves():
    metres = np.linspace(0.7, 9.9, 64 * 64, dtype=np.float32).reshape(64, 64)
    saved = io.BytesIO()
    matplotlib.image.imsave(saved, metres, cmap="Greys_r", format="png")
    np.testing.assert_array_equal(as_grey(encode(metres, "nyu-grey")), np.asarray(Image.open(saved))[..., 0])


def test_sun_grey_is_millimetres_over_32():
    millimetres = np.arange(10_000, dtype=np.uint16).reshape(100, 100)
    np.testing.assert_array_equal(as_grey(encode(millimetres, "sun-grey")), np.minimum(millimetres // 32, 255))


@pytest.mark.parametrize("encoding", ENCODINGS[2:])
def test_eight_bit_depth_goes_into_the_authors_encodings_as_it_is(encoding):
    grey = np.arange(200, dtype=np.uint8).reshape(10, 20)
    np.testing.assert_array_equal(as_grey(encode(grey, encoding)), grey)
    np.testing.assert_array_equal(as_grey(encode(grey, encoding, "inverse")), 255 - grey)


def test_standard_encoding_is_the_z_score_of_log_depth():
    metres = np.random.default_rng(0).uniform(1, 5, (20, 30))
    expected = (np.log(metres) - np.log(metres).mean()) / np.log(metres).std()
    np.testing.assert_allclose(encode(metres), expected, atol=1e-5)


def test_log_encoding_keeps_ratios_of_distance():
    near, far = encode(np.array([[1.5, 3.0]]), "log")[0]
    assert (near + far, far - near) == pytest.approx((0, 3 * np.log(2)), abs=1e-5)


@given(st.floats(-4, 4), st.sampled_from(ENCODINGS[:2]))
def test_our_encodings_ignore_the_unit(exponent, encoding):
    np.testing.assert_allclose(encode(SCENE.depth * 10.0**exponent, encoding), encode(SCENE.depth, encoding), atol=2e-4)


@pytest.mark.parametrize("hole", [0, -1, np.nan, np.inf, -np.inf, 65535])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_mark_of_a_hole_is_the_same(hole, encoding):
    marked = np.where(SCENE.depth == 0, hole, SCENE.depth).astype(np.float32)
    np.testing.assert_array_equal(encode(marked, encoding, "mm"), encode(SCENE.depth, encoding))


def test_a_hole_is_filled_from_its_surroundings():
    metres = np.repeat([[1.0] * 32 + [4.0] * 32], 64, 0)
    metres[30:34, 8:12] = 0
    encoded = encode(metres)
    np.testing.assert_allclose(encoded[30:34, 8:12], encoded[0, 0], atol=1e-5)


def test_one_far_outlier_barely_moves_the_rest():
    depth = render_scene(7, (240, 320)).depth / 1000
    spoilt = depth.copy()
    spoilt[100, 100] = 5000
    assert np.quantile(np.abs(encode(spoilt) - encode(depth)), 0.999) < 0.01


@pytest.mark.parametrize("value", [0, np.nan, 2.5])
@pytest.mark.parametrize("unit", ["m", "relative", "inverse", "raw"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_blank_depth_gives_finite_input(value, unit, encoding):
    assert np.isfinite(encode(np.full((9, 13), value), encoding, unit)).all()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_inverse_depth_keeps_near_near_and_zero_is_a_value(encoding):
    disparity = np.repeat([[0.0, 10.0, 50.0]], 4, 0)
    far, middle, near = encode(disparity, encoding, "inverse")[0]
    assert far > middle > near


def test_colour_statistics_apply_by_position():
    red = torch.tensor([255, 0, 0], dtype=torch.uint8).view(1, 3, 1, 1)
    colour, _ = Preprocessor(Preprocessing(channel_order="bgr"))(red, torch.ones(1, 1, 1, 1))
    assert colour.flatten().tolist() == pytest.approx([-0.485 / 0.229, -0.456 / 0.224, (1 - 0.406) / 0.225])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_frames_of_a_batch_do_not_affect_each_other(encoding):
    depth = torch.from_numpy(np.stack([SCENE.depth / 1000, render_scene(8, (60, 80)).depth / 300]))[:, None].float()
    preprocessor, rgb = Preprocessor(Preprocessing(depth_encoding=encoding)), torch.zeros(2, 3, 60, 80)
    torch.testing.assert_close(preprocessor(rgb, depth)[1][:1], preprocessor(rgb[:1], depth[:1])[1])
