"""The shim, on a small kernel. These also pin the private names of jax-triton, jaxlib and Triton that it uses."""

import re
from concurrent.futures import ThreadPoolExecutor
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

from jax_hopper.toolchain import cache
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
    return launch(affine, gpu or target.resolve(), blocks=blocks, x=x, rule=rule, outputs={"y": like}, updates=("x",))


def test_payload_holds_the_cubin_and_nothing_for_jaxlib_to_assemble(compilations):
    sent = payload(call, X)
    (binary,) = compilations
    assert binary.cubin.startswith(b"\x7fELF") and binary.cubin in sent
    assert "for 'sm_90a'" in binary.report
    assert b".entry" not in sent and __file__.encode() not in sent


def test_cache_is_by_target_and_by_structure(compilations, offline):
    assert payload(lambda x: call(x), X) == payload(lambda x: call(x), X)
    assert len(compilations) == 1
    payload(call, X, X)
    offline("sm_80")
    payload(lambda x: call(x), X)
    assert [re.search(r"for '(\w+)'", binary.report)[1] for binary in compilations] == ["sm_90a", "sm_90a", "sm_80"]


def test_corrupt_or_unwritable_cache_costs_only_a_recompile(compilations, tmp_path, monkeypatch):
    first = payload(lambda x: call(x), X)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert payload(lambda x: call(x), X) == first
    monkeypatch.setenv("JAX_HOPPER_CACHE_DIR", str(entry / "under_a_file"))
    assert payload(lambda x: call(x), X) == first
    assert len(compilations) == 3


def test_stock_jax_triton_is_unaffected_even_for_the_same_kernel(offline, monkeypatch):
    if jax.__version_info__ >= (0, 12):
        # With or without us, jax-triton 0.4.1 has a dead-code rule that these versions cannot call.
        monkeypatch.delitem(partial_eval.dce_rules, jax_triton.triton_lib.triton_kernel_call_p)

    def stock(x):
        return jax_triton.triton_call(x, kernel=copy, out_type=x, grid=1, compute_capability=90)

    def ours(x):
        return launch(copy, target.resolve(), blocks=1, x=x, outputs={"y": jax.ShapeDtypeStruct.like(x)})

    assert b"\x7fELF" in payload(ours, X)
    assert b".entry copy" in (sent := payload(stock, X)) and b"\x7fELF" not in sent


def test_cache_entry_of_another_architecture_is_never_used(compilations, offline, tmp_path):
    payload(lambda x: call(x), X)
    (hopper,) = tmp_path.iterdir()
    offline("sm_100a")
    want = payload(lambda x: call(x), X)
    (blackwell,) = set(tmp_path.iterdir()) - {hopper}
    blackwell.write_bytes(hopper.read_bytes())
    assert payload(lambda x: call(x), X) == want and compilations[0].cubin not in want


def test_contended_cache_never_shows_half_an_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_HOPPER_CACHE_DIR", str(tmp_path))
    values = [bytes([index]) * 2**18 for index in range(8)] * 8
    with ThreadPoolExecutor(8) as pool:
        read = list(pool.map(lambda value: cache.write("key", value) or cache.read("key"), values))
    assert set(read) <= set(values) and [entry.name for entry in tmp_path.iterdir()] == ["key"]


@pytest.mark.gpu
def test_kernel_runs_and_leaves_the_callers_array_alone():
    x = jnp.asarray(X)
    got = jax.jit(call)(x, x + 1)
    np.testing.assert_array_equal([got["y"], got["x"], x], [3 * X + 1, -3 * X - 1, X])
