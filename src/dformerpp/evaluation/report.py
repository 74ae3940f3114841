"""report.html: one file, with its pictures inside it."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.frames import fitted
from dformerpp.evaluation.depth_worth import depth_worth
from dformerpp.evaluation.metrics import Scores, badness
from dformerpp.evaluation.protocols import PROTOCOLS
from dformerpp.evaluation.regions import SMALLEST_REGION
from dformerpp.inference import drawing
from dformerpp.inference.segmenter import Segmenter

REPORT = "report.html"
EXAMPLES = 4
EXAMPLE_SIZE = (240, 320)


def report_page(
    model: str,
    data: Path,
    scored: tuple[Segmenter, Dataset, Scores] | None = None,
    history: Sequence[Mapping[str, float]] = (),
    settings: Mapping[str, Any] | None = None,
) -> str:
    """`history` and `settings` describe a training run. `scored` is None for one that scored no segmenter."""
    # Matplotlib and Jinja take half a second to import, which scoring alone should not pay.
    import jinja2

    from dformerpp.evaluation import charts

    page: dict[str, Any] = {
        "model": model,
        "dataset": data.resolve().name,
        "metrics": {key: value for row in history[-1:] for key, value in row.items() if key.startswith("val_")},
        "settings": settings,
        "curves": history and _embedded(charts.curves(history), "PNG"),
    }
    if scored:
        segmenter, dataset, scores = scored
        palette = zip(scores.classes.keys, drawing.palette(scores.classes), strict=False)
        page |= {
            "scores": scores.as_dict(),
            "protocol": PROTOCOLS[scores.protocol].summary,
            "colours": {value: "#" + colour.tobytes().hex() for value, colour in palette},
            "smallest_region": SMALLEST_REGION,
            "depth_worth": depth_worth(segmenter, dataset, scores),
            "confusion": _embedded(charts.confusion(scores.confusion, scores.classes.names), "PNG"),
            "examples": {
                title: [(name, remark, _panels(segmenter, dataset, name, scores.protocol)) for name, remark in frames]
                for title, frames in _examples(scores).items()
            },
        }
    templates = jinja2.Environment(loader=jinja2.PackageLoader("dformerpp.evaluation", "."), autoescape=True)
    return templates.get_template("report.html.jinja").render(page)


def _examples(scores: Scores) -> dict[str, list[tuple[str, str]]]:
    """Some frames' names, each with a remark. A small defect that is missed hardly lowers a frame's accuracy."""
    accuracy = {name: value for name, value in scores.frame_accuracy.items() if not math.isnan(value)}
    ranked = sorted(scores.worst_classes.items(), key=lambda item: badness(item[1]))
    worst = dict(ranked[: min(EXAMPLES, len(accuracy) // 2)])
    best = sorted((name for name in accuracy if name not in worst), key=accuracy.__getitem__, reverse=True)[:EXAMPLES]
    names = scores.classes.names
    return {
        "Worst frames": [(name, f"{names[each.number]} has an IoU of {each.iou:.1f}") for name, each in worst.items()],
        "Best frames": [(name, f"{accuracy[name]:.1f}% of pixels right") for name in best],
    }


def _panels(segmenter: Segmenter, dataset: Dataset, name: str, protocol: str) -> dict[str, str]:
    frame = dataset.read(name)
    assert frame.labels is not None
    predicted = segmenter.segment(frame, PROTOCOLS[protocol].passes).class_numbers
    pictures: dict[str, np.ndarray] = {
        "RGB": frame.rgb,
        "depth": drawing.depth_picture(frame.depth),
        "truth": drawing.painted(frame.labels, dataset.classes),
        "prediction": drawing.painted(predicted, dataset.classes),
    }
    size = fitted(frame.size, EXAMPLE_SIZE)[::-1]
    return {title: _embedded(Image.fromarray(pixels).resize(size), "JPEG") for title, pixels in pictures.items()}


def _embedded(image: Image.Image, kind: str) -> str:
    encoded = io.BytesIO()
    image.save(encoded, kind, quality=88)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(encoded.getvalue()).decode()}"
