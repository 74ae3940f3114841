"""ONNX, which the OpenVINO and TensorRT exports also pass through."""

from pathlib import Path
from typing import Any

import torch

from dformerpp.exporting.graph import WholeModel
from dformerpp.extras import library
from dformerpp.models.dino import DinoDFormerPP
from dformerpp.weights.exports import ENCODER_INPUTS, FEATURES, Interface, metadata
from dformerpp.weights.format import Weights

OPSET = 18
OUTPUTS = ("labels", "logits")


def write_onnx(weights: Weights, interface: Interface, path: Path, *, free_batch: bool = True) -> None:
    library("onnxscript")
    whole = WholeModel(weights, interface, autocast=interface.precision == "fp16")
    features = [f"{FEATURES}{number}" for number in range(1 if isinstance(whole.model, DinoDFormerPP) else 3)]
    batch = {0: torch.export.Dim("batch", min=1)} if free_batch else None
    program = torch.onnx.export(
        whole,
        whole.example(1 + free_batch),  # tracing would take a batch of one for a constant
        input_names=["rgb", "depth"],
        output_names=[*OUTPUTS, *ENCODER_INPUTS, *features],
        dynamic_shapes=(batch, batch),
        opset_version=OPSET,
        dynamo=True,
        optimize=False,
        verbose=False,
    )
    assert program is not None
    _simplify(program.model)
    graph = program.model.graph
    while len(graph.outputs) > len(OUTPUTS):  # the others were outputs only so that they would get their names
        graph.outputs.pop()
    # Each node's stack trace would add megabytes, and tell where the user's files lie.
    nodes = list(graph.all_nodes())
    parts: list[Any] = [graph, *nodes, *(value for node in nodes for value in node.outputs)]
    for part in parts:
        part.metadata_props.clear()
    program.model.metadata_props.update(metadata(weights, interface))
    program.save(path, external_data=False)


def _simplify(model: Any) -> None:
    """The exporter's own optimiser, less the rewriting of patterns, which takes minutes and which runtimes repeat."""
    library("onnxscript").optimizer.fold_constants(model)  # also turns sequences, which TensorRT lacks, into tensors
    passes = library("onnx_ir.passes.common")
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.NameFixPass()(model)
