"""Running an ONNX export."""

from typing import Any

import numpy as np

from dformerpp.device_names import check_precision, parse_device
from dformerpp.errors import InputError
from dformerpp.extras import library
from dformerpp.inference.runtimes.exported import ExportRuntime
from dformerpp.threads import compute_threads
from dformerpp.weights.exports import SCALED_INPUTS, ExportedWeights

CUDA = "CUDAExecutionProvider"
ERRORS_ONLY = 3


class OnnxRuntime(ExportRuntime):
    def __init__(self, weights: ExportedWeights, device: str, precision: str = "auto", *, whole: bool = False) -> None:
        super().__init__(weights, whole)
        kind, index = parse_device(device)
        check_precision(precision, kind)
        self.precision = str(weights.interface.precision)
        if precision not in ("auto", self.precision):
            raise InputError(f"{weights.source} is in {self.precision}. Leave out the precision.")
        ort = library("onnxruntime")
        options = ort.SessionOptions()
        options.intra_op_num_threads = compute_threads()
        options.log_severity_level = ERRORS_ONLY
        options.add_session_config_entry("session.force_spinning_stop", "1")  # leaves the cores free between frames
        providers: list[Any] = ["CPUExecutionProvider"]
        if kind in ("auto", "cuda") and CUDA in ort.get_available_providers():
            ort.preload_dlls()  # finds the CUDA libraries that pip has installed
            providers.insert(0, (CUDA, {"device_id": index, "use_tf32": 0}))
        try:
            self._session = ort.InferenceSession(self._graph(), options, providers)
        except InputError:
            raise
        except Exception as error:  # its errors share no base class
            raise InputError(f"ONNX Runtime cannot open {weights.path}: {error} Export it again.") from error
        # It falls back to the CPU in silence, if it was built without CUDA or cannot load those libraries.
        self.device = f"cuda:{index}" if CUDA in self._session.get_providers() else "cpu"

    def _graph(self) -> str | bytes:
        if not self.skips_scaling:
            return str(self.weights.path)
        onnx = library("onnx")
        rest = onnx.utils.Extractor(onnx.load(self.weights.path)).extract_model(list(SCALED_INPUTS), ["logits"])
        return bytes(rest.SerializeToString())

    def logits(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        return np.asarray(self._session.run(["logits"], inputs)[0])
