"""Pretraining by classifying photos, as the paper does on ImageNet."""

from pathlib import Path

import torch
import torch.nn.functional as F
from lightning_fabric import Fabric
from torch import Tensor, nn

from dformerpp.data.datasets.photos import PhotoFolders, locate_photos
from dformerpp.data.readers.depth import DepthUnit
from dformerpp.descriptions.variant import Variant
from dformerpp.errors import InputError
from dformerpp.models.pretraining import ClassifierHead
from dformerpp.models.record import ModelRecord
from dformerpp.training.data_summary import DataSummary
from dformerpp.training.photo_samples import UNREADABLE, CentreCrops, PhotoSamples
from dformerpp.training.plan import Plan
from dformerpp.training.run_folder import Checkpoint
from dformerpp.training.settings.fields import OWN_SIZE, Settings
from dformerpp.training.tasks.pretraining import Pretraining
from dformerpp.weights.config import Provenance
from dformerpp.weights.format import Weights


class Classification(Pretraining):
    objective = "classify"
    head_type = ClassifierHead
    metrics = ("val_top1", "val_top5")
    photos: PhotoFolders

    def __init__(self, root: Path, depth: Path | None = None, depth_unit: DepthUnit | None = None) -> None:
        super().__init__(root)
        self.depth, self.depth_unit = depth, depth_unit

    def check_model(self, record: ModelRecord, settings: Settings) -> None:
        super().check_model(record, settings)
        if settings.size == OWN_SIZE:
            raise InputError("Photos are resized to one size for classifying. Give one, such as size=224x224.")

    def summarise_data(self, settings: Settings, init: Weights | None) -> DataSummary:
        self._find_photos(settings.variant(), settings.holdout)
        return DataSummary(
            train_count=len(self.photos.train),
            val_count=len(self.photos.val),
            digest=self.photos.digest(),
            provenance=init.provenance if init else Provenance(),
            outputs=len(self.photos.classes),
        )

    def has_data_of(self, plan: Plan) -> bool:
        self._find_photos(plan.config.variant, plan.settings.holdout)
        return self.photos.digest() == plan.data_digest

    def _find_photos(self, variant: Variant, holdout: float) -> None:
        root, usual_depth = locate_photos(self.root)
        depth = self.depth or usual_depth
        if variant.uses_depth and not (depth and depth.is_dir()):
            raise InputError(
                f"There is no depth for the photos in {root}. Name its folder with --depth, or estimate it: "
                f"dformerpp estimate-depth {root} --out {depth or self.root / 'depth'}"
            )
        self.photos = PhotoFolders(root, depth, self.depth_unit, holdout, with_depth=variant.uses_depth)

    def setup(self, checkpoint: Checkpoint, fabric: Fabric) -> None:
        super().setup(checkpoint, fabric)
        config, settings = self.plan.config, self.plan.settings
        self.samples = PhotoSamples(self.photos.train, config, settings)
        self.held_out, self.held_out_count = CentreCrops(self.photos.val, config, settings), len(self.photos.val)

    def forward(self, *batch: Tensor) -> Tensor:
        inputs, classes, shares = batch
        logits = self.model(inputs[:, :3], inputs[:, 3:]).float()
        targets = torch.zeros_like(logits).scatter_add(1, classes, torch.stack([shares, 1 - shares], 1))
        return F.cross_entropy(logits, targets, reduction="sum", label_smoothing=self.plan.settings.smoothing or 0)

    def sum_metrics(self, model: nn.Module, *batch: Tensor) -> list[Tensor]:
        inputs, classes = batch
        logits = model(inputs[:, :3], inputs[:, 3:])
        hits = logits.topk(min(5, logits.shape[1])).indices == classes[:, None]
        return [(classes != UNREADABLE).sum(), hits[:, 0].sum(), hits.sum()]
