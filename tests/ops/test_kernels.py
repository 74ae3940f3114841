import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import dformerpp
import kernel_checks
from dformerpp import InputError
from dformerpp.ops import depthwise_gelu, product
from dformerpp.ops.attention.dispatch import choose_backend
from dformerpp.ops.attention.queries import Sharpening, guided_query, key_and_value
from dformerpp.ops.kernels.numba import lanes
from support import relative_error


def test_the_cpu_kernel_agrees_with_the_plain_form():
    kernel_checks.check_all("numba", "cpu")


@given(st.tuples(st.integers(1, 3), st.integers(1, 6), st.integers(1, 40), st.integers(1, 3), st.integers(1, 6)))
def test_the_cpu_kernel_at_any_shape(shape):
    kernel_checks.check("numba", "cpu", shape)


@given(st.integers(1, 2), st.integers(1, 5), st.integers(1, 9), st.integers(1, 4))
def test_fused_queries_and_keys_match_their_definition(batch, rows, columns, heads):
    torch.manual_seed(0)
    maps = [(batch, rows, columns, count, 24) for count in (heads, heads, 2 * heads)]
    shapes = [*maps, *[(heads, 24), (heads, 1)] * 2, (heads, 24, 9), (heads, 9)]
    inputs, log_keys = [torch.randn(shape) for shape in shapes], torch.rand(rows, columns, 1, 1)
    inputs[1][0, 0, 0, 0] = 0  # as a blank depth map gives before training

    def fused(rgb, depth, joint, *parameters):
        sharpenings = Sharpening(*parameters[:2]), Sharpening(*parameters[2:4])
        return *guided_query((rgb, depth), sharpenings, log_keys, *parameters[4:]), *key_and_value(joint)

    def defined(rgb, depth, joint, embedding, temperature, depth_embedding, depth_temperature, tokens, offset):
        rgb, depth, key = (F.normalize(each, dim=-1) for each in (rgb, depth, joint[..., :heads, :]))
        query = ((rgb + embedding) * temperature + (depth + depth_embedding) * depth_temperature) * log_keys
        extra = torch.einsum("byxhc,hcn->byxhn", rgb, tokens) + offset
        return query, extra.movedim(-1, 0), key, joint[..., heads:, :]

    def results(function, dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        outputs = function(*leaves)
        return *outputs, *torch.autograd.grad(sum(each.sin().sum() for each in outputs), leaves)

    torch.testing.assert_close(
        results(fused, torch.float32), results(defined, torch.float64), rtol=1e-4, atol=1e-4, check_dtype=False
    )


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
def test_convolution_and_gelu_in_one_pass(dtype, bound):
    image = torch.randn(2, 40, 7, 9).contiguous(memory_format=torch.channels_last)
    kernel, bias = torch.randn(40, 1, 3, 3), torch.randn(40)
    with torch.no_grad(), torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        ours = depthwise_gelu(image.to(dtype), kernel, bias).float()
    mixed = F.conv2d(image.double(), kernel.double(), bias.double(), padding=1, groups=40)
    assert relative_error(ours, mixed * (1 + torch.erf(mixed / 2**0.5)) / 2) < bound


def test_the_vector_exponential_is_as_exact_as_float32():
    @numba.njit
    def exponentials(numbers):
        for start in range(0, len(numbers), 16):
            lanes.store(numbers, start, lanes.exp(lanes.load(numbers, start, 16)))
        return numbers

    numbers = np.append(np.linspace(-60, 1, 1599, dtype=np.float32), np.float32("nan"))
    np.testing.assert_allclose(exponentials(numbers.copy()), np.exp(numbers.astype(float)), rtol=2e-7)


def test_a_model_trains_the_same_on_both_back_ends_and_keeps_its_threads(monkeypatch):
    model, inputs, gradients = dformerpp.create_model("dformerpp-nano").eval(), torch.randn(2, 4, 70, 90), []
    threads = torch.get_num_threads()
    for backend in "plain", "numba":
        monkeypatch.setenv("DFORMERPP_ATTENTION", backend)
        loss = model(inputs[:, :3], inputs[:, 3:]).square().mean()
        gradients.append(torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))]))
    assert 0 < relative_error(*gradients) < 1e-3  # ReLUs that are within rounding of zero flip
    assert torch.get_num_threads() == threads


def test_what_a_kernel_cannot_do_goes_to_the_plain_form(monkeypatch):
    value = torch.zeros(1, 1, 1, 1, 24)
    cases = (None, value, 9), (None, value, 25), (None, value.double(), 9), (None, value.to("meta"), 9)
    assert [choose_backend(*case) for case in cases] == ["numba", "plain", "plain", "plain"]
    monkeypatch.setenv("DFORMERPP_ATTENTION", "tritn")
    with pytest.raises(InputError, match="Did you mean 'triton'"):
        choose_backend(None, value, 9)


@pytest.mark.parametrize("transposed", [False, True])
def test_large_products_and_their_gradients(transposed):
    first, second = torch.randn(2, 900, 300, requires_grad=True), torch.randn(2, 300, 40, requires_grad=True)
    pair = (second.mT, first.mT) if transposed else (first, second)
    ours, expected = product(*pair), torch.matmul(*(each.double() for each in pair))
    gradients = [torch.autograd.grad(each.sin().sum(), (first, second)) for each in (ours, expected)]
    assert relative_error(ours, expected) < 1e-6
    assert max(map(relative_error, *gradients)) < 1e-4


@pytest.mark.slow
def test_the_triton_kernel_agrees_with_the_plain_form_in_the_interpreter():
    pytest.importorskip("triton")
    arguments = [sys.executable, kernel_checks.__file__, "triton", "cpu"]  # Triton reads the variable on import
    done = subprocess.run(arguments, capture_output=True, text=True, env=os.environ | {"TRITON_INTERPRET": "1"})
    assert "agrees" in done.stdout, done.stderr


@pytest.mark.parametrize("kernel", ["forward_kernel", "backward_kernel"])
@pytest.mark.parametrize(
    ("architecture", "dtype", "taps"),
    [(80, "fp16", 1), (90, "bf16", 1), *(pytest.param(n, "fp32", 4, marks=pytest.mark.slow) for n in (80, 90))],
)
def test_the_triton_kernel_compiles(kernel, architecture, dtype, taps, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from dformerpp.ops.kernels.triton import attention as triton_kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    function = getattr(triton_kernels, kernel)
    names, constants = function.arg_names, {"TAPS": taps, "PRECISION": "ieee"}
    types = dict.fromkeys(names, "*fp32") | dict.fromkeys(names[:5], f"*{dtype}") | {"tap_rows": "*i32"}
    types |= dict.fromkeys(names[names.index("rows") :], "i32") | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(function, types, constants)
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32))
    assert f".target sm_{architecture}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
