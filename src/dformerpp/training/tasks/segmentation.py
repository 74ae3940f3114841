"""Learning each pixel's class."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from lightning_fabric import Fabric
from torch import Tensor

from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.frames import check_modality
from dformerpp.data.readers.depth import DepthStorage
from dformerpp.data.readers.labels import IGNORED
from dformerpp.errors import InputError
from dformerpp.evaluation.metrics import Scores
from dformerpp.evaluation.report import REPORT, report_page
from dformerpp.evaluation.scoring import score
from dformerpp.inference.runtimes.pytorch.runtime import TorchRuntime
from dformerpp.inference.segmenter import Segmenter
from dformerpp.models.network import SegmentationModel
from dformerpp.training.data_summary import DataSummary
from dformerpp.training.frame_choice import choose_frames
from dformerpp.training.loading import SampleSource, batches
from dformerpp.training.losses import segmentation_loss, teaching_loss
from dformerpp.training.optimizers import freeze
from dformerpp.training.plan import Plan
from dformerpp.training.run_folder import Checkpoint, RunFolder
from dformerpp.training.samples import Samples, WithTokens
from dformerpp.training.settings.fields import Settings
from dformerpp.training.tasks.frames import (
    has_frames_of,
    open_teacher,
    open_token_cache,
    summarise_frames,
    training_samples,
)
from dformerpp.training.tasks.task import Task, create_segmenter
from dformerpp.weights.config import WeightsInfo
from dformerpp.weights.format import Weights
from dformerpp.weights.sources import load_weights

# On other scenes than rooms, what the bundled weights know gives no steady gain.
KNOWN_CLASSES = 0.5


class Segmentation(Task):
    objective = "segment"
    model: SegmentationModel
    class_weights: Tensor | None

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset.root)
        self.dataset = dataset

    def gains_from(self, bundled: WeightsInfo) -> bool:
        classes = self.dataset.classes
        known = len(classes.matches(bundled.require_classes())) / len(classes.names)
        return self.dataset.depth_unit != "raw" and known > KNOWN_CLASSES

    def summarise_data(self, settings: Settings, init: Weights | None) -> DataSummary:
        dataset = self.dataset
        teacher = self._checked_teacher(settings.teacher) if settings.teacher else None
        if settings.variant().uses_depth:
            dataset.require_depth()
        frames = choose_frames(dataset, settings.holdout, [init, teacher])
        return replace(
            summarise_frames(dataset, frames),
            classes=dataset.classes,
            class_pixels=frames.survey.class_totals(frames.train),
            usual_size=frames.survey.sizes.most_common(1)[0][0],
            depth_storage=frames.survey.depth.storage(dataset.depth_unit),
        )

    def _checked_teacher(self, source: str) -> Weights:
        teacher, dataset = load_weights(source), self.dataset
        if difference := teacher.require_classes().difference(dataset.classes):
            raise InputError(
                f"The classes of the teacher {source} and of {dataset.root} differ: {difference}. Use another."
            )
        check_modality(dataset.depth_unit == "raw", teacher.config.preprocessing.raw, dataset.root)
        if teacher.config.variant.uses_depth:
            dataset.require_depth()
        return teacher

    def has_data_of(self, plan: Plan) -> bool:
        return has_frames_of(self.dataset, plan)

    def complete_plan(self, plan: Plan) -> Plan:
        if plan.config.depth_storage or self.dataset.depth_unit is None:
            return plan
        return plan.with_config(depth_storage=DepthStorage(unit=self.dataset.depth_unit))

    def create_model(self, plan: Plan) -> SegmentationModel:
        model = create_segmenter(plan)
        if plan.settings.freeze_depth:
            if not model.depth_stream():
                raise InputError(
                    f"freeze_depth finds no part of {plan.config.model} with `depth` in its name. Leave it out."
                )
            freeze(model.depth_stream())
        return model

    def setup(self, checkpoint: Checkpoint, fabric: Fabric) -> None:
        super().setup(checkpoint, fabric)
        plan, dataset = self.plan, self.dataset
        self.register_buffer("class_weights", torch.tensor(plan.class_weights) if plan.class_weights else None)
        teacher = plan.settings.teacher
        self.teacher = open_teacher(load_weights(teacher), dataset, plan, fabric) if teacher else None
        self.cache = open_token_cache(plan) if plan.caches_tokens(fabric.device) else None
        samples = training_samples(dataset, plan, fabric)
        self.samples = self._with_cached_tokens(samples, checkpoint, fabric) if self.cache else samples

    def _with_cached_tokens(self, samples: Samples, checkpoint: Checkpoint, fabric: Fabric) -> WithTokens:
        plan, batch_size = self.plan, self.plan.settings.batch_size
        weights = Weights(str(self.root), plan.config, checkpoint.model)
        with_tokens = WithTokens(
            samples, TorchRuntime(weights, fabric.device, str(plan.settings.precision), self.cache)
        )
        positions = range(checkpoint.step * batch_size, plan.steps * batch_size)
        if positions:
            step_seconds = self._time_a_step(with_tokens, positions[: batch_size // fabric.world_size])
            training_seconds = step_seconds * (plan.steps - checkpoint.step)
            with_tokens.fill(positions, fabric.global_rank, fabric.world_size, training_seconds)
        return with_tokens

    def _time_a_step(self, samples: SampleSource, positions: Sequence[int]) -> float:
        """Without its update. The first of two tries pays for what happens only once."""
        for _ in range(2):
            started = time.monotonic()
            self(*next(batches(samples, [positions]))).backward()
        self.zero_grad()
        return time.monotonic() - started

    def forward(self, *batch: Tensor) -> Tensor:
        """Takes what `Samples` gives and, from a token cache, the encoder's tokens."""
        inputs, labels, frames, views, *cached_features = batch
        rgb, depth, settings = inputs[:, :3], inputs[:, 3:], self.plan.settings
        logits = self.model.decode(cached_features or self.model.encode(rgb, depth), rgb, depth)
        loss = segmentation_loss(
            logits,
            labels,
            coarse=settings.coarse_loss,
            dice=settings.dice,
            smoothing=settings.smoothing or 0,
            class_weights=self.class_weights,
        )
        if self.teacher is None:
            return loss
        names = [self.plan.train[index] for index in frames.tolist()]
        targets, seen = self.teacher.targets(names, views, logits.shape[2:])
        if self.plan.mirrored:
            is_flipped = views[:, 0, 0, None, None, None] < 0
            targets = torch.where(is_flipped, targets[:, list(self.plan.mirrored)], targets)
        taught = teaching_loss(logits, targets, seen) * (labels != IGNORED).sum((1, 2))
        return loss.lerp(taught.sum(), settings.teacher_share)

    def loss_terms(self, *batch: Tensor) -> int:
        labels = batch[1]
        return int((labels != IGNORED).count_nonzero())

    def validate(self, weights: Weights, fabric: Fabric) -> dict[str, float]:
        if not (val := self.plan.val):
            return {}
        # Through a Segmenter, so that this is the score that `evaluate` gives the saved weights.
        segmenter = Segmenter(weights, fabric.device, token_cache=self.cache)
        scores = score(segmenter, self.dataset, val, "val", rank=fabric.global_rank, processes=fabric.world_size)
        return {"val_miou": scores.miou, "val_pixel_accuracy": scores.pixel_accuracy}

    def report(self, folder: RunFolder, history: Sequence[Mapping[str, float]], device: torch.device) -> Scores | None:
        plan, scores, scored = self.plan, None, None
        if plan.val:
            segmenter = Segmenter(folder.path, device, token_cache=self.cache)
            scores = score(segmenter, self.dataset, plan.val, "val")
            scored = segmenter, self.dataset, scores
        settings = plan.settings.as_recipe(plan.objective)
        folder.write_derived(REPORT, report_page(plan.config.model, self.root, scored, history, settings))
        return scores
