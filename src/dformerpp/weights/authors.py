"""Importing the authors' checkpoint files, which record neither their architecture nor their preprocessing."""

import argparse
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dformerpp.claims import claimed_empty
from dformerpp.console import log
from dformerpp.data.datasets.description import read_description
from dformerpp.data.readers.images import existing_file
from dformerpp.errors import InputError
from dformerpp.files import StrPath
from dformerpp.models.record import StageSizes
from dformerpp.models.registry import registered_records
from dformerpp.schema import format_size
from dformerpp.weights.authors_keys import our_key, our_shape
from dformerpp.weights.checksums import verify_archive
from dformerpp.weights.config import Config
from dformerpp.weights.format import Weights

NYU_CLASSES = (  # noqa: SIM905
    "wall,floor,cabinet,bed,chair,sofa,table,door,window,bookshelf,picture,counter,blinds,desk,shelves,curtain,"
    "dresser,pillow,mirror,floor mat,clothes,ceiling,books,refridgerator,television,paper,towel,shower curtain,"
    "box,whiteboard,person,night stand,toilet,sink,lamp,bathtub,bag,otherstructure,otherfurniture,otherprop"
).split(",")
SUN_SPELLINGS = {"refridgerator": "fridge", "television": "tv"}
SUN_CLASSES = [SUN_SPELLINGS.get(name, name.replace(" ", "_")) for name in NYU_CLASSES[:37]]

# By the number of classes: what it was trained on, class names, reference size, colour order, depth encoding.
ASSUMPTIONS = {
    40: ("NYU Depth v2", NYU_CLASSES, "480x640", "bgr", "nyu-grey"),
    37: ("SUN RGB-D", SUN_CLASSES, "480x480", "bgr", "sun-grey"),
    0: ("ImageNet pretraining", None, "224x224", "rgb", "linear-grey"),
}
NUMPY_NAMES = (
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)
WRAPPERS = ("state_dict_ema", "state_dict", "model")
# The classifier, and the last depth update, which only pretraining uses.
PRETRAINING_ONLY = r"(head|pred|aux_head)\.|encoder\.stages\.3\.(depth_norm|blocks\.{last}\.depth_update)\."
# Norms that the released DFormer checkpoints hold, and that no layer applies.
NEVER_USED = r"^(module\.)?(backbone\.)?norm[0-3]\."


def import_checkpoint(
    checkpoint: StrPath,
    out: StrPath,
    *,
    classes: StrPath | None = None,
    reference_size: str | tuple[int, int] | None = None,
    channel_order: str | None = None,
    depth_encoding: str | None = None,
) -> Path:
    """Converts one of the authors' checkpoint files to a weights folder, and returns that folder.

    The settings are inferred for NYU Depth v2, SUN RGB-D and pretraining. Any other checkpoint needs all four.

    Args:
        classes: a dataset.yaml. The checkpoint's outputs are its classes, in the order of their values.
        reference_size: the training crop, such as "480x640".
        channel_order: "rgb" or "bgr".
        depth_encoding: how metric depth became 8-bit grey: "nyu-grey", "sun-grey" or "linear-grey".
    """
    given = {
        "classes": read_description(existing_file(classes)).labels() if classes else None,
        "reference_size": reference_size,
        "channel_order": channel_order,
        "depth_encoding": depth_encoding,
    }
    with claimed_empty(Path(out)):
        weights = read_checkpoint(existing_file(checkpoint), {key: value for key, value in given.items() if value})
        weights.create_model()  # refuses a file that is not whole
        weights.save(Path(out))
    return Path(out)


def read_checkpoint(path: Path, given: Mapping[str, Any] | None = None) -> Weights:
    theirs = _unpickle(path)
    if any("downsample_layers." in name for name in theirs):
        theirs = {name: value for name, value in theirs.items() if not re.search(NEVER_USED, name)}
    tensors = {(key := our_key(name)): our_shape(key, value) for name, value in theirs.items()}
    model, sizes = _recognise(tensors, path)
    count = len(tensors.get("head.classifier.weight", ()))
    if not any("decode_head." in name for name in theirs):
        unused = re.compile(PRETRAINING_ONLY.format(last=sizes.blocks[-1] - 1))
        tensors = {key: value for key, value in tensors.items() if not unused.match(key)}
    elif not count:
        raise InputError(f"{path} has a segmentation head but no classifier. Use the file as it was saved.")

    settings = dict(given or {})
    if count in ASSUMPTIONS:
        origin, names, *assumed = ASSUMPTIONS[count]
        labels = {"classes": dict(enumerate(names, 1)), "ignore": [0]} if names else None
        keys = "classes", "reference_size", "channel_order", "depth_encoding"
        settings = dict(zip(keys, [labels, *assumed], strict=True)) | settings
    elif len(settings) < 4:
        raise InputError(
            f"{path} has {count} classes, so it is from neither NYU Depth v2 nor SUN RGB-D, and it does not record "
            "its preprocessing. Convert it with `dformerpp import`, giving --classes, --reference-size, "
            "--channel-order and --depth-encoding."
        )
    depth_stems = (f"encoder.stages.0.depth_embedding.{layer}.weight" for layer in ("conv", "0"))
    colour_only = any(tensors[key].shape[1:2] == (3,) for key in depth_stems if key in tensors)
    values = {
        "model": model,
        "variant": {"inputs": "rgb" if colour_only else "rgbd"},
        "reference_size": settings["reference_size"],
        "labels": settings["classes"],
        "preprocessing": {key: settings[key] for key in ("channel_order", "depth_encoding")},
    }
    config = Config.parse(values, path)
    if config.labels and len(config.labels.names) != count:
        raise InputError(f"{path} has {count} classes, but {len(config.labels.names)} were given. Give all of them.")
    if count in ASSUMPTIONS and len(given or {}) < 4:
        values_note = f", labels 1 to {count}" if count and not given else ""
        log.info(
            f"{path} is the authors' {model} with {count or 'no'} classes, so it is taken to come from {origin}: "
            f"reference size {format_size(config.reference_size)}, {config.preprocessing.channel_order.upper()}, "
            f"{config.preprocessing.depth_encoding} depth{values_note}."
        )
    return Weights(str(path), config, tensors)


class _Skipped:
    """Stands in for the NumPy values that training scripts save beside the tensors, so that none is built."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def _unpickle(path: Path) -> dict[str, Tensor]:
    harmless: list[Any] = [argparse.Namespace]  # timm saves its arguments as one
    harmless += [(_Skipped, name) for name in NUMPY_NAMES]
    try:
        verify_archive(path)
        with torch.serialization.safe_globals(harmless):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is not a checkpoint of plain tensors, and opening it could run code. "
            "If you trust it, load it with PyTorch and save its state dict alone."
        ) from None
    except Exception as error:  # a damaged archive fails in many ways
        raise InputError(f"{path} is cut short, damaged or not a PyTorch checkpoint. Copy it again.") from error
    if isinstance(stored, dict):
        stored = next((stored[key] for key in WRAPPERS if isinstance(stored.get(key), dict)), stored)
        stored = {key: value for key, value in stored.items() if not isinstance(value, _Skipped | int | float | str)}
    if not (isinstance(stored, dict) and stored and all(isinstance(value, Tensor) for value in stored.values())):
        raise InputError(f"{path} holds no state dict, neither bare nor under {' or '.join(WRAPPERS)}. Check the path.")
    return {str(key): value for key, value in stored.items()}


def _recognise(tensors: Mapping[str, Tensor], path: Path) -> tuple[str, StageSizes]:
    stages = [f"encoder.stages.{stage}." for stage in range(4)]
    widths = tuple(len(tensors.get(f"{stage}blocks.0.rgb_norm.weight", ())) for stage in stages)
    blocks = tuple(len({key.split(".")[4] for key in tensors if key.startswith(f"{stage}blocks.")}) for stage in stages)
    sizes = StageSizes(widths, blocks)
    for record in registered_records():
        if record.authors_sizes == sizes:
            return record.name, sizes
    raise InputError(f"{path} is not a DFormer or DFormer++ checkpoint of a known size. Use one of the released sizes.")
