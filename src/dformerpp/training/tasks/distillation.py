"""Pretraining by matching the tokens of a public encoder, which needs no labels."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from lightning_fabric import Fabric
from torch import Tensor, nn

from dformerpp.data.datasets.dataset import Dataset
from dformerpp.models.pretraining import TokenHead
from dformerpp.training.data_summary import DataSummary
from dformerpp.training.frame_choice import choose_frames
from dformerpp.training.plan import Plan
from dformerpp.training.run_folder import Checkpoint
from dformerpp.training.samples import WholeFrames
from dformerpp.training.settings.fields import Settings
from dformerpp.training.tasks.frames import has_frames_of, open_teacher, summarise_frames, training_samples
from dformerpp.training.tasks.pretraining import Pretraining
from dformerpp.training.teachers import encoder_teacher, token_width
from dformerpp.weights.format import Weights


class Distillation(Pretraining):
    objective = "distill"
    head_type = TokenHead
    metrics = ("val_similarity",)

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset.root)
        self.dataset = dataset

    def summarise_data(self, settings: Settings, init: Weights | None) -> DataSummary:
        width = token_width(encoder_teacher(str(settings.teacher)))
        if settings.variant().uses_depth:
            self.dataset.require_depth()
        frames = choose_frames(self.dataset, settings.holdout, [init])
        return replace(summarise_frames(self.dataset, frames), outputs=width)

    def has_data_of(self, plan: Plan) -> bool:
        return has_frames_of(self.dataset, plan)

    def setup(self, checkpoint: Checkpoint, fabric: Fabric) -> None:
        super().setup(checkpoint, fabric)
        plan, dataset = self.plan, self.dataset
        self.teacher = open_teacher(encoder_teacher(str(plan.settings.teacher)), dataset, plan, fabric)
        self.samples = training_samples(dataset, plan, fabric)
        self.held_out, self.held_out_count = WholeFrames(dataset, plan.val, plan.config, plan.settings), len(plan.val)

    def forward(self, *batch: Tensor) -> Tensor:
        return (1 - self._similarity(self.model, self.plan.train, *batch)).sum()

    def sum_metrics(self, model: nn.Module, *batch: Tensor) -> list[Tensor]:
        similarity = self._similarity(model, self.plan.val, *batch)
        return [torch.tensor(len(similarity)), similarity.sum()]

    def _similarity(self, model: nn.Module, names: tuple[str, ...], *batch: Tensor) -> Tensor:
        """Each image's mean cosine between the student's tokens and the teacher's."""
        inputs, _, frames, views = batch
        tokens = model(inputs[:, :3], inputs[:, 3:]).float()
        targets, seen = self.teacher.targets([names[index] for index in frames.tolist()], views, tokens.shape[2:])
        ours, theirs = tokens.permute(0, 2, 3, 1), F.normalize(targets.permute(0, 2, 3, 1), dim=-1)
        cosines = (ours * theirs).sum(-1) / torch.linalg.vector_norm(ours, dim=-1).clamp_min(1e-6)
        return (cosines * seen).sum((1, 2)) / seen.sum((1, 2)).clamp_min(1)
