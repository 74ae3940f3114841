"""Several weights against each other: their predictions side by side, and their accuracy against their cost."""

from dataclasses import replace

import numpy as np

from dformerpp.analysis.cost import cost_of
from dformerpp.analysis.figures import Analysis, SeveralWeights, each_of, panels, plain, save, writes
from dformerpp.data.datasets.splits import evenly
from dformerpp.data.frames import fitted
from dformerpp.errors import InputError
from dformerpp.evaluation.api import evaluate, frames_to_score
from dformerpp.files import StrPath
from dformerpp.inference import drawing
from dformerpp.inference.passes import working_size
from dformerpp.inference.segmenter import Segmenter
from dformerpp.weights.sources import open_weights

PANEL = (240, 320)
MOST_FRAMES = 50


@writes("predictions")
def analyze_predictions(
    dataset: StrPath,
    weights: SeveralWeights = None,
    *,
    out: StrPath,
    split: str | None = None,
    limit: int = 6,
    device: str = "auto",
) -> Analysis:
    """Draws `limit` frames, spread over the split, with their labels and the prediction of each of `weights`."""
    if not 1 <= limit <= MOST_FRAMES:
        raise InputError(f"The limit is {limit}. One picture takes from 1 to {MOST_FRAMES} frames.")
    loaded = [open_weights(each) for each in each_of(weights)]
    data, _, names = frames_to_score(dataset, loaded[0], split, None)
    for other in loaded[1:]:
        frames_to_score(dataset, other, split, None)  # refuses weights that do not suit the dataset
        if difference := other.require_classes().difference(data.classes):
            raise InputError(
                f"{other.source} and {loaded[0].source} have other classes: {difference}. Draw each by itself."
            )
    segmenters = {each.source: Segmenter(each, device) for each in loaded}
    rows, shown = [], []
    for name in evenly(names, limit):
        frame = data.read(name)
        small = frame.resized(fitted(frame.size, PANEL))
        row = {name: small.rgb, "depth": drawing.depth_picture(small.depth)}
        predictions = {source: segmenter.segment(frame).class_numbers for source, segmenter in segmenters.items()}
        for caption, numbers in {"labels": frame.labels, **predictions}.items():
            reduced = replace(frame, labels=numbers).resized(small.size).labels
            assert reduced is not None
            row[caption] = drawing.painted(reduced, data.classes)
            shown.append(reduced.ravel())
        rows.append(row)
    return save(
        out, "predictions", drawing.with_legend(drawing.captioned_grid(rows), np.concatenate(shown), data.classes, 14)
    )


@writes("cost")
def analyze_cost(
    dataset: StrPath,
    weights: SeveralWeights = None,
    *,
    out: StrPath,
    split: str | None = None,
    protocol: str = "single",
    limit: int | None = None,
    device: str = "auto",
) -> Analysis:
    """Scores each of `weights`, and plots that against its parameters and its MACs on the first frame."""
    figure, every = panels(["Accuracy against computation", "Accuracy against size"])
    rows = []
    for source in each_of(weights):
        loaded = open_weights(source)
        config, (data, _, names) = loaded.config, frames_to_score(dataset, loaded, split, limit)
        size = working_size(config, data.read(names[0]).size)
        cost = cost_of(config.model, size, len(data.classes.names), **config.variant.changes())
        scores = evaluate(dataset, loaded, split=split, protocol=protocol, limit=limit, device=device)
        rows.append({"weights": loaded.source, "miou": scores.miou, "macs": cost.macs, "parameters": cost.parameters})
        for axes, amount in zip(every, (cost.macs / 1e9, cost.parameters / 1e6), strict=True):
            axes.plot(amount, scores.miou, "o", label=plain(loaded.source))
    for axes, unit in zip(every, ("billions of MACs", "millions of parameters"), strict=True):
        axes.set(xlabel=unit, ylabel="mIoU")
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
    every[0].legend(fontsize=8)
    return save(out, "cost", figure, rows)
