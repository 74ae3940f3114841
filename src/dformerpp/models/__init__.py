"""The networks and their preprocessing: tensors in, logits out."""

from dformerpp.models.network import SegmentationModel
from dformerpp.models.preprocessing import Preprocessing, Preprocessor
from dformerpp.models.sizes import create_model, list_models

__all__ = ["Preprocessing", "Preprocessor", "SegmentationModel", "create_model", "list_models"]
