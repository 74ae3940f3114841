"""Comparing a faster way to run some weights with PyTorch in fp32."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import cv2
import numpy as np

from dformerpp.data.frames import Frame, colour_interpolation
from dformerpp.data.readers.depth import interpret
from dformerpp.data.rendering.scenes import render_scene
from dformerpp.descriptions.preprocessing import DepthKind
from dformerpp.inference.passes import working_size
from dformerpp.inference.runtimes.exported import export_inputs
from dformerpp.inference.score_map import ScoreMap
from dformerpp.inference.segmenter import Segmenter
from dformerpp.schema import Size
from dformerpp.weights.exports import Interface
from dformerpp.weights.format import Weights

# Runtimes round alike to about 1e-6, but the grey encodings of depth can then differ by a whole level.
TOLERANCES = {"fp32": 1e-3, "bf16": 0.02, "fp16": 0.02, "int8": 0.1}


def rendered_frame(size: Size, kind: DepthKind) -> Frame:
    scene = render_scene(1, size)
    return Frame("a rendered scene", scene.rgb, interpret(scene.depth, "mm" if kind == "metric" else kind))


def probability_error(
    weights: Weights, interface: Interface, frames: Sequence[Frame], run: Callable[[dict[str, np.ndarray]], np.ndarray]
) -> float:
    """The relative error of an export's probabilities, against those that a `Segmenter` gives for the same frames.

    `run` gives the logits of the whole graph, as it would in a program of the user's own.
    """
    segmenter = Segmenter(weights, "cpu", "fp32")

    def pair(frame: Frame) -> tuple[np.ndarray, np.ndarray]:
        logits = run(export_inputs(frame, weights.config, interface))[0]
        frame = _enlarged(frame, working_size(weights.config, frame.size))
        return ScoreMap.whole(logits, frame.size).probabilities(), segmenter.segment(frame).probabilities

    return relative_error(map(pair, frames))


def _enlarged(frame: Frame, size: Size) -> Frame:
    """Enlarges in floats, as a graph does. In 8 bits, OpenCV leaves a tenth of the pixels one level off."""
    if colour_interpolation(frame.size, size) != cv2.INTER_LINEAR:
        return frame
    return replace(
        frame, rgb=cv2.resize(frame.rgb.astype(np.float32), size[::-1]).round().astype(np.uint8), labels=None
    )


def relative_error(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    """Of all the found arrays together, against the expected ones."""
    squares = np.zeros(2)
    for found, expected in pairs:
        squares += [np.square(each).sum(dtype=np.float64) for each in (found - expected, expected)]
    return float(np.sqrt(squares[0] / squares[1]))
