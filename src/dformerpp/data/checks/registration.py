"""Measuring whether depth is registered to colour, from where their edges agree best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from dformerpp.data.frames import Frame, fitted
from dformerpp.data.readers.depth import Depth
from dformerpp.schema import Size

WORKING_SIZE = (240, 320)
MEASURED_FRAMES, FEWEST_FRAMES_FOR_NO_MATCH, SMALLEST_MEASURED = 24, 8, 40
LARGEST_SHIFT = 0.12
# A depth camera's field of view can be half as wide again as that of the colour camera beside it.
ZOOMS = 1.025 ** np.arange(-18, 19)
DEPTH_STEP, COLOUR_STEP = 0.025, 8.0
"""The change from one pixel to the next at which an edge has half its full strength: in log depth, and in grey."""
CLEAR_PEAK = 6.0
"""In deviations of the agreement over all shifts."""
TOLERANCE = 0.01
"""Of the longer side."""
HOLE_REACH = 6
MARGIN = 0.03
"""Left out, because a frame around the picture would agree with itself."""


@dataclass(frozen=True)
class Offset:
    """Where the depth's edges lie against the colour's."""

    right: float
    down: float
    """Both in pixels of the colour image, at its centre."""
    zoom: float
    """How much larger things are in the depth."""
    is_registered: bool

    def __str__(self) -> str:
        across = f"{abs(self.right):.0f} px {'right' if self.right >= 0 else 'left'}"
        zoom = f", at {self.zoom:.2f} times the size" if self.zoom != 1 else ""
        return f"{across} and {abs(self.down):.0f} px {'down' if self.down >= 0 else 'up'}{zoom}"


def depth_edges(depth: Depth) -> np.ndarray:
    """Complex (H, W): a strength from 0 to 1, and twice the direction, so that either side may be the near one."""
    values = np.log(depth.values) if depth.kind == "metric" else depth.values / 160
    values = -values if depth.kind == "inverse" else values
    for _ in range(HOLE_REACH):  # a hole beside an edge is the shadow that it throws on the background
        holes = np.isnan(values)
        farthest = cv2.dilate(np.where(holes, np.float32(-1e9), values), np.ones((3, 3), np.uint8))
        values = np.where(holes & (farthest > -1e9), farthest, values)
    slopes = np.nan_to_num(_slopes(values))
    return slopes**2 / (np.abs(slopes) ** 2 + DEPTH_STEP**2)


def edge_pair(frame: Frame, size: Size) -> tuple[np.ndarray, np.ndarray]:
    """The edges of a frame's colour and of its depth, at `size`."""
    small = frame.resized(size)
    slopes = _slopes(small.rgb.astype(np.float32))
    colour = (slopes**2).mean(2) / ((np.abs(slopes) ** 2).mean(2) + COLOUR_STEP**2)
    return _detail(colour), _detail(depth_edges(small.depth))


def _slopes(image: np.ndarray) -> np.ndarray:
    right, down = (cv2.Sobel(image, cv2.CV_32F, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    return (right + 1j * down).astype(np.complex64)


def _detail(edges: np.ndarray) -> np.ndarray:
    """As (H, W, 2) real numbers, less the local mean: a floor's slope would agree with anything at any shift."""
    pairs = np.dstack([edges.real, edges.imag]).astype(np.float32)
    detail: np.ndarray = pairs - cv2.GaussianBlur(pairs, (0, 0), 3)
    margin = math.ceil(MARGIN * max(edges.shape))
    return cv2.copyMakeBorder(
        detail[margin:-margin, margin:-margin], margin, margin, margin, margin, cv2.BORDER_CONSTANT
    )


def measure_offset(pairs: Sequence[tuple[np.ndarray, np.ndarray]], frame_size: Size) -> Offset | None:
    """The offset that the frames of `edge_pair` share, or None if their edges agree nowhere."""
    height, width = pairs[0][0].shape[:2]
    reach = math.ceil(LARGEST_SHIFT * max(height, width))
    shifts = np.arange(-reach, reach + 1)
    colours = [cv2.dft(colour) for colour, _ in pairs]

    def agreement(zoom: float) -> np.ndarray:
        undo = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), 0, 1 / zoom)
        spectra = (cv2.dft(cv2.warpAffine(depth, undo, (width, height))) for _, depth in pairs)
        total = sum(cv2.mulSpectrums(*both, 0, conjB=True) for both in zip(spectra, colours, strict=True))
        surface = cv2.idft(np.asarray(total))[..., 0][np.ix_(shifts % height, shifts % width)]
        return surface / max(surface.std(), 1e-9)

    def best(surface: np.ndarray, zoom: float) -> Offset | None:
        if surface.max() < CLEAR_PEAK:
            return None
        down, right = (zoom * int(shifts[index]) for index in np.unravel_index(surface.argmax(), surface.shape))
        is_registered = math.hypot(down, right) <= max(TOLERANCE * max(height, width), 1.5) and abs(zoom - 1) < 0.03
        return Offset(right * frame_size[1] / width, down * frame_size[0] / height, zoom, is_registered)

    unzoomed = agreement(1)
    if (offset := best(unzoomed, 1)) and offset.is_registered and unzoomed.max() > 2 * CLEAR_PEAK:
        return offset  # the usual case, which need not pay for the search
    surfaces = [agreement(zoom) for zoom in ZOOMS]
    sharpest = int(np.argmax([surface.max() for surface in surfaces]))
    return best(surfaces[sharpest], float(ZOOMS[sharpest]))


class Registration:
    """Gathers the edges of a camera's frames, and judges them together."""

    def __init__(self) -> None:
        self.edges: list[tuple[np.ndarray, np.ndarray]] = []
        self._frame_size = 0, 0

    def add(self, frame: Frame) -> bool:
        """Returns whether the frame has anything to tell."""
        size = min(frame.size, fitted(frame.size, WORKING_SIZE))
        if frame.depth.kind == "raw" or min(size) < SMALLEST_MEASURED or frame.depth.is_blank():
            return False
        if not self.edges:
            self._frame_size = frame.size
        self.edges.append(edge_pair(frame, self.edges[0][0].shape[:2] if self.edges else size))
        return True

    def judge(self) -> tuple[Offset | None, str | None]:
        """The offset, if one can be told, and a warning, if one is due."""
        offset = measure_offset(self.edges, self._frame_size) if self.edges else None
        if offset and not offset.is_registered:
            return offset, (
                f"The depth seems not to be registered to the colour: its edges lie {offset}. Labels and points "
                "are then wrong at every outline. Have the camera's software align depth to colour."
            )
        if not offset and len(self.edges) >= FEWEST_FRAMES_FOR_NO_MATCH:
            return None, (
                "The edges in the depth match those in the colour at no offset. Unless the scenes are flat, the "
                "depth is mirrored or belongs to other frames. Look at the contact sheet of `dformerpp check`."
            )
        return offset, None

    def agreement(self) -> float:
        """How well the edges agree as they lie, in no unit."""
        return float(sum(np.vdot(colour, depth) for colour, depth in self.edges))
