"""What the two ways to pretrain an encoder have in common."""

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from lightning_fabric import Fabric
from torch import Tensor, nn

from dformerpp.console import progress
from dformerpp.errors import InputError
from dformerpp.evaluation.report import REPORT, report_page
from dformerpp.models.pretraining import ClassifierHead, PretrainingModel, TokenHead
from dformerpp.models.record import ModelRecord
from dformerpp.models.streams import RGBDEncoder
from dformerpp.processes import summed
from dformerpp.training.loading import SampleSource, batches, loader_workers
from dformerpp.training.plan import Plan
from dformerpp.training.run_folder import RunFolder
from dformerpp.training.settings.fields import Settings
from dformerpp.training.tasks.task import Task, create_segmenter
from dformerpp.weights.format import Weights

VALIDATION_BATCH = 32


class Pretraining(Task):
    """It validates by averaging a few numbers over samples."""

    head_type: ClassVar[type[ClassifierHead | TokenHead]]
    metrics: ClassVar[tuple[str, ...]]

    held_out: SampleSource
    held_out_count: int

    def check_model(self, record: ModelRecord, settings: Settings) -> None:
        if record.pretrained_encoder:
            raise InputError(
                f"{record.name} has a pretrained encoder already. Pretrain a model such as dformerpp-tiny."
            )
        if settings.variant().decoder != "rgb":
            raise InputError("Pretraining has no decoder. Set `decoder` when you fine-tune.")

    def create_model(self, plan: Plan) -> PretrainingModel:
        encoder = create_segmenter(plan).encoder
        assert isinstance(encoder, RGBDEncoder)
        return PretrainingModel(encoder, self.head_type(encoder.widths, plan.outputs))

    @abstractmethod
    def sum_metrics(self, model: nn.Module, *batch: Tensor) -> list[Tensor]:
        """How many samples count, then the sum of each of `metrics` over them."""

    @torch.no_grad()
    def validate(self, weights: Weights, fabric: Fabric) -> dict[str, float]:
        if not self.held_out_count:
            return {}
        model = copy.deepcopy(self.model).eval()
        model.load_state_dict(weights.tensors)
        mine = range(self.held_out_count)[fabric.global_rank :: fabric.world_size]
        positions = [mine[start : start + VALIDATION_BATCH] for start in range(0, len(mine), VALIDATION_BATCH)]
        loader = batches(self.held_out, positions, loader_workers(self.plan.settings, fabric.device), fabric.device)
        totals = [0.0] * (1 + len(self.metrics))
        with fabric.autocast(), progress("Validating", len(positions)) as advance:
            for batch in loader:
                sums = self.sum_metrics(model, *(tensor.to(fabric.device) for tensor in batch))
                totals = [total + float(part) for total, part in zip(totals, sums, strict=True)]
                advance()
        count, *totals = summed(totals, fabric)
        return {name: 100 * total / max(count, 1) for name, total in zip(self.metrics, totals, strict=True)}

    def report(self, folder: RunFolder, history: Sequence[Mapping[str, float]], device: torch.device) -> None:
        settings = self.plan.settings.as_recipe(self.objective)
        folder.write_derived(REPORT, report_page(self.plan.config.model, self.root, None, history, settings))
