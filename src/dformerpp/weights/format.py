"""Our weights folder: model.safetensors, config.json and, after training, frames.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dformerpp.devices import own_random_numbers
from dformerpp.errors import InputError, listing
from dformerpp.files import replacing, write_text
from dformerpp.models import SegmentationModel, create_model
from dformerpp.schema import read_json
from dformerpp.weights.checksums import pack_tensors, read_tensors
from dformerpp.weights.config import (
    CONFIG,
    FORMAT_VERSION,
    FRAMES,
    TENSORS,
    Config,
    Provenance,
    WeightsInfo,
    check_version,
)
from dformerpp.weights.encoders import load_encoder


def build_model(config: Config, drop_path: float = 0.0, token_dropout: float = 0.0) -> SegmentationModel:
    """The model that `config` describes, with its public encoder if it names one, and otherwise random."""
    model = create_model(
        config.model,
        len(config.labels.names) if config.labels else 1,
        reference_size=config.reference_size,
        drop_path=drop_path,
        token_dropout=token_dropout,
        **config.variant.changes(),
    )
    if config.encoder:
        model.encoder.load_state_dict(load_encoder(config.encoder))
    return model


@dataclass(frozen=True)
class Weights(WeightsInfo):
    tensors: Mapping[str, Tensor]

    def create_model(self) -> SegmentationModel:
        """The model with these weights. The caller's random numbers are left as they were."""
        with own_random_numbers():
            model = build_model(self.config)
        self.load_into(model)
        return model

    def load_into(self, model: nn.Module, fresh: tuple[str, ...] = ()) -> None:
        """Loads strictly, but for the parts whose names start with one of `fresh`."""
        if self.config.labels is None:
            fresh = (*fresh, "head.")
        stored = self.config.stored_part(model.state_dict())
        wanted = {key: value.shape for key, value in stored.items() if not key.startswith(fresh)}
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


def read_folder(folder: Path) -> Weights:
    stored = _read_json(folder / CONFIG)
    check_version(stored, FORMAT_VERSION, folder / CONFIG)
    config = Config.parse(stored, folder / CONFIG)
    try:
        tensors = read_tensors(folder / TENSORS)
    except (FileNotFoundError, ValueError):
        raise InputError(f"{folder / TENSORS} is missing, cut short or damaged. Copy it again.") from None
    frames = _read_json(folder / FRAMES) if (folder / FRAMES).exists() else {}
    return Weights(str(folder), config, tensors, provenance=Provenance.parse(frames, folder / FRAMES))


def _read_json(path: Path) -> dict[str, Any]:
    if not isinstance(stored := read_json(path), dict):
        raise InputError(f"{path} is cut short or damaged. Copy it again.")
    return stored
