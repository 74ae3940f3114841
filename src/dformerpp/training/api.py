"""`train` and `pretrain`: from data to a run folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.readers.depth import DepthUnit, parse_unit
from dformerpp.errors import InputError, unknown
from dformerpp.files import StrPath
from dformerpp.processes import only_main_process_logs
from dformerpp.training.run_folder import RunFolder
from dformerpp.training.runner import TrainingResult, run_task
from dformerpp.training.settings.recipes import read_recipe
from dformerpp.training.settings.request import Request
from dformerpp.training.tasks.classification import Classification
from dformerpp.training.tasks.distillation import Distillation
from dformerpp.training.tasks.segmentation import Segmentation
from dformerpp.training.tasks.task import Task


@only_main_process_logs()
def train(
    dataset: StrPath,
    out: StrPath | None = None,
    *,
    model: str | None = None,
    init: StrPath | None = None,
    teacher: StrPath | None = None,
    recipe: StrPath | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    devices: int = 1,
    resume: bool = False,
    dry_run: bool = False,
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
        dry_run: only check the data and resolve the settings, which the result holds. It needs no `out`.

    Raises:
        Interrupted: after Ctrl-C or SIGTERM, once the state is saved.
    """
    request = Request.parse("segment", recipe, settings, device, devices, model=model, init=init, teacher=teacher)
    task = Segmentation(Dataset(dataset, needs_depth=False))
    return run_task(task, request, out, resume=resume, dry_run=dry_run)


@only_main_process_logs()
def pretrain(
    data: StrPath,
    out: StrPath | None = None,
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
    dry_run: bool = False,
) -> TrainingResult:
    """Pretrains an encoder, and writes the run to `out`, which is then usable as `init`. See also `train`.

    Args:
        data: for "classify", class folders of photos. For "distill", a dataset folder, whose labels are not read.
        objective: "classify" or "distill". By default that of the resumed run or the recipe, else "classify".
        depth: the photos' depth, in the same tree. By default `depth` in `data`, or `Depth_<name>` beside it.
        depth_unit: of that depth. By default "relative": near is small.
        model: by default that of `init`, else dformerpp-tiny.
        teacher: for "distill": a dino model's encoder, such as "dinov2-base". By default "dinov2-small".
    """
    objective = objective or _known_objective(recipe, out if resume else None)
    task = _pretraining_task(Path(data), objective, depth, depth_unit)
    request = Request.parse(task.objective, recipe, settings, device, devices, model=model, init=init, teacher=teacher)
    return run_task(task, request, out, resume=resume, dry_run=dry_run)


def _known_objective(recipe: StrPath | None, resumed: StrPath | None) -> str:
    if resumed is not None and (folder := RunFolder(Path(resumed))).state_file.exists():
        return folder.load().plan.objective
    return read_recipe(recipe).objective or Classification.objective


def _pretraining_task(data: Path, objective: str, depth: StrPath | None, depth_unit: DepthUnit | None) -> Task:
    if objective == Classification.objective:
        unit = None if depth_unit is None else parse_unit(depth_unit)
        return Classification(data, None if depth is None else Path(depth), unit)
    if objective == Segmentation.objective:
        raise InputError("Segmentation is the work of `train`, whose run is usable as --init too. Use that command.")
    if objective != Distillation.objective:
        raise InputError(unknown("objective", objective, [Classification.objective, Distillation.objective]))
    if depth is not None or depth_unit is not None:
        raise InputError("Distillation takes depth from the dataset's Depth/ and dataset.yaml. Leave out --depth.")
    return Distillation(Dataset(data, needs_depth=False, labelled=False))
