"""Starting or resuming a run of any task, in one process or several."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning_fabric import Fabric

from dformerpp.console import log
from dformerpp.devices import check_precision, own_random_numbers, pick_device
from dformerpp.errors import InputError, Interrupted, listing
from dformerpp.evaluation.metrics import Scores
from dformerpp.files import StrPath, is_vacant
from dformerpp.processes import launch, process_count, quieten_other_processes
from dformerpp.training.loop import Loop
from dformerpp.training.run import Run, State
from dformerpp.training.settings import FREE_ON_RESUME, Settings, foreign_settings, given, overlay, read_recipe
from dformerpp.training.tasks import Task
from dformerpp.weights.format import CONFIG
from dformerpp.weights.sources import BEST, LAST


@dataclass(frozen=True)
class TrainingResult:
    run: Path
    """The run folder, which is usable as `init` and, after `train`, as `weights`."""
    scores: Scores | None
    """Of a segmenter's kept weights on the validation frames, if there were any."""
    metrics: dict[str, float]
    """The last row of metrics.csv."""

    def __fspath__(self) -> str:
        return str(self.run)


class Job:
    """It refuses what it can before any data is read."""

    def __init__(
        self,
        out: Path,
        recipe: StrPath | None,
        settings: Mapping[str, Any] | None,
        device: str,
        devices: int,
        resume: bool,
        **named: StrPath | None,
    ) -> None:
        quieten_other_processes()
        options = {key: str(value) for key, value in named.items() if value is not None}
        self.overrides = given(Settings.parse({**(settings or {}), **options}, "Settings"))
        self.folder, self.device, self.recipe = Run(out), pick_device(device), read_recipe(recipe)
        self.devices, self.processes = devices, process_count(devices, self.device)
        self.resume = resume

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Claims the run folder, and only then looks at it. The other methods are for inside this block."""
        out = self.folder.folder
        with self.folder.claimed(), own_random_numbers():
            if self.folder.state_file.exists() and not self.resume:
                raise InputError(f"{out} already holds a run. Continue it with --resume, or choose another --out.")
            if not self.folder.state_file.exists() and not is_vacant(out):
                raise InputError(f"{out} holds files and no run. Choose an empty or new folder as --out.")
            self.stored = self.folder.load() if self.folder.state_file.exists() else None
            yield

    def known_objective(self) -> str | None:
        return self.stored.plan.objective if self.stored else self.recipe.objective

    def run(self, task: Task) -> TrainingResult:
        if (known := self.known_objective()) not in (None, task.objective):
            command = "train" if known == "segment" else f"pretrain --objective {known}"
            raise InputError(f"{self.folder.folder if self.stored else 'This recipe'} is for `{command}`. Use that.")
        asked = self.recipe.for_model("") | self.overrides
        if foreign := [key for key in foreign_settings(task.objective) if asked.get(key)]:
            raise InputError(f"The objective {task.objective} has no use for {listing(foreign)}. Leave that out.")
        if self.stored:
            state = self._resumed(self.stored, task)
        else:
            plan, tensors = task.plan(self.recipe, self.overrides, self.device, self.processes)
            state = State(plan, model=tensors)

        chosen = state.plan.settings
        assert chosen.precision is not None
        check_precision(chosen.precision, self.device)
        if chosen.batch_size < self.processes * chosen.accumulate:
            raise InputError(
                f"A batch of {chosen.batch_size} cannot be split over {self.processes} processes and "
                f"{chosen.accumulate} accumulation steps. batch_size is the global batch: raise it, or lower those."
            )
        log.info(state.plan.describe() + (f" Resuming after step {state.step}." if state.step else ""))
        result = launch(partial(_work, task, self.folder, state), self.device, self.devices, chosen.precision)
        if result is None:
            raise Interrupted(
                f"Stopped, and saved to {self.folder.folder}. Run the command again with --resume to continue."
            )
        return result

    def _resumed(self, state: State, task: Task) -> State:
        plan, stored, folder = state.plan, state.plan.settings, self.folder.folder
        asked = overlay(self.recipe.for_model(plan.config.model), self.overrides)
        before = vars(stored) | vars(plan.config.variant)
        changed = {key: value for key, value in asked.items() if value is not None and value != before[key]}
        if plan.photos and changed.get("batch_size", 0) > stored.batch_size == plan.photos[0]:
            del changed["batch_size"]  # it was cut down to the number of photos
        if fixed := sorted(changed.keys() - FREE_ON_RESUME):
            changes = listing(f"{key} {before[key]}, not {changed[key]}" for key in fixed)
            raise InputError(
                f"{folder} was started with other settings: {changes}. "
                f"Resume without them, or start a new run with --init {folder}."
            )
        if not task.has_data_of(plan):
            raise InputError(
                f"The frames or classes in {task.root} are not those that {folder} was started with. "
                f"Restore them, or start a new run with --init {folder}."
            )
        state.plan = task.completed(plan).model_copy(update={"settings": stored.model_copy(update=changed)})
        return state


def _work(task: Task, run: Run, state: State, fabric: Fabric) -> TrainingResult | None:
    """The work of one process. None means that it was told to stop."""
    fabric.barrier()  # every process has looked at the folder before any writes to it
    if fabric.is_global_zero:
        run.save(state)
        for kept in (run.folder / name for name in (BEST, LAST)):
            if (kept / CONFIG).exists():  # resuming may have completed the description
                state.plan.config.save(kept)
    with own_random_numbers(fabric.device):
        if not Loop(fabric, *task.build(state, fabric), run, state).train():
            return None
    scores = task.report(run, state, fabric.device) if fabric.is_global_zero else None
    return TrainingResult(run.folder, scores, state.history[-1])
