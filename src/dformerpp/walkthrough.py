"""`demo`: the whole job, offline, on rendered scenes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dformerpp.claims import claimed_empty
from dformerpp.console import log
from dformerpp.data.rendering.scenes import render_dataset
from dformerpp.evaluation.api import evaluate
from dformerpp.evaluation.metrics import Scores
from dformerpp.files import StrPath
from dformerpp.inference.folders import predict
from dformerpp.training.api import train

SCENES = {"train": 800, "val": 30, "test": 100}
NEW_FRAMES = 4


def demo(
    out: StrPath = "dformerpp-demo",
    *,
    device: str = "auto",
    scenes: Mapping[str, int] = SCENES,
    settings: Mapping[str, Any] | None = None,
) -> Scores:
    """Renders scenes, trains nano on them, scores it on unseen ones and labels a few more.

    `out` gets the folders `scenes`, `run`, `evaluation`, `new` and `predictions`.

    Args:
        scenes: how many to render for each of train, val and test.
        settings: overrides of the `demo` recipe.
    """
    with claimed_empty(folder := Path(out)):
        return _walk_through(folder, device, scenes, settings)


def _walk_through(folder: Path, device: str, scenes: Mapping[str, int], settings: Mapping[str, Any] | None) -> Scores:
    dataset, run = folder / "scenes", folder / "run"
    log.info(f"Rendering {sum(scenes.values())} scenes into {dataset}.")
    render_dataset(dataset, scenes)
    train(dataset, run, recipe="demo", settings=settings, device=device)
    scores = evaluate(dataset, run, split="test", out=folder / "evaluation", device=device)

    render_dataset(folder / "new", {"test": NEW_FRAMES}, size=(480, 640), seed=1)
    predict(folder / "new/RGB", folder / "new/Depth", out=folder / "predictions", weights=run, device=device)
    return scores
