"""Running an OpenVINO export."""

import re
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dformerpp.device_names import check_precision
from dformerpp.errors import InputError
from dformerpp.extras import library
from dformerpp.inference.runtimes.exported import ExportRuntime
from dformerpp.threads import compute_threads
from dformerpp.weights.exports import ENCODER_INPUTS, FEATURES, SCALED_INPUTS, ExportedWeights


class Part(NamedTuple):
    """A stretch of the graph, between named tensors. Without `inputs`, it starts where the graph does."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    precision: str


class OpenVinoRuntime(ExportRuntime):
    """OpenVINO has one precision for a whole model, and bf16 is too coarse for depth. So it runs in parts."""

    device = "cpu"

    def __init__(self, weights: ExportedWeights, precision: str = "auto", *, whole: bool = False) -> None:
        super().__init__(weights, whole)
        check_precision(precision, self.device)
        core = library("openvino").Core()
        try:
            model = core.read_model(weights.path)
        except RuntimeError as error:
            raise InputError(f"OpenVINO cannot open {weights.path}. Keep its .bin file beside it, whole.") from error
        features = sorted(name for name in tensors_by_name(model) if re.fullmatch(rf"{FEATURES}\d", name))
        head_reads_frame = len(_subgraph(model, features, ["logits"]).inputs) > len(features)
        if precision == "auto":
            # A head that reads the frame stays in fp32, and int8 has rounded more already.
            may_round = head_reads_frame or weights.interface.precision == "int8"
            has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
            precision = "bf16" if may_round and has_bf16 else "fp32"
        self.precision = precision

        start = present(SCALED_INPUTS, model) if self.skips_scaling else ()
        encoded = present(ENCODER_INPUTS, model)
        encoding = Part(start, encoded, "fp32")
        if precision == "fp32":
            parts = [Part(start, ["logits"], precision)]
        elif head_reads_frame:
            head = Part((*encoded, *features), ["logits"], "fp32")
            parts = [encoding, Part(encoded, features, precision), head]
        else:
            parts = [encoding, Part(encoded, ["logits"], precision)]
        self._parts = [(_compile(core, model, part), part.outputs) for part in parts]
        self._lock = threading.Lock()

    def logits(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        known = dict(inputs)
        with self._lock:
            for part, outputs in self._parts:
                given = [known[port.get_node().get_friendly_name()] for port in part.inputs]
                known |= zip(outputs, part(given).to_tuple(), strict=True)
        return known["logits"]


def tensors_by_name(model: Any) -> dict[str, Any]:
    operations = (each for each in model.get_ordered_ops() if each.get_type_name() != "Result")
    return {name: port for operation in operations for port in operation.outputs() for name in port.get_names()}


def present(names: Sequence[str], model: Any) -> list[str]:
    """The graph of a model with one input has no tensors for the other."""
    tensors = tensors_by_name(model)
    return [name for name in names if name in tensors]


def _compile(core: Any, model: Any, part: Part) -> Any:
    settings = {
        "INFERENCE_PRECISION_HINT": part.precision.replace("fp", "f"),
        "INFERENCE_NUM_THREADS": compute_threads(),
        "ENABLE_CPU_PINNING": False,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    return core.compile_model(_subgraph(model, part.inputs, part.outputs), "CPU", settings)


def _subgraph(whole: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    ov, model = library("openvino"), whole.clone()
    tensors = tensors_by_name(model)
    for name in inputs:
        parameter = ov.op.Parameter(tensors[name].get_element_type(), tensors[name].get_partial_shape())
        parameter.set_friendly_name(name)
        for consumer in tensors[name].get_target_inputs():
            consumer.replace_source_output(parameter.output(0))
    needed = upstream_nodes(tensors[name].get_node() for name in outputs)
    parameters = [node for node in needed if node.get_type_name() == "Parameter"]
    return ov.Model([tensors[name] for name in outputs], parameters)


def upstream_nodes(nodes: Iterable[Any]) -> list[Any]:
    """`nodes`, and all that they are computed from."""
    found, waiting = {}, list(nodes)
    while waiting:
        node = waiting.pop()
        if node.get_instance_id() not in found:
            found[node.get_instance_id()] = node
            waiting += [source.get_node() for source in node.input_values()]
    return list(found.values())
