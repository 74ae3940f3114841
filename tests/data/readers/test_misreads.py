"""Files whose numbers are not what their type suggests."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dformerpp
from dformerpp import InputError
from dformerpp.data.frames import read_frame
from dformerpp.data.readers.depth import interpret, read_depth
from dformerpp.data.rendering.scenes import render_scene
from support import agreement, save


@pytest.mark.parametrize(
    ("far", "dtype"), [(1e10, np.float32), (65504, np.float16), (65504, np.float32), (1000, np.float32), (3e38, float)]
)
def test_a_far_plane_is_holes(far, dtype, scene):
    metres, sky = (scene.depth / 1000).astype(dtype), np.arange(96)[:, None] < 32
    found, expected = (interpret(np.where(sky, dtype(value), metres), None).values for value in (far, 0))
    np.testing.assert_array_equal(found, expected)


def test_a_wall_that_is_merely_far_is_no_hole():
    assert not np.isnan(interpret(np.array([[0.5, 0.6, 4, 4]]), None).values).any()
    assert not np.isnan(interpret(np.array([[5e3, 7e4, 8e4, 8e4]]), "mm").values).any()


@given(st.integers(0, 1000), st.sampled_from([0.15, 1, 5]), st.sampled_from([1, 39]))
def test_swapped_bytes_are_swapped_back_and_others_are_left_alone(seed, scale, step):
    stored = (render_scene(seed, (48, 64)).depth * float(scale) // step * step).astype(np.uint16)
    expected = np.where(stored > 0, stored / 1000, np.nan)
    np.testing.assert_allclose(interpret(stored, "mm").values, expected, rtol=1e-6)
    if len(np.unique(stored)) > 32:
        np.testing.assert_allclose(interpret(stored.byteswap(), "mm").values, expected, rtol=1e-6)


@pytest.mark.parametrize("widen", [lambda grey: grey << 8, lambda grey: grey * 257, lambda grey: grey << 8 | 128])
def test_eight_bits_widened_to_sixteen_are_not_taken_for_swapped(widen, scene):
    assert not interpret(widen(scene.depth // 32), "mm").remarks


def test_predict_and_check_both_name_swapped_bytes(segmenter, own_scenes, said):
    scene = render_scene(0, (48, 64))
    file = save(own_scenes / "Depth/00000.png", scene.depth.byteswap())
    assert agreement(segmenter.predict(scene.rgb, file), segmenter.predict(scene.rgb, scene.depth)) == 1
    assert f"swapped in {file}" in said()
    assert [warning.files for warning in dformerpp.check(own_scenes, None).warnings] == [[str(file)]]


@pytest.mark.parametrize("order", ["HL", "LH", "HL0", "0LH", "LH0F"])
def test_depth_split_over_two_channels_is_named(order, scene, tmp_path):
    planes = {"H": scene.depth >> 8, "L": scene.depth & 255, "0": 0 * scene.depth, "F": 0 * scene.depth + 255}
    with pytest.raises(InputError, match="split over two 8-bit channels"):
        read_depth(save(tmp_path / "depth.png", np.dstack([planes[each] for each in order]).astype(np.uint8)))


def test_eight_bits_without_a_unit_are_refused_where_near_seems_bright_and_else_remarked_on(run, scene, said):
    segmenter, floor = dformerpp.Segmenter(run), np.linspace(40, 200, 96).astype(np.uint8)[:, None].repeat(128, 1)
    box = np.full((96, 128), 60, np.uint8)
    box[30:60, 40:80] = 220
    for picture in floor, box:
        with pytest.raises(InputError, match="--depth-unit inverse"):
            segmenter.predict(scene.rgb, picture)
        segmenter.predict(scene.rgb, picture, depth_unit="inverse")
    assert not said()
    for picture in 255 - floor, 255 - box:
        segmenter.predict(scene.rgb, picture)
    assert said().count("only 8 bits") == 1


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", [None, ".png", ".tiff", ".ppm"])
def test_colour_of_any_bit_depth_in_uint16(bits, suffix, scene, tmp_path):
    source = scene.rgb.astype(np.uint16) << (bits - 8)
    if suffix:
        cv2.imwrite(str(tmp_path / f"rgb{suffix}"), source[..., ::-1])
    found = read_frame(tmp_path / f"rgb{suffix}" if suffix else source, scene.depth).rgb
    assert np.abs(found.astype(int) - scene.rgb).max() <= (suffix == ".ppm")  # which Pillow rounds


def test_a_dark_picture_stays_dark(scene, tmp_path):
    dark = scene.rgb // 16
    for source in save(tmp_path / "rgb.png", dark), dark.astype(np.uint16) * 257:
        np.testing.assert_array_equal(read_frame(source, scene.depth).rgb, dark)
