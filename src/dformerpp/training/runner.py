"""Starting, resuming or only planning a run of any task, in one process or several."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lightning_fabric import Fabric

from dformerpp.console import log
from dformerpp.device_names import check_precision
from dformerpp.devices import own_random_numbers
from dformerpp.errors import InputError, Interrupted, listing
from dformerpp.evaluation.metrics import Scores
from dformerpp.files import StrPath
from dformerpp.models.registry import find_record
from dformerpp.processes import claimed_by_main_process, launch
from dformerpp.training.initial_weights import choose_model, initial_tensors
from dformerpp.training.loading import loader_workers
from dformerpp.training.plan import Plan
from dformerpp.training.planning import idle_settings, make_plan, resume_plan
from dformerpp.training.run_folder import Checkpoint, RunFolder
from dformerpp.training.settings.fields import Settings, foreign_settings
from dformerpp.training.settings.request import Choice, Request
from dformerpp.training.settings.resolve import Choices
from dformerpp.training.tasks.task import Task
from dformerpp.training.trainer import Trainer
from dformerpp.weights.config import CONFIG
from dformerpp.weights.sources import BEST, LAST


@dataclass(frozen=True)
class TrainingResult:
    run: Path
    """The run folder, which is usable as `init` and, after `train`, as `weights`. A dry run writes nothing there."""
    scores: Scores | None
    """Of a segmenter's kept weights on the validation frames, if there were any."""
    metrics: dict[str, float]
    """The last row of metrics.csv."""
    settings: dict[str, Choice]
    """Each setting that the run uses, with its `value` and its `origin`."""

    def __fspath__(self) -> str:
        return str(self.run)


def run_task(task: Task, request: Request, out: StrPath | None, *, resume: bool, dry_run: bool) -> TrainingResult:
    if out is None and not dry_run:
        raise InputError("A run needs a folder. Name a new one as --out.")
    folder = RunFolder(Path(out or ""))
    with claimed_by_main_process(None if dry_run else folder.path), own_random_numbers():
        checkpoint = None if out is None else folder.checkpoint_to_resume(resume)
        _check_objective(request, checkpoint, folder)
        if checkpoint:
            plan, choices = resume_plan(task, request, checkpoint.plan, folder.path)
            checkpoint.plan = plan
        else:
            record, init = choose_model(request, task)
            plan, choices = make_plan(task, request, record, init)
            if dry_run:  # some mistakes show only in the model. Its public encoder need not be downloaded for that
                task.create_model(plan.with_config(encoder=None))
            else:
                checkpoint = Checkpoint(plan, model=initial_tensors(task, plan, init))
        _check_machine(plan.settings, request)
        resuming = f" Resuming after step {checkpoint.step}." if checkpoint and checkpoint.step else ""
        log.info(plan.describe() + resuming)
        used = _used_settings(plan, choices, request)
        if dry_run or checkpoint is None:
            return TrainingResult(folder.path, None, {}, used)

        work = partial(_train_in_this_process, task, folder, checkpoint)
        outcome = launch(work, request.device, request.processes, str(plan.settings.precision))
    if outcome is None:
        raise Interrupted(f"Stopped, and saved to {folder.path}. Run the command again with --resume to continue.")
    return TrainingResult(folder.path, *outcome, used)


def _check_objective(request: Request, checkpoint: Checkpoint | None, folder: RunFolder) -> None:
    known = checkpoint.plan.objective if checkpoint else request.recipe.objective
    if known not in (None, request.objective):
        command = "train" if known == "segment" else f"pretrain --objective {known}"
        raise InputError(f"{folder.path if checkpoint else 'This recipe'} is for `{command}`. Use that.")
    asked = request.asked()
    if foreign := sorted(name for name in foreign_settings(request.objective) if asked.get(name)):
        raise InputError(f"The objective {request.objective} has no use for {listing(foreign)}. Leave that out.")


def _check_machine(settings: Settings, request: Request) -> None:
    check_precision(str(settings.precision), request.device.type)
    if settings.batch_size < request.processes * settings.accumulate:
        raise InputError(
            f"A batch of {settings.batch_size} cannot be split over {request.processes} processes and "
            f"{settings.accumulate} accumulation steps. batch_size is the global batch: raise it, or lower those."
        )


def _used_settings(plan: Plan, choices: Choices, request: Request) -> Choices:
    """With the values as settings.yaml has them."""
    settings = plan.settings
    unused = {"objective", *idle_settings(find_record(plan.config.model), settings)}
    values = settings.as_recipe(plan.objective)
    used = {name: Choice(value, choices[name].origin) for name, value in values.items() if name not in unused}
    # It is not stored, so that a resumed run can suit another machine.
    used.setdefault("workers", Choice(loader_workers(settings, request.device), "the device"))
    return used


def _train_in_this_process(
    task: Task, folder: RunFolder, checkpoint: Checkpoint, fabric: Fabric
) -> tuple[Scores | None, dict[str, float]] | None:
    """The scores and the last metrics, or None if it was told to stop."""
    fabric.barrier()  # every process has looked at the folder before any writes to it
    if fabric.is_global_zero:
        folder.save(checkpoint)
        for kept in (folder.path / name for name in (BEST, LAST)):
            if (kept / CONFIG).exists():  # resuming may have completed the description
                checkpoint.plan.config.save(kept)
    with own_random_numbers(fabric.device):
        task.setup(checkpoint, fabric)
        if not Trainer(fabric, task, folder, checkpoint).train():
            return None
    scores = task.report(folder, checkpoint.history, fabric.device) if fabric.is_global_zero else None
    return scores, checkpoint.history[-1]
