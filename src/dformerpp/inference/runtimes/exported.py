"""Running ONNX and OpenVINO exports."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dformerpp.console import log
from dformerpp.data.frames import ASPECT_TOLERANCE, Frame, check_modality
from dformerpp.devices import has_bf16
from dformerpp.errors import InputError
from dformerpp.extras import library
from dformerpp.inference.passes import ONE_PASS, Passes, working_size
from dformerpp.inference.score_map import ScoreMap
from dformerpp.models.preprocessing import log_depth
from dformerpp.models.sizes import DINO_MODELS
from dformerpp.schema import format_size
from dformerpp.weights.exports import ENCODER_INPUTS, FEATURES, SCALED_INPUTS, ExportedWeights, Interface
from dformerpp.weights.format import Config


def export_inputs(frame: Frame, config: Config, interface: Interface, *, scaled: bool = False) -> dict[str, np.ndarray]:
    """A frame as an export takes it: a batch of one, stretched to its size or, `scaled`, to its working size."""
    check_modality(frame.depth.kind == "raw", config.preprocessing.raw, frame.name)
    fitted = frame.resized(interface.working_size if scaled else interface.size)
    depth, kind = fitted.depth.values, frame.depth.kind
    if kind != interface.depth_kind and config.variant.inputs != "rgb":
        if interface.depth_kind != "metric" or config.preprocessing.depth_encoding not in ("log", "standard"):
            raise InputError(
                f"{frame.name} has {kind} depth, and this export takes {interface.depth_kind}. "
                f"Export again with --depth-kind {kind}."
            )
        depth = log_depth(torch.from_numpy(depth), kind).exp().numpy()  # metres that encode just as it would
    if scaled:
        return dict(zip(SCALED_INPUTS, (fitted.rgb[None].astype(np.float32), depth[None]), strict=True))
    return {"rgb": fitted.rgb[None], "depth": depth[None]}


class ExportRuntime(ABC):
    def __init__(self, weights: ExportedWeights, whole: bool) -> None:
        """Unless `whole`, a graph's own scaling is left out: a frame of another size would be scaled twice."""
        self.weights, self.skips_scaling = weights, bool(weights.interface.scaled_to) and not whole
        self._has_warned = False

    @abstractmethod
    def logits(self, inputs: dict[str, np.ndarray]) -> np.ndarray: ...

    def scores(self, frame: Frame, passes: Passes) -> ScoreMap:
        if passes != ONE_PASS:
            raise InputError(f"{self.weights.source} runs once, at one size. For scales or tiles, use its weights.")
        config, interface = self.weights.config, self.weights.interface
        self._compare_sizes(frame)
        logits = self.logits(export_inputs(frame, config, interface, scaled=self.skips_scaling))
        return ScoreMap.whole(torch.from_numpy(logits[0]), frame.size)

    def _compare_sizes(self, frame: Frame) -> None:
        fixed, right = self.weights.interface.working_size, working_size(self.weights.config, frame.size)
        if not self._has_warned and not np.allclose(fixed, right, rtol=ASPECT_TOLERANCE):
            self._has_warned = True
            log.warning(
                f"{self.weights.source} sees every frame at {format_size(fixed)}, and its weights would see "
                f"{frame.name} at {format_size(right)}. For their labels, export with --size {format_size(right)}."
            )


class OnnxRuntime(ExportRuntime):
    def __init__(
        self, weights: ExportedWeights, device: torch.device, precision: str = "auto", *, whole: bool = False
    ) -> None:
        super().__init__(weights, whole)
        self.precision = str(weights.interface.precision)
        if precision not in ("auto", self.precision):
            raise InputError(f"{weights.source} is in {self.precision}. Leave out the precision.")
        ort = library("onnxruntime")
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_session_config_entry("session.force_spinning_stop", "1")  # PyTorch wants the cores next
        providers: list[Any] = ["CPUExecutionProvider"]
        if device.type == "cuda" and "CUDAExecutionProvider" in ort.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0, "use_tf32": 0}))
        try:
            self._session = ort.InferenceSession(self._graph(), options, providers)
        except InputError:
            raise
        except Exception as error:  # its errors share no base class
            raise InputError(f"ONNX Runtime cannot open {weights.path}: {error} Export it again.") from error
        # It falls back to the CPU in silence, if it was built without CUDA or cannot load those libraries.
        self.device = device if "CUDAExecutionProvider" in self._session.get_providers() else torch.device("cpu")

    def _graph(self) -> str | bytes:
        if not self.skips_scaling:
            return str(self.weights.path)
        onnx = library("onnx")
        rest = onnx.utils.Extractor(onnx.load(self.weights.path)).extract_model(list(SCALED_INPUTS), ["logits"])
        return bytes(rest.SerializeToString())

    def logits(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        return np.asarray(self._session.run(["logits"], inputs)[0])


class OpenVinoRuntime(ExportRuntime):
    """OpenVINO has one precision for a whole model, and bf16 is too coarse for depth. So it runs in parts."""

    device = torch.device("cpu")

    def __init__(self, weights: ExportedWeights, precision: str = "auto", *, whole: bool = False) -> None:
        super().__init__(weights, whole)
        is_dino = weights.config.model in DINO_MODELS
        if precision == "auto":
            may_round = is_dino or weights.interface.precision == "int8"
            precision = "bf16" if may_round and has_bf16(self.device) else "fp32"
        self.precision = precision
        core = library("openvino").Core()
        try:
            model = core.read_model(weights.path)
        except RuntimeError as error:
            raise InputError(f"OpenVINO cannot open {weights.path}. Keep its .bin file beside it, whole.") from error
        parts: list[tuple[Sequence[str], Sequence[str], str]]
        start = SCALED_INPUTS if self.skips_scaling else ()
        if precision == "fp32":
            parts = [(start, ["logits"], precision)]
        elif is_dino:  # its head reads the depth
            features = [f"{FEATURES}0"]
            parts = [(start, ENCODER_INPUTS, "fp32"), (ENCODER_INPUTS, features, precision)]
            parts.append(((*ENCODER_INPUTS, *features), ["logits"], "fp32"))
        else:
            parts = [(start, ENCODER_INPUTS, "fp32"), (ENCODER_INPUTS, ["logits"], precision)]
        self._lock, self._parts = threading.Lock(), []
        for inputs, outputs, kind in parts:
            settings = {"INFERENCE_PRECISION_HINT": kind.replace("fp", "f"), "ENABLE_CPU_PINNING": False}
            settings |= {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
            self._parts.append((core.compile_model(_part(model, inputs, outputs), "CPU", settings), outputs))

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


def _part(whole: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    ov, model = library("openvino"), whole.clone()
    tensors = tensors_by_name(model)
    for name in inputs:
        parameter = ov.op.Parameter(tensors[name].get_element_type(), tensors[name].get_partial_shape())
        parameter.set_friendly_name(name)
        for consumer in tensors[name].get_target_inputs():
            consumer.replace_source_output(parameter.output(0))
    parameters, seen, waiting = [], set(), [tensors[name].get_node() for name in outputs]
    while waiting:
        if (node := waiting.pop()).get_instance_id() not in seen:
            seen.add(node.get_instance_id())
            parameters += [node] * (node.get_type_name() == "Parameter")
            waiting += [source.get_node() for source in node.input_values()]
    return ov.Model([tensors[name] for name in outputs], parameters)
