"""Which runtime some weights need."""

from typing import TYPE_CHECKING

from dformerpp.device_names import parse_device
from dformerpp.errors import InputError
from dformerpp.inference.runtimes import Runtime
from dformerpp.inference.runtimes.onnx_runtime import OnnxRuntime
from dformerpp.inference.runtimes.openvino_runtime import OpenVinoRuntime
from dformerpp.weights.config import WeightsInfo
from dformerpp.weights.exports import SUFFIXES, ExportedWeights
from dformerpp.weights.sources import load_weights

if TYPE_CHECKING:
    from dformerpp.token_cache import TokenCache


def open_runtime(
    weights: WeightsInfo, device: str, precision: str, cache: "TokenCache | None" = None, *, compile: bool = False
) -> Runtime:
    """The runtime settles what `auto` means for the device and for the precision."""
    if isinstance(weights, ExportedWeights):
        return _open_export(weights, device, precision)
    from dformerpp.inference.runtimes.pytorch.runtime import TorchRuntime

    return TorchRuntime(load_weights(weights), device, precision, cache, compile=compile)


def _open_export(weights: ExportedWeights, device: str, precision: str) -> Runtime:
    kind, _ = parse_device(device)
    runtime: Runtime
    if weights.path.suffix == SUFFIXES["openvino"]:
        runtime = OpenVinoRuntime(weights, precision)
    else:
        runtime = OnnxRuntime(weights, device, precision)
    if kind not in ("auto", parse_device(runtime.device)[0]):
        raise InputError(
            f"{weights.source} cannot run on {device} here. Use the device cpu. On CUDA, an ONNX export needs "
            "onnxruntime-gpu in place of onnxruntime, with the CUDA libraries that it was built for."
        )
    return runtime
