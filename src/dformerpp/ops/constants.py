"""Keeping tensors that depend only on sizes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

import torch

KEPT = 24  # four stages at the five test scales and the training crop
Build = TypeVar("Build", bound=Callable[..., Any])
_holder: ContextVar[dict[Any, Any] | None] = ContextVar("holder", default=None)


@contextmanager
def held_in(holder: dict[Any, Any]) -> Iterator[None]:
    """The block's constants go into `holder` and come from there, whatever the shared cache drops meanwhile."""
    token = _holder.set(holder)
    try:
        yield
    finally:
        _holder.reset(token)


def cached_constant(build: Build) -> Build:
    # Outside inference mode, because training may ask for the same tensor later.
    cached = lru_cache(KEPT)(torch.inference_mode(False)(build))

    @wraps(build)
    def get(*arguments: Any) -> Any:
        # Tensors made while tracing are placeholders, and must not outlive the trace.
        if torch.compiler.is_compiling():
            return build(*arguments)
        if (holder := _holder.get()) is None:
            return cached(*arguments)
        if (build, arguments) not in holder:
            holder[build, arguments] = cached(*arguments)
        return holder[build, arguments]

    return cast(Build, get)
