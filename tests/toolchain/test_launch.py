"""The shim, on a small kernel. These also pin the private names of jax-triton, jaxlib and Triton that it uses."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.interpreters import partial_eval

from jax_hopper.toolchain import stack, target

if reason := stack.why_unavailable():
    pytest.skip(reason, allow_module_level=True)

import jax_triton
import triton
import triton.language as tl

from jax_hopper.toolchain.launch import launch
from tests.toolchain.kernels import copy, payload

X = np.arange(64, dtype=np.float32)


class Affine(NamedTuple):
    factor: float
    width: tl.constexpr
    term: jax.Array | None


@triton.jit
def affine(x, rule, y):
    at = tl.program_id(0) * rule.width + tl.arange(0, rule.width)
    values = tl.load(x + at) * rule.factor
    if rule.term is not None:
        values += tl.load(rule.term + at)
    tl.store(y + at, values)
    tl.store(x + at, -values)


def call(x, term=None, blocks=2, gpu=None):
    rule, like = Affine(1.0 if term is None else 2.0, tl.constexpr(32), term), jax.ShapeDtypeStruct.like(x)
    return launch(affine, gpu or target.resolve(), ctas=blocks, x=x, rule=rule, outputs={"y": like}, updates=("x",))


def test_payload_holds_the_cubin_and_nothing_for_jaxlib_to_assemble(compilations):
    sent = payload(call, X)
    (binary,) = compilations
    assert binary.cubin.startswith(b"\x7fELF") and binary.cubin in sent
    assert "for 'sm_90a'" in binary.report
    assert b".entry" not in sent and __file__.encode() not in sent


def test_stock_jax_triton_is_unaffected_even_for_the_same_kernel(offline, monkeypatch):
    if jax.__version_info__ >= (0, 12):
        # With or without us, jax-triton 0.4.1 has a dead-code rule that these versions cannot call.
        monkeypatch.delitem(partial_eval.dce_rules, jax_triton.triton_lib.triton_kernel_call_p)

    def stock(x):
        return jax_triton.triton_call(x, kernel=copy, out_type=x, grid=1, compute_capability=90)

    def ours(x):
        return launch(copy, target.resolve(), ctas=1, x=x, outputs={"y": jax.ShapeDtypeStruct.like(x)})

    assert b"\x7fELF" in payload(ours, X)
    assert b".entry copy" in (sent := payload(stock, X)) and b"\x7fELF" not in sent


@pytest.mark.gpu
def test_kernel_runs_and_leaves_the_callers_array_alone():
    x = jnp.asarray(X)
    got = jax.jit(call)(x, x + 1)
    np.testing.assert_array_equal([got["y"], got["x"], x], [3 * X + 1, -3 * X - 1, X])
