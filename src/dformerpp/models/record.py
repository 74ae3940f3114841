"""All that the rest of the package may know about a named model."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from dformerpp.descriptions.preprocessing import DepthEncoding
from dformerpp.descriptions.pretrained import PretrainedEncoder
from dformerpp.descriptions.variant import Variant
from dformerpp.errors import InputError, listing
from dformerpp.models.network import SegmentationModel
from dformerpp.schema import Size


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    num_classes: int
    reference_size: Size
    variant: Variant
    drop_path: float
    token_dropout: float


@dataclass(frozen=True)
class StageSizes:
    """The colour width and the number of blocks of each stage."""

    widths: tuple[int, ...]
    blocks: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class EncoderTeacher:
    """A pretrained encoder as the teacher of `pretrain --objective distill`."""

    name: str
    width: int
    """The student learns the last so many channels of `encode_colour`: those of the last layer."""


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    name: str
    build: Callable[[BuildOptions], SegmentationModel]
    """Gives the model with random weights."""
    variants: frozenset[str] = frozenset({"inputs"})
    """The fields of `Variant` that it lets users change."""
    needs_colour: bool = False
    """Whether `inputs=depth` is impossible."""
    defaults: str | None = None
    """Its section in training/settings/defaults.yaml."""

    depth_encoding: DepthEncoding = "standard"
    needs_own_preprocessing: bool = False
    """Whether it works only on RGB and on that encoding."""

    pretrained_encoder: PretrainedEncoder | None = None
    """What its encoder starts from in every run."""
    teacher: EncoderTeacher | None = None
    load_timm_weights: Callable[[nn.Module], None] | None = None
    """Gives its encoder the weights of `--init timm`."""
    authors_sizes: StageSizes | None = None
    """Only for a model that the authors' code builds too. Their checkpoints are recognised by these."""

    encodes_colour_alone: bool = False
    """Whether its encoder never sees depth, so that `encode_colour` works and its tokens can be cached."""
    has_token_dropout: bool = False
    quicker_in_bf16: bool = False
    """Whether bf16 is its default on hardware that has it."""
    int8_smoothing: float | None = None
    """SmoothQuant's alpha, for an encoder with a few very large channels."""

    def lacks(self, variant: Variant) -> list[str]:
        """What `variant` asks for and this model does not have."""
        lacking = [name for name in variant.changes() if name not in self.variants]
        if self.needs_colour and variant.inputs == "depth":
            lacking.append("inputs=depth")
        return lacking

    def check_variant(self, variant: Variant) -> None:
        if lacking := self.lacks(variant):
            raise InputError(f"{self.name} has no setting {listing(lacking)}. Use a model such as dformerpp-tiny.")
