"""What weights say about themselves, whether they are a folder or an export."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from dformerpp.data.readers.depth import DepthStorage, kind_of
from dformerpp.data.readers.labels import Classes
from dformerpp.descriptions.preprocessing import DepthKind, Preprocessing
from dformerpp.descriptions.pretrained import PretrainedEncoder
from dformerpp.descriptions.variant import Variant
from dformerpp.errors import InputError
from dformerpp.files import write_text
from dformerpp.schema import Schema, SizeField
from dformerpp.threads import Item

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
    """These two describe the frames that were trained on, where that is known."""

    @property
    def usual_depth(self) -> DepthStorage | None:
        """How these weights read depth whose unit is not given. Earlier formats record it only for `raw` data."""
        return self.depth_storage or (DepthStorage(unit="raw") if self.preprocessing.raw else None)

    @property
    def usual_depth_kind(self) -> DepthKind:
        return kind_of(self.usual_depth.unit) if self.usual_depth else "metric"

    def save(self, folder: Path) -> None:
        current = self.model_copy(update={"format_version": FORMAT_VERSION})
        write_text(folder / CONFIG, current.model_dump_json(indent=2) + "\n")

    def stored_part(self, state: Mapping[str, Item]) -> dict[str, Item]:
        """A model's state dict, less a public encoder's tensors."""
        return {key: value for key, value in state.items() if not (self.encoder and key.startswith("encoder."))}


class Provenance(Schema):
    """Which frames shaped the weights, by fingerprint, so that `evaluate` can tell when it scores one."""

    trained: tuple[str, ...] = ()
    validated: tuple[str, ...] = ()
    """Hashes of the colour files."""
    trained_pixels: tuple[str, ...] = ()
    validated_pixels: tuple[str, ...] = ()
    """Hashes of the same frames' pixels."""
    look_alikes: tuple[str, ...] = ()
    """The validation and test frames that show the scene of a training frame."""

    @property
    def any_trained(self) -> set[str]:
        return {*self.trained, *self.trained_pixels}

    @property
    def any_validated(self) -> set[str]:
        return {*self.validated, *self.validated_pixels}


@dataclass(frozen=True)
class WeightsInfo:
    source: str
    """What to call them in a message."""
    config: Config
    provenance: Provenance = field(default_factory=Provenance, kw_only=True)

    def require_classes(self) -> Classes:
        if self.config.labels is None:
            raise InputError(
                f"{self.source} is a pretrained encoder without a segmentation head. "
                "Fine-tune it first: give it to `train` as --init."
            )
        return self.config.labels

    def has_other_classes(self, classes: Classes | None) -> bool:
        """Whether they have classes, and not just `classes`."""
        return bool(classes and self.config.labels and self.config.labels.difference(classes))


def check_version(stored: Mapping[str, Any], newest: int, path: Path) -> None:
    version = stored.get("format_version")
    if not isinstance(version, int):
        raise InputError(f"{path} has no format_version, so dformerpp did not write it. Check the path.")
    if version > newest:
        raise InputError(f"{path} has format {version}, and this release reads up to {newest}. Upgrade dformerpp.")
