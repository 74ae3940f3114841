"""From linear layers to attention's queries and keys. Maps are (batch, rows, columns, heads, channels)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dformerpp.ops.attention.dispatch import choose_backend
from dformerpp.ops.kernels.operands import SHORTEST
from dformerpp.ops.linear import linear


class Sharpening(NamedTuple):
    embedding: Tensor
    """(heads, channels)."""
    temperature: Tensor
    """(heads, 1)."""


def _inverse_length(vectors: Tensor) -> Tensor:
    floor = max(SHORTEST, torch.finfo(vectors.dtype).tiny)  # the authors' floor is zero in fp16
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp_min(floor).reciprocal()


def unit(vectors: Tensor) -> Tensor:
    return vectors * _inverse_length(vectors)


def sharpen(query: Tensor, by: Sharpening, log_keys: Tensor | float, start: Tensor | None = None) -> Tensor:
    """start + (unit query + embedding) x temperature x log(number of keys)."""
    query = query.float() if query.dtype == torch.float16 else query  # a short query's factor would overflow
    # Each token's factors are gathered first, so the channels are passed over only twice.
    scale = by.temperature * log_keys
    embedding, factor = by.embedding.to(query.dtype), (scale * _inverse_length(query)).to(query.dtype)
    scale = scale.to(query.dtype)
    return torch.addcmul(embedding * scale if start is None else start.addcmul(embedding, scale), query, factor)


def window_extra(query: Tensor, tokens: Tensor, offset: Tensor) -> Tensor:
    """unit(query) . tokens + offset for each head, as (cells, batch, rows, columns, heads)."""
    # One product for all heads: its zeros cost less than gathering each head's channels would.
    heads = len(tokens)
    by_head = torch.eye(heads, device=tokens.device)[:, None, :, None] * tokens.mT[:, :, None]
    products = linear(query.flatten(-2), by_head.flatten(2).flatten(0, 1)).unflatten(-1, (heads, -1))
    return torch.addcmul(offset, products, _inverse_length(query)).movedim(-1, 0)


def guided_query(
    queries: Sequence[Tensor],
    sharpenings: Sequence[Sharpening],
    log_keys: Tensor,
    tokens: Tensor,
    offset: Tensor,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The sum of the sharpened queries of colour and of depth, and the `window_extra` of the first."""
    (rgb, depth), (by_rgb, by_depth) = queries, sharpenings
    if choose_backend(backend, rgb, offset.shape[1]) != "numba":
        query = sharpen(depth, by_depth, log_keys, sharpen(rgb, by_rgb, log_keys))
        return query, window_extra(rgb, tokens, offset)
    from dformerpp.ops.kernels.numba.queries import GuidedQuery

    shift = by_rgb.embedding * by_rgb.temperature + by_depth.embedding * by_depth.temperature
    operands = rgb, depth, by_rgb.temperature, by_depth.temperature, shift, tokens.mT, offset, log_keys
    query, extra = GuidedQuery.apply(*(each.float().contiguous() for each in operands))
    return query, extra.movedim(-1, 0)


def key_and_value(joint: Tensor, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """The first half of the heads at unit length, and the second half."""
    if choose_backend(backend, joint) != "numba":
        key, value = joint.chunk(2, -2)
        return unit(key), value
    from dformerpp.ops.kernels.numba.queries import KeyAndValue

    return KeyAndValue.apply(joint.float().contiguous())
