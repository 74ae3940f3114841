"""What planning needs to know about a task's data."""

from dataclasses import dataclass, field

import numpy as np

from dformerpp.data.readers.depth import DepthStorage
from dformerpp.data.readers.labels import Classes
from dformerpp.schema import Size
from dformerpp.weights.config import Provenance


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    train_count: int
    val_count: int
    digest: str
    train: tuple[str, ...] = ()
    val: tuple[str, ...] = ()
    """The frames' names. Photos have none here: a million would be stored with every checkpoint."""
    provenance: Provenance = field(default_factory=Provenance)
    first_size: Size | None = None
    """Of the first training frame."""
    is_raw: bool = False

    # Only for segmentation.
    classes: Classes | None = None
    class_pixels: np.ndarray | None = None
    usual_size: Size | None = None
    depth_storage: DepthStorage | None = None

    outputs: int = 0
    """Of a pretraining head."""
