"""A fused kernel against the plain form, in its output and every gradient.

As a program, it checks the back end and the device that it is given: python tests/kernel_checks.py triton cuda
"""

import sys

import torch

from dformerpp.models.geometry import Grid, geometry
from dformerpp.ops import SeparableBias, depth_guided_attention
from dformerpp.ops.attention.dispatch import choose_backend

# Batch, rows, columns, heads and pooled tokens a side: one token, borders only, partial tiles, several tiles.
SHAPES = [(1, 1, 1, 1, 1), (1, 1, 5, 2, 2), (1, 7, 1, 1, 3), (2, 5, 17, 2, 3), (1, 8, 16, 1, 4), (1, 9, 33, 1, 7)]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def check(backend, device, shape, dtype=torch.float32, lead=0):
    """The window's scores are raised by `lead`."""
    (batch, rows, columns, heads, pool), draw = shape, torch.Generator().manual_seed(0)
    layout = geometry(Grid(4, 4, (32, 64), pool), (rows, columns), torch.device(device))
    tokens = [*[(batch, rows, columns, heads, 24)] * 3, *[(batch, pool, pool, heads, 24)] * 2]
    others = [
        (heads, 9),
        (9, batch, rows, columns, heads),
        (heads, len(layout.rows.offsets), len(layout.columns.offsets)),
    ]
    inputs = [(0.6 * torch.randn(each, generator=draw)).to(device, dtype) for each in tokens]
    inputs += [torch.randn(each, generator=draw).to(device) for each in others]
    inputs[5] += lead
    direction = torch.randn(tokens[0], generator=draw).to(device, dtype)
    assert choose_backend(backend, inputs[2], 9) == backend

    def run(backend, convert):
        leaves = [convert(each).requires_grad_() for each in inputs]
        lookups = (axis.lookup.to(leaves[-1].dtype) for axis in (layout.rows, layout.columns))
        output = depth_guided_attention(*leaves[:-1], SeparableBias(leaves[-1], *lookups), backend)
        return output, *torch.autograd.grad(output, leaves, direction.to(output.dtype))

    for number, pair in enumerate(zip(run(backend, torch.clone), run("plain", torch.Tensor.double), strict=True)):
        ours, expected = (each.detach().double() for each in pair)
        # A gradient that vanishes is compared with the size of the direction, from which its rounding comes.
        error = (ours - expected).norm() / expected.norm().clamp_min(direction.double().norm() * (1 if lead else 0.1))
        assert error < TOLERANCES[dtype], f"{shape} {dtype}: result {number} is off by {error:.1e}"


def check_all(backend, device):
    halves = [torch.float16] + [torch.bfloat16] * (device != "cpu" or backend == "numba")  # the interpreter lacks bf16
    for shape in SHAPES:
        check(backend, device, shape)
    for dtype in halves:
        check(backend, device, SHAPES[3], dtype)
    for lead in -90, 90:
        check(backend, device, SHAPES[3], lead=lead)
    print(f"{backend} agrees with the plain form on {device}.")


if __name__ == "__main__":
    check_all(*sys.argv[1:])
