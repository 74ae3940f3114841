"""Our weights folder: model.safetensors, config.json and, after training, frames.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from dformerpp.data.depth import DepthStorage, kind_of
from dformerpp.data.labels import Classes
from dformerpp.devices import own_random_numbers
from dformerpp.errors import InputError, listing
from dformerpp.files import replacing, write_text
from dformerpp.models import Preprocessing, SegmentationModel, Variant, create_model
from dformerpp.models.preprocessing import DepthKind
from dformerpp.schema import Schema, SizeField, read_json
from dformerpp.weights.checksums import pack_tensors, read_tensors
from dformerpp.weights.encoders import PretrainedEncoder

FORMAT_VERSION = 3
"""Format 1 has no `variant`. Formats 1 and 2 have no `depth_storage`, `frame_size` or fingerprints of pixels."""
CONFIG, TENSORS, FRAMES = "config.json", "model.safetensors", "frames.json"


class Config(Schema):
    """All that is needed to use a set of tensors."""

    format_version: int = FORMAT_VERSION
    model: str
    reference_size: SizeField
    size: SizeField | None = None
    """The working size. None stands for each frame's own."""
    preprocessing: Preprocessing
    labels: Classes | None
    """None for a pretrained encoder, which has no head."""
    encoder: PretrainedEncoder | None = None
    """Where the encoder's tensors come from, if they are not among these."""
    variant: Variant = Variant()
    depth_storage: DepthStorage | None = None
    frame_size: tuple[PositiveInt, PositiveInt] | None = None
    """Both of the frames that were trained on, where that is known."""

    @property
    def usual_depth(self) -> DepthStorage | None:
        """How these weights read depth whose unit is not given. Earlier formats record it only for `raw` data."""
        return self.depth_storage or (DepthStorage(unit="raw") if self.preprocessing.raw else None)

    @property
    def usual_depth_kind(self) -> DepthKind:
        return kind_of(self.usual_depth.unit) if self.usual_depth else "metric"

    def create_model(self, drop_path: float = 0.0) -> SegmentationModel:
        classes = len(self.labels.names) if self.labels else 1
        model = create_model(
            self.model, classes, reference_size=self.reference_size, drop_path=drop_path, **self.variant.changes()
        )
        if self.encoder:
            model.encoder.load_state_dict(self.encoder.load())
        return model

    def save(self, folder: Path) -> None:
        current = self.model_copy(update={"format_version": FORMAT_VERSION})
        write_text(folder / CONFIG, current.model_dump_json(indent=2) + "\n")

    def own_tensors(self, model: nn.Module) -> dict[str, Tensor]:
        """The part of a model's state that is stored."""
        state = model.state_dict()
        return {key: value for key, value in state.items() if not (self.encoder and key.startswith("encoder."))}


class Provenance(Schema):
    """Which frames shaped the weights, by fingerprint, so that `evaluate` can tell when it scores one."""

    trained: tuple[str, ...] = ()
    validated: tuple[str, ...] = ()
    """Those two are of the colour files, and the next two of their pixels."""
    trained_pixels: tuple[str, ...] = ()
    validated_pixels: tuple[str, ...] = ()
    look_alikes: tuple[str, ...] = ()
    """The validation and test frames that show the scene of a training frame."""

    @property
    def any_trained(self) -> set[str]:
        return {*self.trained, *self.trained_pixels}

    @property
    def any_validated(self) -> set[str]:
        return {*self.validated, *self.validated_pixels}


@dataclass(frozen=True)
class Weights:
    source: str
    config: Config
    tensors: Mapping[str, Tensor]
    provenance: Provenance = field(default_factory=Provenance)

    def require_classes(self) -> Classes:
        if self.config.labels is None:
            raise InputError(
                f"{self.source} is a pretrained encoder without a segmentation head. "
                "Fine-tune it first: give it to `train` as --init."
            )
        return self.config.labels

    def create_model(self) -> SegmentationModel:
        """The model with these weights. The caller's random numbers are left as they were."""
        with own_random_numbers():
            model = self.config.create_model()
        self.load_into(model)
        return model

    def load_into(self, model: nn.Module, fresh: tuple[str, ...] = ()) -> None:
        """Loads strictly, but for the parts whose names start with one of `fresh`."""
        if self.config.labels is None:
            fresh = (*fresh, "head.")
        wanted = {
            key: value.shape for key, value in self.config.own_tensors(model).items() if not key.startswith(fresh)
        }
        tensors = {key: value for key, value in self.tensors.items() if not key.startswith(fresh)}
        faults = {
            "missing": sorted(wanted.keys() - tensors.keys()),
            "unexpected": sorted(tensors.keys() - wanted.keys()),
            "of another shape": [key for key in wanted if key in tensors and tensors[key].shape != wanted[key]],
            "not finite": [key for key, value in tensors.items() if not value.sum(dtype=torch.float32).isfinite()],
        }
        if found := [f"{fault}: {listing(keys, 3)}" for fault, keys in faults.items() if keys]:
            raise InputError(
                f"{self.source} does not hold whole {self.config.model} weights. Tensors {'; '.join(found)}. "
                "Use the file as it was saved, for this architecture."
            )
        model.load_state_dict(tensors, strict=False)

    def save(self, folder: Path) -> None:
        with replacing(folder / TENSORS) as file:
            file.write(pack_tensors(self.tensors))
        if self.provenance.trained:
            write_text(folder / FRAMES, self.provenance.model_dump_json())
        self.config.save(folder)  # last: it marks the folder whole


def check_version(stored: Mapping[str, Any], newest: int, path: Path) -> None:
    version = stored.get("format_version")
    if not isinstance(version, int):
        raise InputError(f"{path} has no format_version, so dformerpp did not write it. Check the path.")
    if version > newest:
        raise InputError(f"{path} has format {version}, and this release reads up to {newest}. Upgrade dformerpp.")


def read_folder(folder: Path) -> Weights:
    stored = _read_json(folder / CONFIG)
    check_version(stored, FORMAT_VERSION, folder / CONFIG)
    config = Config.parse(stored, folder / CONFIG)
    try:
        tensors = read_tensors(folder / TENSORS)
    except (FileNotFoundError, ValueError):
        raise InputError(f"{folder / TENSORS} is missing, cut short or damaged. Copy it again.") from None
    frames = _read_json(folder / FRAMES) if (folder / FRAMES).exists() else {}
    return Weights(str(folder), config, tensors, Provenance.parse(frames, folder / FRAMES))


def _read_json(path: Path) -> dict[str, Any]:
    if not isinstance(stored := read_json(path), dict):
        raise InputError(f"{path} is cut short or damaged. Copy it again.")
    return stored
