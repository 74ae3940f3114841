"""Comparing a faster way to run some weights with PyTorch in fp32."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from dformerpp.data.depth import interpret
from dformerpp.data.frames import Frame
from dformerpp.data.images import Size
from dformerpp.data.scenes import render_scene
from dformerpp.inference.runtimes.exported import export_inputs
from dformerpp.inference.runtimes.pytorch import TorchRuntime
from dformerpp.models.preprocessing import DepthKind
from dformerpp.weights.exports import Interface
from dformerpp.weights.format import Weights

# Runtimes round alike to about 1e-6, but the grey encodings of depth can then differ by a whole level.
TOLERANCES = {"fp32": 1e-3, "bf16": 0.02, "fp16": 0.02, "int8": 0.1}


def rendered_frame(size: Size, kind: DepthKind) -> Frame:
    scene = render_scene(1, size)
    return Frame("a rendered scene", scene.rgb, interpret(scene.depth, "mm" if kind == "metric" else kind))


@torch.inference_mode()
def probability_error(
    weights: Weights, interface: Interface, frames: Sequence[Frame], run: Callable[[dict[str, np.ndarray]], np.ndarray]
) -> float:
    """The relative error of the probabilities of an export, which `run` gives as logits, on frames of its size."""
    runtime = TorchRuntime(weights, torch.device("cpu"), "fp32")

    def pair(frame: Frame) -> tuple[np.ndarray, np.ndarray]:
        found = torch.tensor(run(export_inputs(frame, weights.config, interface)))
        return found.softmax(1).numpy(), runtime.coarse_logits(runtime.encode(frame)).softmax(1).numpy()

    return relative_error(map(pair, frames))


def relative_error(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    """Of all the found arrays together, against the expected ones."""
    squares = np.zeros(2)
    for found, expected in pairs:
        squares += [np.square(each).sum(dtype=np.float64) for each in (found - expected, expected)]
    return float(np.sqrt(squares[0] / squares[1]))
