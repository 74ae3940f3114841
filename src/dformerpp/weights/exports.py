"""What an exported model says about itself, read without its runtime."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from dformerpp.data.readers.depth import DepthStorage
from dformerpp.descriptions.preprocessing import DepthKind
from dformerpp.errors import InputError
from dformerpp.protobuf import read_fields
from dformerpp.schema import Schema, SizeField, parse_json
from dformerpp.weights.config import CONFIG, FORMAT_VERSION, FRAMES, Config, Provenance, WeightsInfo, check_version

INTERFACE, CHECKSUM_ENTRY = "export.json", "checksum.json"
SUFFIXES = {"onnx": ".onnx", "openvino": ".xml", "coreml": ".mlpackage", "tensorrt": ".engine"}
RUNNABLE = (".onnx", ".xml")
OPENVINO_SECTION = "dformerpp"
ONNX_GRAPH, ONNX_METADATA, ONNX_KEY, ONNX_VALUE = 7, 14, 1, 2
# The frame at the weights' working size, in a graph that scales it.
SCALED_INPUTS = ("scaled_rgb", "scaled_depth")
# The tensors between which the encoder lies, so that it can have a precision of its own.
ENCODER_INPUTS, FEATURES = ("normalised_rgb", "encoded_depth"), "features_"


class Interface(Schema):
    size: SizeField
    scaled_to: SizeField | None = None
    """The weights' working size, where the graph scales its input to that."""
    depth_kind: DepthKind
    precision: Literal["fp32", "fp16", "int8"]
    rgb: str = "(batch, height, width, 3) from 0 to 255, in RGB order"
    depth: str = "float32 (batch, height, width): metres if metric, with 0 in holes; else 0 to 255. NaN is a hole"
    labels: str = "int32 (batch, height, width): the values of the classes"
    logits: str = "float32 (batch, classes, rows, columns), in the order of those values, before a bilinear resize"

    @property
    def working_size(self) -> tuple[int, int]:
        return self.scaled_to or self.size


@dataclass(frozen=True)
class ExportedWeights(WeightsInfo):
    path: Path
    interface: Interface


def metadata(weights: WeightsInfo, interface: Interface) -> dict[str, str]:
    config = weights.config.model_copy(update={"format_version": FORMAT_VERSION, "encoder": None})
    parts = {CONFIG: config, INTERFACE: interface, FRAMES: weights.provenance}
    return {name: part.model_dump_json() for name, part in parts.items()}


def checksum_text(content: bytes) -> str:
    """The length and checksum of the part of an export that holds its tensors."""
    return json.dumps({"bytes": len(content), "crc32": zlib.crc32(content)})


def read_export(path: Path) -> ExportedWeights:
    if path.suffix not in RUNNABLE:
        raise InputError(f"{path} is for another runtime. dformerpp predicts with ONNX and OpenVINO exports only.")
    try:
        texts, tensors = _read_onnx(path) if path.suffix == ".onnx" else _read_openvino(path)
        config, interface, frames = (dict(parse_json(texts[name])) for name in (CONFIG, INTERFACE, FRAMES))
        recorded = dict(parse_json(texts.get(CHECKSUM_ENTRY, b"{}")))
    except (LookupError, ValueError, TypeError, AttributeError, EOFError, ElementTree.ParseError):
        raise InputError(f"{path} is cut short, or was not written by `dformerpp export`. Export it again.") from None
    check_version(config, FORMAT_VERSION, path)
    # Another length is no damage: a tool has optimised the graph and kept its metadata.
    if recorded.get("bytes") == len(tensors) and recorded.get("crc32") != zlib.crc32(tensors):
        raise InputError(f"The tensors of {path} are damaged: their checksum is wrong. Copy or export it again.")
    described, parsed = Config.parse(config, path), Interface.parse(interface, path)
    if parsed.depth_kind != described.usual_depth_kind:
        # It was exported for other depth than the weights record, or by a release whose weights recorded none.
        storage = None if parsed.depth_kind == "metric" else DepthStorage(unit=parsed.depth_kind)
        described = described.model_copy(update={"depth_storage": storage})
    return ExportedWeights(str(path), described, path, parsed, provenance=Provenance.parse(frames, path))


def _read_onnx(path: Path) -> tuple[Mapping[str, bytes], bytes]:
    """The metadata, and the bytes that hold the tensors."""
    fields = read_fields(path.read_bytes())
    entries = map(read_fields, fields[ONNX_METADATA])
    texts = {entry[ONNX_KEY][0].decode(): entry[ONNX_VALUE][0] for entry in entries if entry[ONNX_VALUE]}
    return texts, b"".join(fields[ONNX_GRAPH])


def _read_openvino(path: Path) -> tuple[Mapping[str, bytes], bytes]:
    entries, tensors = ElementTree.parse(path).findall(f"rt_info/{OPENVINO_SECTION}/*"), path.with_suffix(".bin")
    texts = {entry.get("name", entry.tag): entry.attrib["value"].encode() for entry in entries}
    return texts, tensors.read_bytes() if tensors.is_file() else b""
