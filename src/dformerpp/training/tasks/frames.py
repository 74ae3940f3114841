"""What the tasks on a dataset folder have in common."""

from lightning_fabric import Fabric

from dformerpp.data.datasets.dataset import Dataset
from dformerpp.token_cache import TokenCache
from dformerpp.training.data_summary import DataSummary
from dformerpp.training.frame_choice import FrameChoice
from dformerpp.training.plan import Plan
from dformerpp.training.samples import Samples
from dformerpp.training.teachers import Teacher
from dformerpp.weights.format import Weights

FRAME_CACHE_BYTES = 3 << 30


def summarise_frames(dataset: Dataset, frames: FrameChoice) -> DataSummary:
    return DataSummary(
        train_count=len(frames.train),
        val_count=len(frames.val),
        digest=dataset.digest([*frames.train, *frames.val]),
        train=frames.train,
        val=frames.val,
        provenance=frames.provenance,
        first_size=dataset.read(frames.train[0]).size,
        is_raw=dataset.depth_unit == "raw",
    )


def has_frames_of(dataset: Dataset, plan: Plan) -> bool:
    names = [*plan.train, *plan.val]
    return all(name in dataset.colour_files for name in names) and dataset.digest(names) == plan.data_digest


def training_samples(dataset: Dataset, plan: Plan, fabric: Fabric) -> Samples:
    cache_bytes = FRAME_CACHE_BYTES // fabric.world_size
    return Samples(dataset, plan.train, plan.config, plan.settings, cache_bytes, plan.mirrored)


def open_token_cache(plan: Plan) -> TokenCache:
    return TokenCache(int(plan.settings.cache_gb * 1e9))


def open_teacher(weights: Weights, dataset: Dataset, plan: Plan, fabric: Fabric) -> Teacher:
    cache = open_token_cache(plan) if fabric.device.type == "cpu" else None
    return Teacher(weights, dataset, fabric.device, cache, fabric.world_size)
