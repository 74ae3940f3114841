"""Replaying a model's kernel launches, which at one frame take longer than the kernels."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dformerpp.ops.constants import held_in

# By then the model has filled its caches for this size, and copies nothing more to the device.
CALLS_BEFORE_CAPTURE = 3


class GraphReplay:
    """Holds one graph, of the latest size, and the constants that it reads: a graph knows only their addresses."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function, self._lock = function, threading.Lock()
        self._shape, self._calls = torch.Size(), 0
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None
        self._constants: dict[Any, Any] = {}

    def __call__(self, inputs: Tensor) -> Tensor:
        with self._lock, torch.cuda.device_of(inputs), held_in(self._constants):
            if inputs.shape != self._shape:
                self._shape, self._calls, self._captured = inputs.shape, 0, None
                self._constants.clear()
            self._calls += 1
            if self._calls <= CALLS_BEFORE_CAPTURE:
                return self._function(inputs)
            if self._captured is None:
                graph, source = torch.cuda.CUDAGraph(), inputs.clone()
                with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                    self._captured = graph, source, self._function(source)
            graph, source, result = self._captured
            source.copy_(inputs)
            graph.replay()
            return result.clone()
