"""From a model's name to its record."""

from importlib.metadata import entry_points
from typing import Any

from dformerpp.descriptions.variant import Variant
from dformerpp.errors import InputError, root_cause, unknown
from dformerpp.models.catalogue import BUILT_IN
from dformerpp.models.families import EncoderFactory, custom_model, two_backbone_model
from dformerpp.models.network import SegmentationModel
from dformerpp.models.record import BuildOptions, ModelRecord
from dformerpp.schema import Size

ENTRY_POINTS = "dformerpp.encoders"
TIMM_PREFIX = "timm:"

_records = {record.name: record for record in BUILT_IN}


def register_model(record: ModelRecord) -> None:
    if any(record.name == ours.name for ours in BUILT_IN):
        raise InputError(f"{record.name} is one of dformerpp's own models. Choose another name.")
    _records[record.name] = record


def register_encoder(name: str, create: EncoderFactory) -> None:
    """Makes `name` a model: your encoder under the Hamburger head. Call it in every process that uses the name.

    A package can do the same for every process, the command's too, with an entry point in `dformerpp.encoders`.
    """
    register_model(custom_model(name, create))


def registered_records() -> list[ModelRecord]:
    """Without those of entry points that nobody has asked for yet."""
    return list(_records.values())


def list_models() -> list[str]:
    """The names that `create_model` and `train` take, besides `timm:NAME`."""
    return list(dict.fromkeys([*_records, *sorted(entry_points(group=ENTRY_POINTS).names)]))


def find_record(name: str) -> ModelRecord:
    """`name` may come from a weights file. It only ever picks among what is installed, and is never imported."""
    if name in _records:
        return _records[name]
    if name.startswith(TIMM_PREFIX):
        return two_backbone_model(name, name.removeprefix(TIMM_PREFIX))
    installed = entry_points(group=ENTRY_POINTS)
    if name not in installed.names:
        raise InputError(unknown("model", name, list_models()))
    try:
        create = installed[name].load()
    except Exception as error:  # importing another's package fails in any way
        raise InputError(
            f"The model {name} is {installed[name].value}, which cannot be imported ({root_cause(error)}). "
            "Mend or reinstall its package."
        ) from error
    register_encoder(name, create)
    return _records[name]


def create_model(
    name: str,
    num_classes: int = 40,
    *,
    reference_size: Size = (480, 640),
    drop_path: float = 0.0,
    token_dropout: float = 0.0,
    **variant: Any,
) -> SegmentationModel:
    """A randomly initialised model: `model(rgb, depth)` gives logits at the input's size.

    That includes the encoder of a dino model. `load_model` gives trained ones.

    Args:
        name: one of `list_models()`, or `timm:NAME` for two of timm's backbones.
        num_classes: the number of logits per pixel.
        reference_size: the (height, width) on which the position bias is defined, normally the training crop.
        drop_path: the rate of stochastic depth in the last block. It rises linearly from zero in the first.
        token_dropout: the share of a dino encoder's channels that each training sample loses.
        variant: the fields of `Variant`, such as `fusion="sparse"`.
    """
    record, chosen = find_record(name), Variant(**variant)
    record.check_variant(chosen)
    if num_classes < 1:
        raise InputError(f"num_classes is {num_classes}. A model needs at least one class.")
    height, width = reference_size
    options = BuildOptions(
        num_classes=num_classes,
        reference_size=(height, width),
        variant=chosen,
        drop_path=drop_path,
        token_dropout=token_dropout,
    )
    return record.build(options)
