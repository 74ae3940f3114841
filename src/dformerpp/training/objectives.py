"""What the loop minimises, and how it judges the result. The loop knows no more about a task than this."""

import copy
from abc import ABC, abstractmethod
from typing import ClassVar

import torch
import torch.nn.functional as F
from lightning_fabric import Fabric
from torch import Tensor, nn

from dformerpp.console import progress
from dformerpp.data.dataset import Dataset
from dformerpp.data.labels import IGNORED
from dformerpp.evaluation.scoring import score
from dformerpp.inference.segmenter import Segmenter
from dformerpp.inference.token_cache import TokenCache
from dformerpp.models import SegmentationModel
from dformerpp.models.dino import DinoDFormerPP
from dformerpp.processes import summed
from dformerpp.training.loading import SampleSource, batches, loader_workers
from dformerpp.training.losses import segmentation_loss, teaching_loss
from dformerpp.training.photo_samples import UNREADABLE, CentreCrops
from dformerpp.training.plan import Plan
from dformerpp.training.samples import Samples
from dformerpp.training.teachers import Teacher
from dformerpp.weights.format import Weights

Batch = tuple[Tensor, ...]
VALIDATION_BATCH = 32


class Objective(nn.Module, ABC):
    def __init__(self, model: nn.Module, plan: Plan) -> None:
        """`model` is the part that is saved as the weights."""
        super().__init__()
        self.model, self.plan, self.settings = model, plan, plan.settings

    @abstractmethod
    def forward(self, *batch: Tensor) -> Tensor:
        """The loss, summed. The loop divides by `terms` of the global batch, however that is split up."""

    def terms(self, *batch: Tensor) -> int:
        """How many terms the sum has."""
        return len(batch[0])

    @abstractmethod
    def validate(self, weights: Weights, fabric: Fabric) -> dict[str, float]:
        """Metrics by name, or none without validation data. The first ranks weights: higher is better."""


class Segmentation(Objective):
    model: SegmentationModel

    def __init__(
        self,
        model: SegmentationModel,
        dataset: Dataset,
        plan: Plan,
        cache: TokenCache | None,
        teacher: Teacher | None = None,
    ) -> None:
        super().__init__(model, plan)
        self.dataset, self.cache, self.teacher = dataset, cache, teacher
        self.class_weights: Tensor | None
        self.register_buffer("class_weights", torch.tensor(plan.class_weights) if plan.class_weights else None)

    def forward(self, *batch: Tensor) -> Tensor:
        """Takes what `Samples` gives and, from a token cache, the encoder's tokens."""
        inputs, labels, frames, views, *tokens = batch
        rgb, depth = inputs[:, :3], inputs[:, 3:]
        if tokens:
            assert isinstance(self.model, DinoDFormerPP)
            logits = self.model.decode(tokens[0], rgb, depth)
        else:
            logits = self.model.coarse_logits(rgb, depth)
        loss = segmentation_loss(
            logits,
            labels,
            coarse=self.settings.coarse_loss,
            dice=self.settings.dice,
            smoothing=self.settings.smoothing or 0,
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
        return loss.lerp(taught.sum(), self.settings.teacher_share)

    def terms(self, *batch: Tensor) -> int:
        return int((batch[1] != IGNORED).count_nonzero())

    def validate(self, weights: Weights, fabric: Fabric) -> dict[str, float]:
        if not (val := self.plan.val):
            return {}
        # Through a Segmenter, so that this is the score that `evaluate` gives the saved weights.
        segmenter = Segmenter(weights, fabric.device, token_cache=self.cache)
        scores = score(segmenter, self.dataset, val, "val", rank=fabric.global_rank, processes=fabric.world_size)
        return {"val_miou": scores.miou, "val_pixel_accuracy": scores.pixel_accuracy}


class _Pretraining(Objective):
    """Validates by averaging a few numbers over samples."""

    METRICS: ClassVar[tuple[str, ...]]

    def __init__(self, model: nn.Module, plan: Plan, held_out: SampleSource, count: int) -> None:
        super().__init__(model, plan)
        self.held_out, self.count = held_out, count

    @abstractmethod
    def _judge(self, model: nn.Module, *batch: Tensor) -> list[Tensor]:
        """How many samples count, then the sum of each metric over them."""

    @torch.no_grad()
    def validate(self, weights: Weights, fabric: Fabric) -> dict[str, float]:
        if not self.count:
            return {}
        model = copy.deepcopy(self.model).eval()
        model.load_state_dict(weights.tensors)
        mine = torch.arange(self.count)[fabric.global_rank :: fabric.world_size].split(VALIDATION_BATCH)
        positions = [batch.tolist() for batch in mine if len(batch)]
        loader = batches(self.held_out, positions, loader_workers(self.settings, fabric.device), fabric.device)
        totals = [0.0] * (1 + len(self.METRICS))
        with fabric.autocast(), progress("Validating", len(positions)) as advance:
            for batch in loader:
                sums = self._judge(model, *(tensor.to(fabric.device) for tensor in batch))
                totals = [total + float(part) for total, part in zip(totals, sums, strict=True)]
                advance()
        count, *totals = summed(totals, fabric)
        return {name: 100 * total / max(count, 1) for name, total in zip(self.METRICS, totals, strict=True)}


class Classification(_Pretraining):
    METRICS = ("val_top1", "val_top5")

    def __init__(self, model: nn.Module, plan: Plan, held_out: CentreCrops) -> None:
        super().__init__(model, plan, held_out, len(held_out.photos))

    def forward(self, *batch: Tensor) -> Tensor:
        inputs, classes, shares = batch
        logits = self.model(inputs[:, :3], inputs[:, 3:]).float()
        targets = torch.zeros_like(logits).scatter_add(1, classes, torch.stack([shares, 1 - shares], 1))
        return F.cross_entropy(logits, targets, reduction="sum", label_smoothing=self.settings.smoothing or 0)

    def _judge(self, model: nn.Module, *batch: Tensor) -> list[Tensor]:
        inputs, classes = batch
        logits = model(inputs[:, :3], inputs[:, 3:])
        hits = logits.topk(min(5, logits.shape[1])).indices == classes[:, None]
        return [(classes != UNREADABLE).sum(), hits[:, 0].sum(), hits.sum()]


class Distillation(_Pretraining):
    METRICS = ("val_similarity",)

    def __init__(self, model: nn.Module, plan: Plan, held_out: Samples, teacher: Teacher) -> None:
        super().__init__(model, plan, held_out, len(plan.val))
        self.teacher = teacher

    def forward(self, *batch: Tensor) -> Tensor:
        return (1 - self._similarity(self.model, self.plan.train, *batch)).sum()

    def _judge(self, model: nn.Module, *batch: Tensor) -> list[Tensor]:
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
