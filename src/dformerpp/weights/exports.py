"""What an exported model says about itself, read without its runtime."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn
from xml.etree import ElementTree

from dformerpp.errors import InputError
from dformerpp.models.preprocessing import DepthKind
from dformerpp.protobuf import read_fields
from dformerpp.schema import Schema, SizeField
from dformerpp.weights.format import CONFIG, FORMAT_VERSION, FRAMES, Config, Provenance, Weights, check_version

INTERFACE = "export.json"
SUFFIXES = {"onnx": ".onnx", "openvino": ".xml", "coreml": ".mlpackage", "tensorrt": ".engine"}
RUNNABLE = (".onnx", ".xml")
OPENVINO_SECTION = "dformerpp"
ONNX_METADATA, ONNX_KEY, ONNX_VALUE = 14, 1, 2
# The tensors between which the encoder lies, so that it can have a precision of its own.
ENCODER_INPUTS, FEATURES = ("normalised_rgb", "encoded_depth"), "features_"


class Interface(Schema):
    size: SizeField
    depth_kind: DepthKind
    precision: Literal["fp32", "fp16", "int8"]
    rgb: str = "(batch, height, width, 3) from 0 to 255, in RGB order"
    depth: str = "float32 (batch, height, width): metres if metric, with 0 in holes; else 0 to 255. NaN is a hole"
    labels: str = "int32 (batch, height, width): the values of the classes"
    logits: str = "float32 (batch, classes, rows, columns), in the order of those values, before a bilinear resize"


@dataclass(frozen=True, kw_only=True)
class ExportedWeights(Weights):
    path: Path
    interface: Interface

    def load_into(self, *_: object, **__: object) -> NoReturn:
        raise InputError(f"{self.source} is an export, which only predicts. Use the weights that it was made from.")


def metadata(weights: Weights, interface: Interface) -> dict[str, str]:
    config = weights.config.model_copy(update={"format_version": FORMAT_VERSION, "encoder": None})
    parts = {CONFIG: config, INTERFACE: interface, FRAMES: weights.provenance}
    return {name: part.model_dump_json() for name, part in parts.items()}


def read_export(path: Path) -> ExportedWeights:
    if path.suffix not in RUNNABLE:
        raise InputError(f"{path} is for another runtime. dformerpp predicts with ONNX and OpenVINO exports only.")
    try:
        texts = _onnx_metadata(path) if path.suffix == ".onnx" else _openvino_metadata(path)
        config, interface, frames = (dict(json.loads(texts[name])) for name in (CONFIG, INTERFACE, FRAMES))
    except (LookupError, ValueError, TypeError, AttributeError, EOFError, ElementTree.ParseError):
        raise InputError(f"{path} is cut short, or was not written by `dformerpp export`. Export it again.") from None
    check_version(config, FORMAT_VERSION, path)
    described, provenance = Config.parse(config, path), Provenance.parse(frames, path)
    return ExportedWeights(str(path), described, {}, provenance, path=path, interface=Interface.parse(interface, path))


def _onnx_metadata(path: Path) -> Mapping[str, bytes]:
    entries = map(read_fields, read_fields(path.read_bytes())[ONNX_METADATA])
    return {entry[ONNX_KEY][0].decode(): entry[ONNX_VALUE][0] for entry in entries if entry[ONNX_VALUE]}


def _openvino_metadata(path: Path) -> Mapping[str, bytes]:
    entries = ElementTree.parse(path).findall(f"rt_info/{OPENVINO_SECTION}/*")
    return {entry.get("name", entry.tag): entry.attrib["value"].encode() for entry in entries}
