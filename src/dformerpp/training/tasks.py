"""The three things that a run can learn. Each brings its data, its plan, its objective and its samples."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning_fabric import Fabric
from torch import Tensor

from dformerpp.data.dataset import Dataset
from dformerpp.data.depth import DepthStorage, DepthUnit
from dformerpp.data.photos import PhotoFolders, locate_photos
from dformerpp.errors import InputError
from dformerpp.evaluation.metrics import Scores
from dformerpp.evaluation.report import REPORT, report_page
from dformerpp.evaluation.scoring import score
from dformerpp.inference.runtimes.pytorch import TorchRuntime
from dformerpp.inference.segmenter import Segmenter
from dformerpp.inference.token_cache import TokenCache
from dformerpp.models.dino import DinoDFormerPP
from dformerpp.training.loading import SampleSource
from dformerpp.training.loop import seconds_a_step
from dformerpp.training.objectives import Classification, Distillation, Objective, Segmentation
from dformerpp.training.optimizers import freeze
from dformerpp.training.photo_samples import CentreCrops, PhotoSamples
from dformerpp.training.plan import Plan, make_plan
from dformerpp.training.pretraining_plans import create_pretraining_model, plan_classification, plan_distillation
from dformerpp.training.run import Run, State
from dformerpp.training.samples import Samples, WholeFrames, WithTokens
from dformerpp.training.settings import Recipe
from dformerpp.training.start import make_start
from dformerpp.training.teachers import Teacher, encoder_teacher
from dformerpp.weights.format import Weights
from dformerpp.weights.sources import load_weights

FRAME_CACHE_BYTES = 3 << 30
FirstState = tuple[Plan, dict[str, Tensor]]
Parts = tuple[Objective, SampleSource]


@dataclass
class Task(ABC):
    objective: ClassVar[str]
    root: Path

    @abstractmethod
    def plan(self, recipe: Recipe, overrides: Mapping[str, Any], device: torch.device, processes: int) -> FirstState:
        """Checks the data, and decides all that the settings leave open."""

    @abstractmethod
    def has_data_of(self, plan: Plan) -> bool:
        """Called in place of `plan` when a run resumes."""

    def completed(self, plan: Plan) -> Plan:
        """A resumed run's plan, with what an earlier format did not record and the data tells."""
        return plan

    @abstractmethod
    def build(self, state: State, fabric: Fabric) -> Parts:
        """The objective and the samples of one process."""

    def report(self, run: Run, state: State, device: torch.device) -> Scores | None:
        page = report_page(state.plan.config.model, self.root, history=state.history, settings=_shown(state.plan))
        run.write_derived(REPORT, page)
        return None


@dataclass
class _OnFrames(Task):
    dataset: Dataset

    def has_data_of(self, plan: Plan) -> bool:
        names = [*plan.train, *plan.val]
        return self.dataset.colour_files.keys() >= {*names} and self.dataset.digest(names) == plan.data_digest

    def _samples(self, plan: Plan, fabric: Fabric) -> Samples:
        cache_bytes = FRAME_CACHE_BYTES // fabric.world_size
        return Samples(self.dataset, plan.train, plan.config, plan.settings, cache_bytes, plan.mirrored)

    def _teacher(self, weights: Weights, plan: Plan, fabric: Fabric) -> Teacher:
        cache = _token_cache(plan) if fabric.device.type == "cpu" else None
        return Teacher(weights, self.dataset, fabric.device, cache, fabric.world_size)


class Segment(_OnFrames):
    objective = "segment"

    def plan(self, recipe: Recipe, overrides: Mapping[str, Any], device: torch.device, processes: int) -> FirstState:
        return make_plan(self.dataset, recipe, overrides, device, processes)

    def completed(self, plan: Plan) -> Plan:
        if plan.config.depth_storage or self.dataset.depth_unit is None:
            return plan
        storage = DepthStorage(unit=self.dataset.depth_unit)
        return plan.model_copy(update={"config": plan.config.model_copy(update={"depth_storage": storage})})

    def build(self, state: State, fabric: Fabric) -> Parts:
        plan, settings = state.plan, state.plan.settings
        model = plan.config.create_model(settings.drop_path)
        model.recompute_activations(settings.checkpoint_activations)
        if not settings.encoder_lr:
            freeze([model.encoder])
        if isinstance(model, DinoDFormerPP):
            model.head.token_dropout = settings.token_dropout
        if settings.compile:
            model.compile_blocks()
        if settings.freeze_depth:
            freeze(model.depth_stream())
        cache = _token_cache(plan) if plan.caches_tokens(fabric.device) else None
        teacher = self._teacher(load_weights(settings.teacher), plan, fabric) if settings.teacher else None
        objective, samples = Segmentation(model, self.dataset, plan, cache, teacher), self._samples(plan, fabric)
        if cache is None:
            return objective, samples
        weights = Weights(str(self.root), plan.config, state.model)
        with_tokens = WithTokens(samples, TorchRuntime(weights, fabric.device, str(settings.precision), cache))
        positions = range(state.step * settings.batch_size, plan.steps * settings.batch_size)
        if positions:
            step = seconds_a_step(objective, with_tokens, positions[: settings.batch_size // fabric.world_size])
            with_tokens.fill(positions, fabric.global_rank, fabric.world_size, step * (plan.steps - state.step))
        return objective, with_tokens

    def report(self, run: Run, state: State, device: torch.device) -> Scores | None:
        plan = state.plan
        segmenter = Segmenter(
            run.folder, device, token_cache=_token_cache(plan) if plan.caches_tokens(device) else None
        )
        scored = (segmenter, self.dataset, score(segmenter, self.dataset, plan.val, "val")) if plan.val else None
        run.write_derived(REPORT, report_page(plan.config.model, self.root, scored, state.history, _shown(plan)))
        return scored[2] if scored else None


class Distill(_OnFrames):
    objective = "distill"

    def plan(self, recipe: Recipe, overrides: Mapping[str, Any], device: torch.device, processes: int) -> FirstState:
        return plan_distillation(self.dataset, make_start(recipe, overrides, "distill", processes=processes), device)

    def build(self, state: State, fabric: Fabric) -> Parts:
        plan = state.plan
        teacher = self._teacher(encoder_teacher(str(plan.settings.teacher)), plan, fabric)
        held_out = WholeFrames(self.dataset, plan.val, plan.config, plan.settings)
        return Distillation(create_pretraining_model(plan), plan, held_out, teacher), self._samples(plan, fabric)


@dataclass
class Classify(Task):
    objective = "classify"
    depth: Path | None
    depth_unit: DepthUnit | None
    photos: PhotoFolders | None = None

    def plan(self, recipe: Recipe, overrides: Mapping[str, Any], device: torch.device, processes: int) -> FirstState:
        start = make_start(recipe, overrides, "imagenet", processes=processes)
        return plan_classification(self._index(start.variant.inputs, start.settings.holdout), start, device, processes)

    def has_data_of(self, plan: Plan) -> bool:
        return self._index(plan.config.variant.inputs, plan.settings.holdout).digest() == plan.data_digest

    def _index(self, inputs: str, holdout: float) -> PhotoFolders:
        root, usual = locate_photos(self.root)
        depth = self.depth or usual
        if inputs != "rgb" and not (depth and depth.is_dir()):
            raise InputError(
                f"There is no depth for the photos in {root}. Name its folder with --depth, or estimate it: "
                f"dformerpp estimate-depth {root} --out {depth or self.root / 'depth'}"
            )
        self.photos = PhotoFolders(root, depth, self.depth_unit, holdout, with_depth=inputs != "rgb")
        return self.photos

    def build(self, state: State, fabric: Fabric) -> Parts:
        assert self.photos is not None
        plan = state.plan
        held_out = CentreCrops(self.photos.val, plan.config, plan.settings)
        samples = PhotoSamples(self.photos.train, plan.config, plan.settings)
        return Classification(create_pretraining_model(plan), plan, held_out), samples


def _token_cache(plan: Plan) -> TokenCache:
    return TokenCache(int(plan.settings.cache_gb * 1e9))


def _shown(plan: Plan) -> dict[str, Any]:
    return plan.settings.as_recipe(plan.objective)
