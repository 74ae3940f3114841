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
from dformerpp.evaluation.metrics import Scores
from dformerpp.evaluation.protocols import PROTOCOLS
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
        ranked = sorted((value, name) for name, value in scores.frame_accuracy.items() if not math.isnan(value))
        middle = len(ranked) // 2
        worst, best = ranked[:middle][:EXAMPLES], ranked[middle:][::-1][:EXAMPLES]
        page |= {
            "scores": scores.as_dict(),
            "protocol": PROTOCOLS[scores.protocol].summary,
            "caveats": scores.caveats(),
            "colours": ["#" + colour.tobytes().hex() for colour in drawing.palette(scores.classes)],
            "confusion": _embedded(charts.confusion(scores.confusion, scores.classes.names), "PNG"),
            "examples": {
                title: [(name, value, _panels(segmenter, dataset, name, scores.protocol)) for value, name in frames]
                for title, frames in (("Best frames", best), ("Worst frames", worst))
            },
        }
    templates = jinja2.Environment(loader=jinja2.PackageLoader("dformerpp.evaluation", "."), autoescape=True)
    return templates.get_template("report.html.jinja").render(page)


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
