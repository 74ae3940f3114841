"""`train`: from a dataset folder to a run folder."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_fabric import Fabric

from dformerpp.console import log
from dformerpp.data.dataset import Dataset
from dformerpp.devices import check_precision, pick_device
from dformerpp.errors import InputError, Interrupted, listing
from dformerpp.evaluation.metrics import Scores
from dformerpp.evaluation.report import write_report
from dformerpp.evaluation.scoring import score
from dformerpp.files import StrPath, is_vacant
from dformerpp.inference.runtime import TorchRuntime
from dformerpp.inference.segmenter import Segmenter
from dformerpp.inference.token_cache import TokenCache
from dformerpp.processes import launch, process_count, quieten_other_processes
from dformerpp.training.loop import Loop, seconds_a_step
from dformerpp.training.objectives import Objective, Segmentation
from dformerpp.training.plan import loader_workers, make_plan
from dformerpp.training.run import Run, State
from dformerpp.training.samples import Samples, WithTokens
from dformerpp.training.settings import FREE_ON_RESUME, Recipe, Settings, given, overlay, read_recipe
from dformerpp.weights.format import Weights

FRAME_CACHE_BYTES = 3 << 30


@dataclass(frozen=True)
class TrainingResult:
    run: Path
    """The run folder, which is usable as `weights`."""
    scores: Scores | None
    """Of the kept weights on the validation frames, if there were any."""


def train(
    dataset: StrPath,
    out: StrPath,
    *,
    model: str | None = None,
    init: StrPath | None = None,
    recipe: StrPath | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    devices: int = 1,
    resume: bool = False,
) -> TrainingResult:
    """Trains a model on a dataset folder, and writes the run to `out`.

    Args:
        model: one of `list_models()`. By default that of `init`, else dformerpp-dino-small.
        init: weights to start from, or "none". By default the model's bundled weights, if it has any.
        recipe: the name of a recipe, or a YAML file of settings.
        settings: overrides of the recipe, such as `{"steps": 2000, "size": "240x320"}`.
        devices: the number of processes. A script that asks for several needs `if __name__ == "__main__":`.
        resume: continue the run in `out`, or start it if there is none yet.

    Raises:
        Interrupted: after Ctrl-C or SIGTERM, once the state is saved.
    """
    quieten_other_processes()
    named = {key: str(value) for key, value in {"model": model, "init": init}.items() if value is not None}
    overrides = given(Settings.parse({**(settings or {}), **named}, "Settings"))
    run, chosen_device, chosen_recipe = Run(Path(out)), pick_device(device), read_recipe(recipe)
    processes = process_count(devices, chosen_device)
    if run.state_file.exists() and not resume:
        raise InputError(f"{out} already holds a run. Continue it with --resume, or choose another --out.")
    if not run.state_file.exists() and not is_vacant(run.folder):
        raise InputError(f"{out} holds files and no run. Choose an empty or new folder as --out.")
    data = Dataset(dataset)
    if run.state_file.exists():
        state = _resumed(run, data, chosen_recipe, overrides)
    else:
        plan, tensors = make_plan(data, chosen_recipe, overrides, chosen_device)
        state = State(plan, model=tensors)

    chosen = state.plan.settings
    assert chosen.precision is not None
    check_precision(chosen.precision, chosen_device)
    if chosen.batch_size < processes * chosen.accumulate:
        raise InputError(
            f"A batch of {chosen.batch_size} cannot be split over {processes} processes and {chosen.accumulate} "
            "accumulation steps. batch_size is the global batch: raise it, or lower the others."
        )
    log.info(state.plan.describe() + (f" Resuming after step {state.step}." if state.step else ""))
    result = launch(_Training(data, run, state).run_with, chosen_device, devices, chosen.precision)
    if result is None:
        raise Interrupted(f"Stopped, and saved to {out}. Run the command again with --resume to continue.")
    return result


def _resumed(run: Run, dataset: Dataset, recipe: Recipe, overrides: Mapping[str, Any]) -> State:
    state = run.load()
    plan, stored = state.plan, state.plan.settings
    asked = overlay(recipe.for_model(plan.config.model), overrides)
    changed = {key: value for key, value in asked.items() if value is not None and value != getattr(stored, key)}
    if fixed := sorted(changed.keys() - FREE_ON_RESUME):
        changes = listing(f"{key} {getattr(stored, key)}, not {changed[key]}" for key in fixed)
        raise InputError(
            f"{run.folder} was started with other settings: {changes}. "
            f"Resume without them, or start a new run with --init {run.folder}."
        )
    names = [*plan.train, *plan.val]
    if not dataset.colour_files.keys() >= {*names} or dataset.digest(names) != plan.data_digest:
        raise InputError(
            f"The frames or classes in {dataset.root} are not those that {run.folder} was started with. "
            f"Restore them, or start a new run with --init {run.folder}."
        )
    state.plan = plan.model_copy(update={"settings": stored.model_copy(update=changed)})
    return state


@dataclass(frozen=True)
class _Training:
    dataset: Dataset
    run: Run
    state: State

    def run_with(self, fabric: Fabric) -> TrainingResult | None:
        """The work of one process. None means that it was told to stop."""
        plan, settings = self.state.plan, self.state.plan.settings
        model = plan.config.create_model(settings.drop_path)
        model.recompute_activations(settings.checkpoint_activations)
        model.encoder.requires_grad_(settings.encoder_lr > 0)
        cache = TokenCache(int(settings.cache_gb * 1e9)) if plan.caches_tokens(fabric.device) else None
        with self.run.claimed() if fabric.is_global_zero else nullcontext():
            fabric.barrier()  # every process has looked at the folder before any writes to it
            if fabric.is_global_zero:
                self.run.save(self.state)
            objective = Segmentation(model, self.dataset, plan, cache)
            if not Loop(fabric, objective, self._samples(fabric, cache, objective), self.run, self.state).train():
                return None
            return TrainingResult(self.run.folder, self._report(fabric, cache) if fabric.is_global_zero else None)

    def _samples(self, fabric: Fabric, cache: TokenCache | None, objective: Objective) -> Samples | WithTokens:
        plan, settings = self.state.plan, self.state.plan.settings
        cache_bytes = 0 if loader_workers(settings, fabric.device) else FRAME_CACHE_BYTES // fabric.world_size
        samples = Samples(self.dataset, plan.train, plan.config, settings, cache_bytes)
        if cache is None:
            return samples
        weights = Weights(str(self.run.folder), plan.config, self.state.model)
        with_tokens = WithTokens(samples, TorchRuntime(weights, fabric.device, str(settings.precision), cache))
        first, last = (step * settings.batch_size for step in (self.state.step, plan.steps))
        steps_left, share = plan.steps - self.state.step, settings.batch_size // fabric.world_size
        seconds = steps_left * seconds_a_step(objective, with_tokens, range(first, first + share)) if steps_left else 0
        with_tokens.fill(range(first, last), fabric.global_rank, fabric.world_size, seconds)
        return with_tokens

    def _report(self, fabric: Fabric, cache: TokenCache | None) -> Scores | None:
        plan, segmenter = self.state.plan, Segmenter(self.run.folder, fabric.device, token_cache=cache)
        scores = score(segmenter, self.dataset, plan.val, "val") if plan.val else None
        settings = plan.settings.model_dump(mode="json", exclude_none=True)
        write_report(self.run.folder, segmenter, self.dataset, scores, self.state.history, settings)
        return scores
