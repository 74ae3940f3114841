"""Core ML."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dformerpp.exporting.graph import WholeModel, example_inputs
from dformerpp.exporting.scaling import FrameScaling
from dformerpp.exporting.to_onnx import OUTPUTS
from dformerpp.extras import library
from dformerpp.weights.exports import Interface, metadata
from dformerpp.weights.format import Weights

IN_ENCODER = "encoder"
# A larger constant stays a computation. The expanded position bias would take hundreds of megabytes.
LARGEST_FOLDED_CONSTANT = 200_000
# Operations that the converter lacks, in terms of ones that it has.
REWRITES: dict[Any, Any] = {
    torch.ops.aten.alias.default: lambda tensor: tensor.clone(),
    torch.ops.aten.addcmul.default: lambda start, first, second: start + first * second,
    torch.ops.aten.new_ones.default: lambda like, size, **_: torch.ones(size, dtype=like.dtype),
    torch.ops.aten.where.ScalarOther: lambda mask, tensor, other: torch.where(mask, tensor, torch.full((), other)),
}


class _TwoOutputs(WholeModel):
    def __init__(self, weights: Weights, interface: Interface) -> None:
        super().__init__(weights, interface)
        self.scaling = FrameScaling(interface) if interface.scaled_to else None

    def forward(self, rgb: Tensor, depth: Tensor) -> tuple[Tensor, ...]:
        if self.scaling:
            rgb, depth = self.scaling(rgb, depth)
        return super().forward(rgb, depth)[: len(OUTPUTS)]


def write_coreml(weights: Weights, interface: Interface, path: Path) -> None:
    ct, whole = library("coremltools"), _TwoOutputs(weights, interface)
    example = example_inputs(1, interface.size, torch.float32)  # Core ML has no uint8 arrays
    program = torch.export.export(whole, example).run_decompositions(REWRITES)
    for node in program.graph.nodes:  # the converter keeps this text with each operation that it makes of the node
        modules = [name for name, _ in node.meta.get("nn_module_stack", {}).values()]
        node.meta["stack_trace"] = IN_ENCODER if any(".encoder" in name for name in modules) else "outside"

    def is_in_encoder(operation: Any) -> bool:
        return any(IN_ENCODER in texts for texts in operation.scopes.values())

    passes = ct.PassPipeline()
    passes.set_options("common::const_elimination", {"skip_const_by_size": str(LARGEST_FOLDED_CONSTANT)})
    halves = ct.transform.FP16ComputePrecision(is_in_encoder)
    model = ct.convert(
        program,
        outputs=[ct.TensorType(name) for name in OUTPUTS],
        compute_precision=halves if interface.precision == "fp16" else ct.precision.FLOAT32,
        minimum_deployment_target=ct.target.iOS17,
        pass_pipeline=passes,
        skip_model_load=True,
    )
    model.user_defined_metadata.update(metadata(weights, interface))
    model.save(str(path))


def run_coreml(path: Path, inputs: dict[str, np.ndarray]) -> np.ndarray:
    model = library("coremltools").models.MLModel(str(path))
    return np.asarray(model.predict({name: array.astype(np.float32) for name, array in inputs.items()})["logits"])
