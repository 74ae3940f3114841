"""What planning and the trainer ask of a task. They know no more about one than this."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import torch
from lightning_fabric import Fabric
from torch import Tensor, nn

from dformerpp.evaluation.metrics import Scores
from dformerpp.models.network import SegmentationModel
from dformerpp.models.record import ModelRecord
from dformerpp.training.data_summary import DataSummary
from dformerpp.training.loading import SampleSource
from dformerpp.training.optimizers import freeze
from dformerpp.training.plan import Plan
from dformerpp.training.run_folder import Checkpoint, RunFolder
from dformerpp.training.settings.fields import ObjectiveName, Settings
from dformerpp.weights.config import WeightsInfo
from dformerpp.weights.format import Weights, build_model


class Task(nn.Module, ABC):
    """Until `setup`, it holds only its data, and can be sent to other processes."""

    objective: ClassVar[ObjectiveName]

    plan: Plan
    model: nn.Module
    """The part that is saved as the weights."""
    samples: SampleSource

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root

    # Planning.

    def gains_from(self, bundled: WeightsInfo) -> bool:
        """Whether a run should start from these bundled weights unless told otherwise."""
        return False

    def check_model(self, record: ModelRecord, settings: Settings) -> None:
        """Refuses a model or setting that does not suit the task."""

    @abstractmethod
    def summarise_data(self, settings: Settings, init: Weights | None) -> DataSummary:
        """Checks the data, and splits it."""

    @abstractmethod
    def has_data_of(self, plan: Plan) -> bool:
        """Called in place of `summarise_data` when a run resumes."""

    def complete_plan(self, plan: Plan) -> Plan:
        """A resumed run's plan, with what an earlier format did not record and the data tells."""
        return plan

    @abstractmethod
    def create_model(self, plan: Plan) -> nn.Module: ...

    # Training.

    def setup(self, checkpoint: Checkpoint, fabric: Fabric) -> None:
        """Runs once in each process. A subclass adds `samples`."""
        self.plan = checkpoint.plan
        self.model = self.create_model(self.plan)

    @abstractmethod
    def forward(self, *batch: Tensor) -> Tensor:
        """The loss, summed. The trainer divides by the `loss_terms` of the global batch, however that is split up."""

    def loss_terms(self, *batch: Tensor) -> int:
        """How many terms the sum has."""
        return len(batch[0])

    @abstractmethod
    def validate(self, weights: Weights, fabric: Fabric) -> dict[str, float]:
        """Metrics by name, or none without validation data. The first ranks weights: higher is better."""

    @abstractmethod
    def report(self, folder: RunFolder, history: Sequence[Mapping[str, float]], device: torch.device) -> Scores | None:
        """Writes report.html."""


def create_segmenter(plan: Plan) -> SegmentationModel:
    settings = plan.settings
    model = build_model(plan.config, settings.drop_path, settings.token_dropout)
    model.recompute_activations(settings.checkpoint_activations)
    if not settings.encoder_lr:
        freeze([model.encoder])
    if settings.compile:
        model.compile_blocks()
    return model
