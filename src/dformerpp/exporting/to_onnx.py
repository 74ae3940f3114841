"""ONNX, which the OpenVINO and TensorRT exports also pass through."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dformerpp.exporting.graph import WholeModel, example_inputs
from dformerpp.exporting.scaling import FrameScaling
from dformerpp.extras import library
from dformerpp.files import replacing
from dformerpp.weights.exports import (
    CHECKSUM_ENTRY,
    ENCODER_INPUTS,
    FEATURES,
    SCALED_INPUTS,
    Interface,
    checksum_text,
    metadata,
)
from dformerpp.weights.format import Weights

OPSET = 18
INPUTS, OUTPUTS = ("rgb", "depth"), ("labels", "logits")


def write_onnx(weights: Weights, interface: Interface, path: Path, *, free_batch: bool = True) -> None:
    library("onnxscript")
    onnx, whole = library("onnx"), WholeModel(weights, interface, autocast=interface.precision == "fp16")
    features = [f"{FEATURES}{number}" for number in range(whole.model.feature_count)]
    batch = 2 if free_batch else 1  # tracing would take a batch of one for a constant
    inputs = SCALED_INPUTS if interface.scaled_to else INPUTS
    model = _converted(whole, whole.example(batch), inputs, [*OUTPUTS, *ENCODER_INPUTS, *features])
    del model.graph.output[len(OUTPUTS) :]  # the others were outputs only so that they would get their names
    if interface.scaled_to:
        # Converted apart, so that the rest reads nothing but the scaled frame and can be run without this part.
        example = example_inputs(batch, interface.size, torch.uint8)
        scaling = _converted(FrameScaling(interface).eval(), example, INPUTS, SCALED_INPUTS)
        scaling = onnx.compose.add_prefix(scaling, "scaling_", rename_inputs=False, rename_outputs=False)
        _prepend(scaling.graph, model.graph)
    onnx.helper.set_model_props(
        model, metadata(weights, interface) | {CHECKSUM_ENTRY: checksum_text(model.graph.SerializeToString())}
    )
    with replacing(path) as file:
        file.write(model.SerializeToString())


def _converted(module: nn.Module, example: tuple[Tensor, Tensor], inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    batch = {0: torch.export.Dim("batch", min=1)} if len(example[0]) > 1 else None
    program = torch.onnx.export(
        module,
        example,
        input_names=inputs,
        output_names=outputs,
        dynamic_shapes=(batch, batch),
        opset_version=OPSET,
        dynamo=True,
        optimize=False,
        verbose=False,
    )
    assert program is not None
    _simplify(program.model)
    # Each node's stack trace would add megabytes, and tell where the user's files lie.
    graph = program.model.graph
    nodes = list(graph.all_nodes())
    parts: list[Any] = [graph, *nodes, *(value for node in nodes for value in node.outputs)]
    for part in parts:
        part.metadata_props.clear()
    return program.model_proto


def _prepend(first: Any, graph: Any) -> None:
    """`first`, whose outputs have the names of the graph's inputs, becomes its start."""
    nodes = [*first.node, *graph.node]
    graph.value_info.extend([*first.value_info, *graph.input])
    graph.initializer.extend(first.initializer)
    del graph.input[:], graph.node[:]
    graph.input.extend(first.input)
    graph.node.extend(nodes)


def _simplify(model: Any) -> None:
    """The exporter's own optimiser, less the rewriting of patterns, which takes minutes and which runtimes repeat."""
    library("onnxscript").optimizer.fold_constants(model)  # also turns sequences, which TensorRT lacks, into tensors
    passes = library("onnx_ir.passes.common")
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.NameFixPass()(model)
