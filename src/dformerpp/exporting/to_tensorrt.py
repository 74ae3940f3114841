"""A TensorRT engine, built from the ONNX graph for the GPU at hand."""

from pathlib import Path

import numpy as np
import torch

from dformerpp.errors import InputError, listing
from dformerpp.exporting.to_onnx import write_onnx
from dformerpp.extras import library
from dformerpp.files import write_text
from dformerpp.weights.exports import Interface, metadata
from dformerpp.weights.format import Weights


def write_tensorrt(weights: Weights, interface: Interface, path: Path) -> None:
    trt, onnx_file = library("tensorrt"), path.with_suffix(".onnx")
    if not torch.cuda.is_available():
        raise InputError(
            "An engine is built on the GPU that will run it, and there is none. Export ONNX, to build there."
        )
    write_onnx(weights, interface, onnx_file, free_batch=False)
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    # Strongly typed, so that what the graph keeps in fp32 stays so.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
    if not parser.parse(onnx_file.read_bytes()):
        errors = listing((parser.get_error(number) for number in range(parser.num_errors)), 2)
        raise InputError(f"TensorRT {trt.__version__} does not take this graph: {errors}. Upgrade TensorRT.")
    config.clear_flag(trt.BuilderFlag.TF32)
    if (engine := builder.build_serialized_network(network, config)) is None:
        raise InputError("TensorRT could not build the engine, for the reason above. Try a smaller --size.")
    path.write_bytes(engine)
    members = ", ".join(f'"{name}": {text}' for name, text in metadata(weights, interface).items())
    write_text(path.with_name(f"{path.name}.json"), f"{{{members}}}\n")  # an engine has no place for metadata
    onnx_file.unlink()


def run_tensorrt(path: Path, inputs: dict[str, np.ndarray]) -> np.ndarray:
    trt = library("tensorrt")
    runtime = trt.Runtime(trt.Logger(trt.Logger.ERROR))
    engine = runtime.deserialize_cuda_engine(path.read_bytes())
    context, tensors = engine.create_execution_context(), {name: torch.tensor(a).cuda() for name, a in inputs.items()}
    for name, dtype in ("labels", torch.int32), ("logits", torch.float32):
        tensors[name] = torch.empty(tuple(engine.get_tensor_shape(name)), dtype=dtype, device="cuda")
    for name, tensor in tensors.items():
        context.set_tensor_address(name, tensor.data_ptr())
    context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    return tensors["logits"].cpu().numpy()
