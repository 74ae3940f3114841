"""Colour and depth as people really save them."""

import struct
import zlib
from functools import partial

import cv2
import numpy as np
import OpenEXR
import pytest
import tifffile
from PIL import Image, ImageOps

from dformerpp import InputError
from dformerpp.data.frames import fitted, read_frame
from dformerpp.data.readers.depth import Depth


def write_exr(path, pixels):
    OpenEXR.File({"compression": OpenEXR.ZIP_COMPRESSION, "type": OpenEXR.scanlineimage}, pixels).write(str(path))


def metres(millimetres, dtype=np.float32):
    return (millimetres / 1000).astype(dtype)


DEPTH_FILES = {
    "grey.png": lambda path, mm: cv2.imwrite(path, mm),
    "three-channel.png": lambda path, mm: cv2.imwrite(path, np.dstack([mm] * 3)),
    "with-alpha.png": lambda path, mm: cv2.imwrite(path, np.dstack([mm] * 3 + [np.full_like(mm, 65535)])),
    "grey.pgm": lambda path, mm: cv2.imwrite(path, mm),
    "uint16.tif": lambda path, mm: cv2.imwrite(path, mm),
    "big-endian.tif": lambda path, mm: Image.frombytes("I;16B", mm.shape[::-1], mm.astype(">u2").tobytes()).save(path),
    "int32.tiff": lambda path, mm: Image.fromarray(mm.astype(np.int32)).save(path),
    "float32.tiff": lambda path, mm: cv2.imwrite(path, metres(mm)),
    "float64.tiff": lambda path, mm: cv2.imwrite(path, metres(mm, np.float64)),
    "int16.tif": lambda path, mm: tifffile.imwrite(path, mm.astype(np.int16)),
    "uint32.tif": lambda path, mm: tifffile.imwrite(path, mm.astype(np.uint32), compression="zlib"),
    "int64.tif": lambda path, mm: tifffile.imwrite(path, mm.astype(np.int64)),
    "big-endian-float.tif": lambda path, mm: tifffile.imwrite(path, metres(mm, np.float64), byteorder=">"),
    "bigtiff.tif": lambda path, mm: tifffile.imwrite(path, metres(mm, np.float64), bigtiff=True, tile=(32, 32)),
    "three-floats.tif": lambda path, mm: tifffile.imwrite(path, np.dstack([metres(mm)] * 3), photometric="rgb"),
    "planes.tif": lambda path, mm: tifffile.imwrite(path, np.stack([mm] * 3), photometric="rgb", planarconfig=2),
    "white-is-zero.tif": lambda path, mm: tifffile.imwrite(path, mm, photometric="miniswhite"),
    "twelve-bit.pgm": lambda path, mm: path.write_bytes(b"P5 128 96 8191\n" + mm.astype(">u2").tobytes()),
    "text.pgm": lambda path, mm: path.write_text("P2 128 96 8191\n" + " ".join(map(str, mm.ravel())) + "\n"),
    "big-endian.npy": lambda path, mm: np.save(path, mm.astype(">u2")[..., None]),
    "fortran.npy": lambda path, mm: np.save(path, np.asfortranarray(metres(mm, np.float64))),
    "z.exr": lambda path, mm: write_exr(path, {"Z": metres(mm)}),
    "rgb.exr": lambda path, mm: write_exr(path, {"RGB": np.dstack([metres(mm)] * 3)}),
    "tiefe ü.PNG": lambda path, mm: Image.fromarray(mm).save(path),
}


@pytest.mark.parametrize("name", DEPTH_FILES)
def test_every_depth_file_gives_the_same_metres(name, scene, tmp_path):
    DEPTH_FILES[name](tmp_path / name, scene.depth)
    depth = read_frame(scene.rgb, tmp_path / name).depth
    assert depth.kind == "metric"
    np.testing.assert_allclose(depth.values, np.where(scene.depth == 0, np.nan, scene.depth / 1000), rtol=1e-6)


@pytest.mark.parametrize(("unit", "expected"), [("mm", 5), ("M", 5000), (0.0002, 1), ("2e-4", 1), ("cm", 50)])
def test_units(unit, expected):
    frame = read_frame(np.zeros((2, 2, 3), np.uint8), np.full((2, 2), 5000, np.uint16), depth_unit=unit)
    assert frame.depth.values[0, 0] == pytest.approx(expected)


def test_half_floats_keep_their_values(scene, tmp_path):
    tifffile.imwrite(tmp_path / "depth.tif", halves := metres(scene.depth.clip(1), np.float16))
    np.testing.assert_array_equal(read_frame(scene.rgb, tmp_path / "depth.tif").depth.values, halves)


def test_sun_rgbd_depth_is_rotated_by_three_bits():
    frame = read_frame(np.zeros((1, 3, 3), np.uint8), np.array([[8000, 1, 0]], np.uint16), depth_unit="sunrgbd")
    np.testing.assert_allclose(frame.depth.values, [[1, 8.192, np.nan]], rtol=1e-6)


@pytest.mark.parametrize("name", ["huge.tif", "huge.npy"])
def test_huge_files_of_floats_are_refused_before_decoding(name, scene, tmp_path):
    create = tifffile.memmap if name == "huge.tif" else partial(np.lib.format.open_memmap, mode="w+")
    create(tmp_path / name, shape=(9000, 9000), dtype=np.float64)  # sparse on disk
    with pytest.raises(InputError, match="64,000,000"):
        read_frame(scene.rgb, tmp_path / name)


@pytest.mark.parametrize("unit", ["feet", 0, -1, "nan"])
def test_bad_units_are_refused(unit, scene):
    with pytest.raises(InputError, match="depth unit must be"):
        read_frame(scene.rgb, scene.depth, depth_unit=unit)


@pytest.mark.parametrize("unit", ["relative", "inverse", "raw"])
def test_zero_and_65535_are_values_without_a_unit(unit):
    stored = np.repeat(np.array([[0, 65535]], np.uint16), 50, 0)
    frame = read_frame(np.zeros((50, 2, 3), np.uint8), stored, depth_unit=unit)
    assert frame.depth.values[0].tolist() == pytest.approx([0, 255])


def test_enlarging_depth_does_not_blend_holes_into_surfaces():
    values = np.full((6, 8), 2, np.float32)
    values[2:4, 2:4] = np.nan
    enlarged = Depth(values, "metric").resized((30, 40)).values
    np.testing.assert_allclose(enlarged, values.repeat(5, 0).repeat(5, 1), rtol=1e-6)


@pytest.mark.parametrize("mode", ["RGBA", "P", "CMYK", "L", "LA"])
def test_colour_modes_are_read_as_rgb(mode, scene, tmp_path):
    image = Image.fromarray(scene.rgb).convert(mode)
    image.save(tmp_path / "colour.tiff")
    np.testing.assert_array_equal(read_frame(tmp_path / "colour.tiff", scene.depth).rgb, image.convert("RGB"))


def test_sixteen_bit_colour_keeps_its_brightness(scene, tmp_path):
    cv2.imwrite(tmp_path / "colour.png", scene.rgb[..., ::-1].astype(np.uint16) * 257)
    cv2.imwrite(tmp_path / "grey.png", scene.rgb[..., 0].astype(np.uint16) * 257)
    np.testing.assert_array_equal(read_frame(tmp_path / "colour.png", scene.depth).rgb, scene.rgb)
    np.testing.assert_array_equal(read_frame(tmp_path / "grey.png", scene.depth).rgb[..., 2], scene.rgb[..., 0])


def test_channel_order_applies_to_arrays_only(scene):
    bgra = np.dstack([scene.rgb[..., ::-1], scene.labels])
    np.testing.assert_array_equal(read_frame(bgra, scene.depth, channel_order="bgr").rgb, scene.rgb)
    np.testing.assert_array_equal(
        read_frame(Image.fromarray(scene.rgb), scene.depth, channel_order="bgr").rgb, scene.rgb
    )


def save_turned(image, orientation, path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(path, exif=exif)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("depth_is_upright", [False, True])
@pytest.mark.parametrize("name", ["colour.png", "colour.tiff"])
def test_exif_rotation_keeps_colour_and_depth_aligned(orientation, depth_is_upright, name, scene, tmp_path):
    save_turned(Image.fromarray(scene.rgb), orientation, tmp_path / name)
    save_turned(Image.fromarray(scene.rgb), orientation, tmp_path / "colour.png")
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "colour.png")))
    frame = read_frame(tmp_path / name, (expected if depth_is_upright else scene.rgb)[..., 0])
    np.testing.assert_array_equal(frame.rgb, expected)
    np.testing.assert_array_equal(frame.depth.values, expected[..., 0])


@pytest.mark.parametrize("name", ["colour.jpg", "colour.tiff"])
def test_exif_half_turn_is_ambiguous(name, scene, tmp_path):
    save_turned(Image.fromarray(scene.rgb), 3, tmp_path / name)
    with pytest.raises(InputError, match="EXIF"):
        read_frame(tmp_path / name, scene.depth)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rgb, depth: (depth, rgb), "swapped"),
        (lambda rgb, depth: (depth, rgb[..., 0]), "swapped"),
        (lambda rgb, depth: (rgb, cv2.applyColorMap((depth // 32).astype(np.uint8), 2)), "colour-mapped"),
        (lambda rgb, depth: (rgb, depth.T), "128x96.*96x128"),
        (lambda rgb, depth: (rgb, depth[:72]), "Align"),
        (lambda rgb, depth: (rgb, None), "estimate"),
        (lambda rgb, depth: (rgb / 255, depth), "float64"),
        (lambda rgb, depth: (rgb.transpose(2, 0, 1), depth), r"\(3, 96, 128\)"),
        (lambda rgb, depth: (rgb[:0], depth), "0x128"),
        (lambda rgb, depth: (rgb, "missing.png"), "missing.png does not exist"),
    ],
)
def test_mistakes_are_refused(spoil, message, scene):
    with pytest.raises(InputError, match=message):
        read_frame(*spoil(scene.rgb, scene.depth))


@pytest.mark.parametrize("keep", [0, 0.5])
@pytest.mark.parametrize("name", ["grey.png", "grey.pgm", "float64.tiff", "fortran.npy", "z.exr"])
def test_a_file_cut_short_is_refused_by_name(name, keep, scene, tmp_path):
    path = tmp_path / name
    DEPTH_FILES[name](path, scene.depth)
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    for arguments in (scene.rgb, path), (path, scene.depth):
        with pytest.raises(InputError, match=f"{name} is empty, cut short"):
            read_frame(*arguments)


@pytest.mark.parametrize("side", [9000, 100_000])
def test_a_huge_header_is_refused_before_decoding(side, scene, tmp_path):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 16, 0, 0, 0, 0)
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT"))
    for arguments in (scene.rgb, tmp_path / "huge.png"), (tmp_path / "huge.png", scene.depth):
        with pytest.raises(InputError, match="64,000,000"):
            read_frame(*arguments)


@pytest.mark.parametrize(
    ("size", "expected"),
    [((480, 640), (240, 320)), ((640, 480), (320, 240)), ((720, 1280), (180, 320)), ((16, 16), (240, 240))],
)
def test_frames_fit_the_working_size(size, expected):
    assert fitted(size, (240, 320)) == expected
