"""Labelled points in metres, from depth and the camera's intrinsics."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from typing_extensions import Self

from dformerpp.console import log
from dformerpp.data.frames import Frame
from dformerpp.data.readers.depth import UNITLESS, DepthUnit, parse_unit
from dformerpp.errors import InputError
from dformerpp.files import StrPath
from dformerpp.schema import format_size
from dformerpp.signatures import PLY_HEADER, write_signed

IntrinsicsSource = str | Sequence[float] | np.ndarray
PLY_TYPES = {"float": "<f4", "uchar": "u1", "int": "<i4"}
NEAR_CENTRE = 0.1


@dataclass(frozen=True)
class Intrinsics:
    """A pinhole camera, in pixels of the colour image. The first pixel's centre is (0, 0), as in OpenCV and ROS."""

    fx: float
    fy: float
    cx: float
    cy: float

    @classmethod
    def parse(cls, given: IntrinsicsSource, depth_unit: DepthUnit | None) -> Self:
        """Takes fx, fy, cx and cy, or the 3x3 camera matrix."""
        if depth_unit is None or parse_unit(depth_unit) in UNITLESS:
            raise InputError(
                "A point cloud needs the true depth unit, and never guesses one. "
                "Give mm, m or the metres per step, as --depth-unit, as depth_unit or in a dataset.yaml."
            )
        numbers: np.ndarray
        try:
            numbers = np.array(re.findall(r"[^\s,;()\[\]]+", given) if isinstance(given, str) else given, float).ravel()
        except (ValueError, TypeError):
            numbers = np.zeros(0)
        if len(numbers) == 9 and numbers[[1, 3, 6, 7, 8]].tolist() == [0, 0, 0, 0, 1]:
            numbers = numbers[[0, 4, 2, 5]]
        if len(numbers) != 4 or not np.isfinite(numbers).all() or min(numbers[:2]) <= 0:
            raise InputError(
                f"The intrinsics {given!r} cannot be used. Give fx,fy,cx,cy in pixels, such as 525,525,319.5,239.5, "
                "or the camera matrix."
            )
        return cls(*numbers.tolist())

    def check_fit(self, frame: Frame) -> None:
        """The principal point shows which image the intrinsics are for. A crop can put it anywhere."""

        def is_centre_of(size: Sequence[int]) -> bool:
            return max(abs(self.cx / size[1] - 0.5), abs(self.cy / size[0] - 0.5)) < NEAR_CENTRE

        if frame.depth.kind != "metric":
            raise InputError(f"{frame.name} has no measured depth, which a point cloud needs. Pass the camera's.")
        if is_centre_of(frame.size):
            return
        fault = f"The principal point ({self.cx:g}, {self.cy:g}) is far from the centre of {frame.name}"
        fix = f"Give the intrinsics of the upright colour image, at {format_size(frame.size)}."
        for size, what in (frame.size[::-1], "the image on its side"), (frame.depth.values.shape, "the depth's size"):
            if is_centre_of(size):
                raise InputError(f"{fault}, and fits {what}. {fix}")
        log.warning(f"{fault}. Unless that is a crop: {fix}")


@dataclass(frozen=True)
class PointCloud:
    """One point for each depth pixel that is no hole, in row order."""

    points: np.ndarray
    """float32 (N, 3) metres in the colour camera's frame: x right, y down, z forward."""
    colours: np.ndarray
    """uint8 (N, 3)."""
    labels: np.ndarray
    confidence: np.ndarray
    classes: Mapping[int, str]

    def save(self, path: StrPath) -> None:
        """Writes a binary PLY file, with `label` and `confidence` for each vertex and the classes in its comments."""
        columns = [
            *zip(["float"] * 3, "xyz", self.points.T, strict=True),
            *zip(["uchar"] * 3, ("red", "green", "blue"), self.colours.T, strict=True),
            ("int", "label", self.labels),
            ("float", "confidence", self.confidence),
        ]
        vertices = np.empty(len(self.points), [(name, PLY_TYPES[kind]) for kind, name, _ in columns])
        for _, name, values in columns:
            vertices[name] = values
        header = [
            *(f"comment class {value} {_quoted(name)}" for value, name in self.classes.items()),
            f"element vertex {len(vertices)}",
            *(f"property {kind} {name}" for kind, name, _ in columns),
            "end_header\n",
        ]
        write_signed(Path(path), ".ply", PLY_HEADER + "\n".join(header).encode(), vertices.view(np.uint8).data)


def _quoted(name: str) -> str:
    """As JSON, so that no name can end its line. Some readers stop at `end_header` wherever it stands."""
    return json.dumps(name).replace("end_header", "end\\u005fheader")


def unproject(frame: Frame, intrinsics: Intrinsics) -> tuple[np.ndarray, np.ndarray]:
    """The points, and the flat index of the colour pixel that each falls on.

    Depth stays at its own size: enlarging it would invent points in the air between surfaces.
    """
    depth, width = frame.depth.values, frame.size[1]
    rows, columns = ((np.arange(own) + 0.5) * side / own for own, side in zip(depth.shape, frame.size, strict=True))
    right = ((columns - 0.5 - intrinsics.cx) / intrinsics.fx).astype(np.float32)
    down = ((rows - 0.5 - intrinsics.cy) / intrinsics.fy).astype(np.float32)[:, None]
    valid = np.isfinite(depth)
    points = np.stack([(right * depth)[valid], (down * depth)[valid], depth[valid]], 1)
    return points, (rows.astype(np.int32)[:, None] * width + columns.astype(np.int32))[valid]
