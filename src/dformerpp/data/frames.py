"""A colour image with its depth, and perhaps its labels, checked against each other."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from dformerpp.data.readers.colour import as_rgb8, read_colour
from dformerpp.data.readers.depth import Depth, DepthStorage, DepthUnit, interpret, read_depth
from dformerpp.data.readers.images import ImageSource, name_of, upright
from dformerpp.errors import InputError
from dformerpp.schema import SMALLEST_SIDE, Size, format_size

ASPECT_TOLERANCE = 0.02


@dataclass(frozen=True)
class Frame:
    name: str
    rgb: np.ndarray
    """uint8 (H, W, 3), upright."""
    depth: Depth
    """Of the same aspect as `rgb`, but at its own size."""
    labels: np.ndarray | None = None
    """Class numbers, (H, W)."""

    @property
    def size(self) -> Size:
        return self.rgb.shape[0], self.rgb.shape[1]

    def resized(self, size: Size) -> "Frame":
        rgb, labels = self.rgb, self.labels
        if size != self.size:
            rgb = cv2.resize(rgb, size[::-1], interpolation=colour_interpolation(self.size, size))
            if labels is not None:
                labels = cv2.resize(labels, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        return replace(self, rgb=rgb, depth=self.depth.resized(size), labels=labels)


def colour_interpolation(source: Size, target: Size) -> int:
    return cv2.INTER_AREA if target < source else cv2.INTER_LINEAR


def check_modality(data_is_raw: bool, weights_are_raw: bool, name: object) -> None:
    if data_is_raw and not weights_are_raw:
        raise InputError(f"{name} has `raw` data, but these weights were trained on depth. Train on such data first.")
    if weights_are_raw and not data_is_raw:
        raise InputError(
            f"{name} was read as depth, but these weights were trained on `raw` data. "
            "If it is such data, give `raw` as the depth unit."
        )


def scaled(size: Size, factor: float) -> Size:
    return max(SMALLEST_SIDE, round(size[0] * factor)), max(SMALLEST_SIDE, round(size[1] * factor))


def fitted(size: Size, working_size: Size | None) -> Size:
    """`size` scaled, aspect kept, to fit `working_size`. For a portrait frame that stands upright too."""
    if working_size is None:
        return size
    return scaled(size, min(max(working_size) / max(size), min(working_size) / min(size)))


def read_frame(
    rgb: ImageSource,
    depth: ImageSource | None,
    *,
    depth_unit: DepthUnit | None = None,
    channel_order: str = "rgb",
    labels: tuple[str, np.ndarray] | None = None,
    needs_depth: bool = True,
    trained_on: DepthStorage | None = None,
) -> Frame:
    """`labels` is a name for messages, and the class numbers as stored.

    Only for a model that takes colour alone is `needs_depth` false. Missing depth is then one hole.
    """
    name = name_of(rgb, "colour")
    if depth is None and needs_depth:
        read_colour(rgb, channel_order)  # first, because a file such as a recording should get the reader's message
        raise InputError(
            f"{name} has no depth, which the model needs. Pass the camera's depth image, or estimate it: "
            "with --estimate-depth, or `Segmenter(estimate_depth=True)`."
        )
    stored: np.ndarray
    if depth is None:
        depth_name, stored = "", np.full((1, 1), np.nan)
    else:
        depth_name, stored = name_of(depth, "depth"), read_depth(depth)
    pixels, orientation = read_colour(rgb, channel_order)
    if pixels.shape[2] == 1 and pixels.itemsize > stored.itemsize:
        raise InputError(f"{name} is 16-bit grey and {depth_name} is 8-bit, so they seem swapped. Put colour first.")
    colour = upright(as_rgb8(pixels), orientation)

    def aligned(companion: np.ndarray, companion_name: str) -> np.ndarray:
        fits = _same_aspect(companion.shape, colour.shape)
        if orientation in range(2, 9) and _same_aspect(companion.shape, pixels.shape):
            if fits:
                raise InputError(
                    f"{name} is turned or mirrored by its EXIF tag, and nothing shows whether {companion_name} "
                    "is too. Save the colour image without the tag, the same way up as the other."
                )
            return upright(companion, orientation)
        if not fits:
            raise InputError(
                f"{companion_name} is {format_size(companion.shape)}, which is not the shape of {name}, "
                f"{format_size(colour.shape)}. Align it to the colour image."
            )
        return companion

    numbers = aligned(labels[1], labels[0]) if labels else None
    if labels and numbers is not None and numbers.shape != colour.shape[:2]:
        raise InputError(
            f"{labels[0]} is {format_size(numbers.shape)}, but {name} is {format_size(colour.shape)}. "
            "Save labels at the size of the colour image."
        )
    if depth is None:
        return Frame(name, colour, Depth(stored.astype(np.float32), "metric"), numbers)
    stored = np.ascontiguousarray(aligned(stored, depth_name))
    return Frame(name, colour, interpret(stored, depth_unit, depth_name, trained_on), numbers)


def _same_aspect(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) <= ASPECT_TOLERANCE
