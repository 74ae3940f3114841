"""The contact sheet: a few frames with their depth's edges and their labels drawn over the colour."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dformerpp.data.checks.registration import depth_edges
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.datasets.splits import evenly
from dformerpp.data.frames import Frame, scaled
from dformerpp.data.readers.labels import IGNORED
from dformerpp.errors import InputError
from dformerpp.inference import drawing
from dformerpp.signatures import write_picture

FRAMES = 8
PANEL = (384, 512)
EDGE_COLOUR = (255, 0, 200)


def write_sheet(path: Path, dataset: Dataset, names: Sequence[str]) -> None:
    rows, shown = [], [np.full(1, IGNORED)]
    for name in evenly(names, FRAMES):
        frame = _read(dataset, name)
        frame = frame.resized(scaled(frame.size, min(PANEL[0] / frame.size[0], PANEL[1] / frame.size[1])))
        panels = {f"{name}: depth edges on colour": _edges_on_colour(frame)}
        panels["depth: near is bright, holes are black"] = drawing.depth_picture(frame.depth)
        if frame.labels is not None:
            panels["labels"] = np.asarray(drawing.tinted(frame.rgb, frame.labels, dataset.classes))
            shown.append(frame.labels.ravel())
        rows.append(panels)
    sheet = drawing.captioned_grid(rows)
    if dataset.description:
        sheet = drawing.with_legend(sheet, np.concatenate(shown), dataset.classes, em=16)
    write_picture(path, sheet, quality=90, subsampling=0)


def _read(dataset: Dataset, name: str) -> Frame:
    if dataset.description:
        with contextlib.suppress(InputError):  # the survey has reported what is wrong with the labels
            return dataset.read(name)
    return dataset.read_with(name)


def _edges_on_colour(frame: Frame) -> np.ndarray:
    strength = np.abs(depth_edges(frame.depth))[..., None]
    opacity = (3 * strength - 0.75).clip(0, 1)
    picture: np.ndarray = (frame.rgb + opacity * (np.array(EDGE_COLOUR) - frame.rgb)).astype(np.uint8)
    return picture
