"""Keeping tensors that depend only on sizes."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

import torch

KEPT = 24  # four stages at the five test scales and the training crop
Build = TypeVar("Build", bound=Callable[..., Any])


def cached_constant(build: Build) -> Build:
    # Outside inference mode, because training may ask for the same tensor later.
    cached = lru_cache(KEPT)(torch.inference_mode(False)(build))

    @wraps(build)
    def get(*arguments: Any) -> Any:
        # Tensors made while tracing are placeholders, and must not outlive the trace.
        return (build if torch.compiler.is_compiling() else cached)(*arguments)

    return cast(Build, get)
