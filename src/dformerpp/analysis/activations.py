"""What goes on inside an encoder: its feature maps, and how its statistics differ from another checkpoint's."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from dformerpp.analysis.figures import Analysis, SeveralWeights, each_of, panels, plain, save, writes
from dformerpp.console import progress
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.datasets.description import declared_unit
from dformerpp.data.datasets.splits import evenly
from dformerpp.data.frames import Frame, fitted, read_frame
from dformerpp.data.readers.depth import DepthUnit
from dformerpp.data.readers.images import ImageSource
from dformerpp.devices import pick_device
from dformerpp.errors import InputError, unknown
from dformerpp.files import StrPath
from dformerpp.inference import drawing
from dformerpp.inference.passes import working_size
from dformerpp.inference.runtimes.pytorch.inputs import encode_frame
from dformerpp.models import Preprocessor
from dformerpp.schema import Size
from dformerpp.weights.format import Weights
from dformerpp.weights.sources import load_weights

PANEL = (240, 320)
CHANNELS_SHOWN = 4
PAPERS_LAYER = "encoder.stages.1.blocks.0.rgb_norm"


class _Probe:
    """Runs weights, which may be a bare encoder's, on frames."""

    def __init__(self, weights: Weights, device: str) -> None:
        self.config, chosen = weights.config, pick_device(device)
        self.model = weights.create_model().eval().to(chosen)
        self.preprocessor = Preprocessor(weights.config.preprocessing).to(chosen)

    @torch.no_grad()
    def maps(self, frame: Frame) -> dict[str, Tensor]:
        """Channels-last features by name."""
        inputs = encode_frame(frame.resized(working_size(self.config, frame.size)), self.preprocessor)
        return {name: each[0] for name, each in self.model.feature_maps(inputs[:, :3], inputs[:, 3:]).items()}


@writes("features")
def analyze_features(
    rgb: ImageSource,
    depth: ImageSource,
    weights: SeveralWeights = None,
    *,
    out: StrPath,
    stage: int = 2,
    depth_unit: DepthUnit | None = None,
    device: str = "auto",
) -> Analysis:
    """For each of `weights`, draws every stage's three main components, and the liveliest channels of `stage`."""
    every = [load_weights(each) for each in each_of(weights)]
    unit = declared_unit(depth) if depth_unit is None else depth_unit
    frame = read_frame(rgb, depth, depth_unit=unit, trained_on=every[0].config.usual_depth)
    small = frame.resized(fitted(frame.size, PANEL))
    rows = [{"colour": small.rgb, "depth": drawing.depth_picture(small.depth)}]
    for loaded in every:
        maps = {name: each.cpu() for name, each in _Probe(loaded, device).maps(frame).items()}
        if not 1 <= stage <= len(maps):
            raise InputError(f"The stage is {stage}. Choose from 1 to {len(maps)}.")
        rows.append({f"{name}: {loaded.source}": _picture(components(each), small.size) for name, each in maps.items()})
        name, chosen = list(maps.items())[stage - 1]
        liveliest = chosen.var((0, 1), correction=0).topk(CHANNELS_SHOWN).indices.tolist()
        rows.append({f"{name}, channel {n}": _picture(chosen[..., [n] * 3], small.size) for n in liveliest})
    return save(out, "features", drawing.captioned_grid(rows))


def components(features: Tensor) -> Tensor:
    """The three principal components of (rows, columns, channels) features."""
    centred = features - features.mean((0, 1))
    flat = centred.flatten(0, 1).double()
    return centred @ torch.linalg.eigh(flat.T @ flat).eigenvectors[:, [-1, -2, -3]].float()


def _picture(planes: Tensor, size: Size) -> np.ndarray:
    values = planes.numpy()
    low, high = np.percentile(values, [2, 98], (0, 1))
    pixels = (255 * ((values - low) / np.maximum(high - low, 1e-9)).clip(0, 1)).astype(np.uint8)
    return cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


@writes("statistics")
def analyze_statistics(
    dataset: StrPath,
    before: StrPath,
    after: StrPath,
    *,
    out: StrPath,
    layer: str | None = None,
    limit: int = 32,
    device: str = "auto",
) -> Analysis:
    """Compares the mean and deviation of each channel that enters each normalisation layer, on training frames.

    A layer's `mean_shift` is in deviations, and its `deviation_shift` is the log of their ratio, both averaged
    over its channels. `layer` is drawn channel by channel: by default the first block of stage 2.
    """
    pair = [load_weights(each) for each in (before, after)]
    data = Dataset(dataset, labelled=False, trained_on=pair[1].config.usual_depth)
    names = evenly(data.listed_for_training() or list(data.colour_files), max(limit, 1))
    data.require_files(names)
    first, second = (channel_statistics(each, map(data.read, names), len(names), device) for each in pair)
    shared = [name for name in first if name in second and first[name].shape == second[name].shape]
    if pair[0].config.model != pair[1].config.model or not shared:
        raise InputError(f"{before} and {after} are different models. Give two checkpoints of one.")
    layer = layer or (PAPERS_LAYER if PAPERS_LAYER in shared else shared[-1])
    if layer not in shared:
        raise InputError(unknown("layer", layer, shared, most=5))
    rows: list[dict[str, Any]] = []
    for name in shared:
        means, deviations = np.stack([first[name], second[name]], 1)
        deviations = deviations.clip(1e-6)
        mean_shift = np.abs(means[1] - means[0]) / np.sqrt(np.square(deviations).mean(0))
        ratio = np.abs(np.log(deviations[1] / deviations[0]))
        rows.append({"layer": name, "mean_shift": float(mean_shift.mean()), "deviation_shift": float(ratio.mean())})

    figure, (*by_channel, overall) = panels([f"Mean at {layer}", "Deviation there", "Shift at every layer"])
    for part, axes in enumerate(by_channel):
        for source, statistics in (before, first), (after, second):
            axes.plot(statistics[layer][part], label=plain(source), linewidth=1)
        axes.set_xlabel("channel")
    for key in "mean_shift", "deviation_shift":
        overall.plot([row[key] for row in rows], label=key.replace("_", " "), linewidth=1)
    overall.set_xlabel("normalisation layer, in order")
    for axes in by_channel[0], overall:
        axes.legend(fontsize=8)
    return save(out, "statistics", figure, rows)


def channel_statistics(weights: Weights, frames: Iterable[Frame], count: int, device: str) -> dict[str, np.ndarray]:
    """(2, channels) means and deviations by layer. They are measured: a LayerNorm keeps no running ones."""
    probe, sums = _Probe(weights, device), defaultdict[str, np.ndarray](lambda: np.zeros(1))

    def add(name: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        channels_last = isinstance(module, nn.LayerNorm) and inputs[0].shape[-1:] == module.normalized_shape
        values = (inputs[0] if channels_last else inputs[0].movedim(1, -1)).flatten(0, -2).cpu().double()
        sums[name] = sums[name] + torch.stack([values.pow(power).sum(0) for power in range(3)]).numpy()

    for name, module in probe.model.named_modules():
        # An MLP's norms see some rows twice on a CPU, and only repeat what the block's own norm shows.
        if isinstance(module, nn.LayerNorm | nn.BatchNorm2d) and ".mlp." not in name:
            module.register_forward_pre_hook(partial(add, name))
    with progress("Measuring", count) as advance:
        for frame in frames:
            probe.maps(frame)
            advance()
    return {
        name: np.stack([total / n, np.sqrt((squares / n - (total / n) ** 2).clip(0))])
        for name, (n, total, squares) in sums.items()
    }
