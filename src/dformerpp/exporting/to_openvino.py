"""OpenVINO, in fp32 or with the encoder's linear layers in int8."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dformerpp.data.frames import Frame
from dformerpp.exporting.to_onnx import write_onnx
from dformerpp.extras import library
from dformerpp.inference.runtimes.exported import export_inputs, tensors_by_name
from dformerpp.models.sizes import DINO_MODELS
from dformerpp.weights.exports import ENCODER_INPUTS, FEATURES, OPENVINO_SECTION, SEAL, Interface, metadata, seal
from dformerpp.weights.format import Weights

# Narrower layers gain nothing, and the first ones lose most.
NARROWEST_QUANTISED = 96
# DINOv2 has a few very large channels, which smoothing moves into the weights. Elsewhere it only adds passes.
SMOOTHING, NO_SMOOTHING = 0.6, -1


def write_openvino(weights: Weights, interface: Interface, path: Path, calibration: Sequence[Frame]) -> None:
    ov, onnx_file = library("openvino"), path.with_suffix(".onnx")
    nncf = library("nncf") if interface.precision == "int8" else None
    write_onnx(weights, interface, onnx_file, free_batch=False)
    model = ov.Core().read_model(onnx_file)
    if nncf:
        kept = {operation.get_friendly_name() for operation in model.get_ops()} - _encoders_linear_layers(model)
        smoothing = SMOOTHING if weights.config.model in DINO_MODELS else NO_SMOOTHING
        model = nncf.quantize(
            model,
            nncf.Dataset([export_inputs(frame, weights.config, interface) for frame in calibration]),
            subset_size=len(calibration),
            model_type=nncf.ModelType.TRANSFORMER,
            ignored_scope=nncf.IgnoredScope(names=sorted(kept), validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=smoothing)
            ),
        )
    ov.save_model(model, path, compress_to_fp16=False)  # once without the metadata, which holds its checksum
    for name, text in (metadata(weights, interface) | {SEAL: seal(path.with_suffix(".bin").read_bytes())}).items():
        model.set_rt_info(text, [OPENVINO_SECTION, name])
    ov.save_model(model, path, compress_to_fp16=False)
    onnx_file.unlink()


def _encoders_linear_layers(model: Any) -> set[str]:
    """Products of a frame's tokens with weights. Attention's products and the head stay as they are."""
    tensors, layers = tensors_by_name(model), set[str]()
    of_frame = {tensors[name].get_node().get_friendly_name() for name in ENCODER_INPUTS}
    in_encoder, waiting = set(), [port.get_node() for name, port in tensors.items() if name.startswith(FEATURES)]
    while waiting:
        if (node := waiting.pop()).get_friendly_name() not in in_encoder:
            in_encoder.add(node.get_friendly_name())
            waiting += [source.get_node() for source in node.input_values()]
    for node in model.get_ordered_ops():
        name, sources = node.get_friendly_name(), [each.get_node().get_friendly_name() for each in node.input_values()]
        if of_frame.intersection(sources):
            of_frame.add(name)
        if (
            node.get_type_name() == "MatMul"
            and name in in_encoder
            and sources[0] in of_frame
            and sources[1] not in of_frame
        ):
            layers |= {name} if min(node.get_input_shape(1)) >= NARROWEST_QUANTISED else set()
    return layers
