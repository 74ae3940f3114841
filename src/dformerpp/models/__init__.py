"""The networks and their preprocessing: tensors in, logits out."""

from dformerpp.models.network import SegmentationModel
from dformerpp.models.preprocessing import Preprocessing, Preprocessor
from dformerpp.models.sizes import create_model, list_models, register_encoder
from dformerpp.models.streams import RGBDEncoder
from dformerpp.models.variants import Variant

__all__ = [
    "Preprocessing",
    "Preprocessor",
    "RGBDEncoder",
    "SegmentationModel",
    "Variant",
    "create_model",
    "list_models",
    "register_encoder",
]
