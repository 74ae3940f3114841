"""OpenVINO, in fp32 or with the encoder's linear layers in int8."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dformerpp.console import quiet_loggers
from dformerpp.data.frames import Frame
from dformerpp.exporting.to_onnx import write_onnx
from dformerpp.extras import library
from dformerpp.inference.runtimes.exported import export_inputs
from dformerpp.inference.runtimes.openvino_runtime import present, tensors_by_name, upstream_nodes
from dformerpp.models.registry import find_record
from dformerpp.weights.exports import (
    CHECKSUM_ENTRY,
    ENCODER_INPUTS,
    FEATURES,
    OPENVINO_SECTION,
    Interface,
    checksum_text,
    metadata,
)
from dformerpp.weights.format import Weights

# Narrower layers gain nothing, and the first ones lose most.
NARROWEST_QUANTISED = 96
NO_SMOOTHING = -1  # as NNCF spells it


def write_openvino(weights: Weights, interface: Interface, path: Path, calibration: Sequence[Frame]) -> None:
    ov, onnx_file = library("openvino"), path.with_suffix(".onnx")
    if interface.precision == "int8":
        library("nncf")  # better to miss it now than after the conversion
    write_onnx(weights, interface, onnx_file, free_batch=False)
    model = ov.Core().read_model(onnx_file)
    if interface.precision == "int8":
        model = _quantised(model, weights, interface, calibration)
    ov.save_model(model, path, compress_to_fp16=False)  # once without the metadata, which holds its checksum
    for name, text in (
        metadata(weights, interface) | {CHECKSUM_ENTRY: checksum_text(path.with_suffix(".bin").read_bytes())}
    ).items():
        model.set_rt_info(text, [OPENVINO_SECTION, name])
    ov.save_model(model, path, compress_to_fp16=False)
    onnx_file.unlink()


def _quantised(model: Any, weights: Weights, interface: Interface, calibration: Sequence[Frame]) -> Any:
    nncf = library("nncf")
    kept = {operation.get_friendly_name() for operation in model.get_ops()} - _encoders_linear_layers(model)
    smoothing = find_record(weights.config.model).int8_smoothing or NO_SMOOTHING
    with quiet_loggers("nncf"):  # after its import, which sets that logger's level
        return nncf.quantize(
            model,
            nncf.Dataset([export_inputs(frame, weights.config, interface) for frame in calibration]),
            subset_size=len(calibration),
            model_type=nncf.ModelType.TRANSFORMER,
            ignored_scope=nncf.IgnoredScope(names=sorted(kept), validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=smoothing)
            ),
        )


def _encoders_linear_layers(model: Any) -> set[str]:
    """Products of a frame's tokens with weights. Attention's products and the head stay as they are."""
    tensors = tensors_by_name(model)
    features = (port.get_node() for name, port in tensors.items() if name.startswith(FEATURES))
    in_encoder = {node.get_friendly_name() for node in upstream_nodes(features)}
    from_frame = {tensors[name].get_node().get_friendly_name() for name in present(ENCODER_INPUTS, model)}
    layers = set()
    for node in model.get_ordered_ops():
        name = node.get_friendly_name()
        sources_from_frame = [each.get_node().get_friendly_name() in from_frame for each in node.input_values()]
        if any(sources_from_frame):
            from_frame.add(name)
        is_linear_layer = node.get_type_name() == "MatMul" and sources_from_frame == [True, False]
        if is_linear_layer and name in in_encoder and min(node.get_input_shape(1)) >= NARROWEST_QUANTISED:
            layers.add(name)
    return layers
