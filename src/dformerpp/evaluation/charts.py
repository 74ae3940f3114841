"""The report's charts."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from PIL import Image

from dformerpp.inference.fonts import legible

MOST_NAMED_CLASSES = 60
POINTS_AN_INCH = 72
CURVES = {
    "loss": "Training loss",
    "val_miou": "Validation mIoU",
    "val_top1": "Validation top-1",
    "val_similarity": "Validation similarity to the teacher",
    "lr": "Learning rate",
}


def curves(history: Sequence[Mapping[str, float]]) -> Image.Image:
    present = [key for key in CURVES if any(key in row for row in history)]
    figure = Figure((3.7 * len(present), 2.8), layout="constrained")
    for key, axes in zip(present, figure.subplots(1, len(present), squeeze=False)[0], strict=True):
        steps, values = zip(*((row["step"], row[key]) for row in history if key in row), strict=True)
        axes.plot(steps, values, marker="." if len(steps) < 30 else "")
        axes.set(title=CURVES[key], xlabel="step")
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    return rendered(figure)


def confusion(counts: np.ndarray, names: Sequence[str]) -> Image.Image:
    side = float(np.clip(3 + 0.16 * len(names), 4, 10))
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.subplots()
    shares = 100 * counts / counts.sum(1, keepdims=True).clip(1)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    figure.colorbar(image, shrink=0.6, label="% of the true class's pixels")
    axes.set(xlabel="predicted", ylabel="true")
    if len(names) <= MOST_NAMED_CLASSES:
        labels, fonts = zip(*(legible(name[:24]) for name in names), strict=True)
        axes.set_xticks(range(len(names)), labels, rotation=90, fontsize=8, parse_math=False)
        axes.set_yticks(range(len(names)), labels, fontsize=8, parse_math=False)
        size = min(10, 0.45 * POINTS_AN_INCH * (side - 1) / len(names))  # three digits fit a cell
        for (row, column), share in np.ndenumerate(shares):
            if share >= 0.5:
                colour = "white" if share > 55 else "black"
                axes.text(
                    column, row, f"{share:.0f}", ha="center", va="center", size=size, color=colour, in_layout=False
                )
        for ticks in axes.get_xticklabels(), axes.get_yticklabels():
            for tick, font in zip(ticks, fonts, strict=True):
                tick.set_fontproperties(FontProperties(fname=font, size=8))
    return rendered(figure)


def rendered(figure: Figure) -> Image.Image:
    figure.set_dpi(130)
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the table beside the chart shows every alphabet
        canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())[..., :3])
