"""What the loop minimises, and how it judges the result. The loop knows no more about a task than this."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from lightning_fabric import Fabric
from torch import Tensor, nn

from dformerpp.data.dataset import Dataset
from dformerpp.data.labels import IGNORED
from dformerpp.evaluation.scoring import score
from dformerpp.inference.segmenter import Segmenter
from dformerpp.models import SegmentationModel
from dformerpp.ops import resized_cross_entropy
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

    def __init__(self, model: SegmentationModel, dataset: Dataset, val: Sequence[str]) -> None:
        super().__init__()
        self.model, self.dataset, self.val = model, dataset, val

    def forward(self, *batch: Tensor) -> Tensor:
        inputs, labels = batch
        return resized_cross_entropy(self.model.coarse_logits(inputs[:, :3], inputs[:, 3:]), labels, IGNORED)

    def terms(self, *batch: Tensor) -> int:
        return int((batch[1] != IGNORED).count_nonzero())

    def validate(self, weights: Weights, fabric: Fabric) -> dict[str, float]:
        if not self.val:
            return {}
        # Through a Segmenter, so that this is the score that `evaluate` gives the saved weights.
        segmenter = Segmenter(weights, fabric.device)
        scores = score(segmenter, self.dataset, self.val, "val", rank=fabric.global_rank, processes=fabric.world_size)
        return {"val_miou": scores.miou, "val_pixel_accuracy": scores.pixel_accuracy}
