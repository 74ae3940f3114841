"""Which runtime some weights need."""

import torch

from dformerpp.devices import check_precision
from dformerpp.inference.runtimes import Runtime
from dformerpp.inference.runtimes.exported import OnnxRuntime, OpenVinoRuntime
from dformerpp.inference.runtimes.pytorch import TorchRuntime
from dformerpp.inference.token_cache import TokenCache
from dformerpp.weights.exports import SUFFIXES, ExportedWeights
from dformerpp.weights.format import Weights


def open_runtime(
    weights: Weights, device: torch.device, precision: str, cache: TokenCache | None = None, *, compile: bool = False
) -> Runtime:
    """The runtime settles the precision `auto`, and may stay on the CPU."""
    if isinstance(weights, ExportedWeights) and weights.path.suffix == SUFFIXES["openvino"]:
        check_precision(precision, OpenVinoRuntime.device)
        return OpenVinoRuntime(weights, precision)
    check_precision(precision, device)
    if isinstance(weights, ExportedWeights):
        return OnnxRuntime(weights, device, precision)
    return TorchRuntime(weights, device, precision, cache, compile=compile)
