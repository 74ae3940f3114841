"""The networks and their preprocessing: tensors in, logits out."""

from dformerpp.descriptions.preprocessing import Preprocessing
from dformerpp.descriptions.variant import Variant
from dformerpp.models.network import SegmentationModel
from dformerpp.models.preprocessing import Preprocessor
from dformerpp.models.record import ModelRecord
from dformerpp.models.registry import create_model, find_record, list_models, register_encoder, registered_records
from dformerpp.models.streams import RGBDEncoder

__all__ = [
    "ModelRecord",
    "Preprocessing",
    "Preprocessor",
    "RGBDEncoder",
    "SegmentationModel",
    "Variant",
    "create_model",
    "find_record",
    "list_models",
    "register_encoder",
    "registered_records",
]
