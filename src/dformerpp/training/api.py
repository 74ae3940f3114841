"""`train` and `pretrain`: from data to a run folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dformerpp.data.dataset import Dataset
from dformerpp.data.depth import DepthUnit, parse_unit
from dformerpp.errors import InputError, unknown
from dformerpp.files import StrPath
from dformerpp.training.job import Job, TrainingResult
from dformerpp.training.tasks import Classify, Distill, Segment, Task


def train(
    dataset: StrPath,
    out: StrPath,
    *,
    model: str | None = None,
    init: StrPath | None = None,
    teacher: StrPath | None = None,
    recipe: StrPath | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    devices: int = 1,
    resume: bool = False,
) -> TrainingResult:
    """Trains a model on a dataset folder, and writes the run to `out`.

    Args:
        model: one of `list_models()`. By default that of `init`, else dformerpp-dino-small.
        init: weights to start from, or "none". By default the model's bundled weights, if it has any and
            they know most of the dataset's classes.
        teacher: weights with the dataset's classes, whose predictions the model learns beside the labels.
        recipe: the name of a recipe, or a YAML file of settings.
        settings: overrides of the recipe, such as `{"steps": 2000, "size": "240x320"}`.
        devices: the number of processes. A script that asks for several needs `if __name__ == "__main__":`.
        resume: continue the run in `out`, or start it if there is none yet.

    Raises:
        Interrupted: after Ctrl-C or SIGTERM, once the state is saved.
    """
    job = Job(Path(out), recipe, settings, device, devices, resume, model=model, init=init, teacher=teacher)
    task = Segment(Path(dataset), Dataset(dataset, needs_depth=False))
    with job.opened():
        return job.run(task)


def pretrain(
    data: StrPath,
    out: StrPath,
    *,
    objective: str | None = None,
    depth: StrPath | None = None,
    depth_unit: DepthUnit | None = None,
    model: str | None = None,
    init: StrPath | None = None,
    teacher: str | None = None,
    recipe: StrPath | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    devices: int = 1,
    resume: bool = False,
) -> TrainingResult:
    """Pretrains an encoder, and writes the run to `out`, which is then usable as `init`. See also `train`.

    Args:
        data: for "classify", class folders of photos. For "distill", a dataset folder, whose labels are not read.
        objective: "classify" or "distill". By default that of the resumed run or the recipe, else "classify".
        depth: the photos' depth, in the same tree. By default `depth` in `data`, or `Depth_<name>` beside it.
        depth_unit: of that depth. By default "relative": near is small.
        model: by default that of `init`, else dformerpp-tiny.
        teacher: for "distill": "dinov2-small" (the default) or "dinov2-base".
    """
    job = Job(Path(out), recipe, settings, device, devices, resume, model=model, init=init, teacher=teacher)
    with job.opened():
        return job.run(_pretraining_task(Path(data), objective or job.known_objective(), depth, depth_unit))


def _pretraining_task(data: Path, objective: str | None, depth: StrPath | None, depth_unit: DepthUnit | None) -> Task:
    if (objective or Classify.objective) == Classify.objective:
        unit = None if depth_unit is None else parse_unit(depth_unit)
        return Classify(data, None if depth is None else Path(depth), unit)
    if objective == Segment.objective:
        raise InputError("Segmentation is the work of `train`, whose run is usable as --init too. Use that command.")
    if objective != Distill.objective:
        raise InputError(unknown("objective", str(objective), [Classify.objective, Distill.objective]))
    if depth is not None or depth_unit is not None:
        raise InputError("Distillation takes depth from the dataset's Depth/ and dataset.yaml. Leave out --depth.")
    return Distill(data, Dataset(data, needs_depth=False, labelled=False))
