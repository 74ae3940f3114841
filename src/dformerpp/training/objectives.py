"""What the loop minimises, and how it judges the result. The loop knows no more about a task than this."""

from abc import ABC, abstractmethod

import torch
from lightning_fabric import Fabric
from torch import Tensor, nn

from dformerpp.data.dataset import Dataset
from dformerpp.data.labels import IGNORED
from dformerpp.evaluation.scoring import score
from dformerpp.inference.segmenter import Segmenter
from dformerpp.inference.token_cache import TokenCache
from dformerpp.models import SegmentationModel
from dformerpp.models.dino import DinoDFormerPP
from dformerpp.training.losses import segmentation_loss
from dformerpp.training.plan import Plan
from dformerpp.weights.format import Weights


class Objective(nn.Module, ABC):
    model: nn.Module
    """The part that is saved as the weights."""

    @abstractmethod
    def forward(self, *batch: Tensor) -> Tensor:
        """The loss, summed. The loop divides by `terms` of the global batch, however that is split up."""

    @abstractmethod
    def terms(self, *batch: Tensor) -> int:
        """How many terms the sum has."""

    @abstractmethod
    def validate(self, weights: Weights, fabric: Fabric) -> dict[str, float]:
        """Metrics by name, or none without validation data. The first ranks weights: higher is better."""


class Segmentation(Objective):
    model: SegmentationModel

    def __init__(self, model: SegmentationModel, dataset: Dataset, plan: Plan, cache: TokenCache | None) -> None:
        super().__init__()
        self.model, self.dataset, self.cache = model, dataset, cache
        self.val, self.settings = plan.val, plan.settings
        self.class_weights: Tensor | None
        self.register_buffer("class_weights", torch.tensor(plan.class_weights) if plan.class_weights else None)

    def forward(self, *batch: Tensor) -> Tensor:
        """Takes inputs, labels and, from a token cache, the encoder's tokens."""
        inputs, labels, *tokens = batch
        rgb, depth = inputs[:, :3], inputs[:, 3:]
        if tokens:
            assert isinstance(self.model, DinoDFormerPP)
            logits = self.model.decode(tokens[0], rgb, depth)
        else:
            logits = self.model.coarse_logits(rgb, depth)
        return segmentation_loss(
            logits,
            labels,
            coarse=self.settings.coarse_loss,
            dice=self.settings.dice,
            smoothing=self.settings.smoothing or 0,
            class_weights=self.class_weights,
        )

    def terms(self, *batch: Tensor) -> int:
        return int((batch[1] != IGNORED).count_nonzero())

    def validate(self, weights: Weights, fabric: Fabric) -> dict[str, float]:
        if not self.val:
            return {}
        # Through a Segmenter, so that this is the score that `evaluate` gives the saved weights.
        segmenter = Segmenter(weights, fabric.device, token_cache=self.cache)
        scores = score(segmenter, self.dataset, self.val, "val", rank=fabric.global_rank, processes=fabric.world_size)
        return {"val_miou": scores.miou, "val_pixel_accuracy": scores.pixel_accuracy}
