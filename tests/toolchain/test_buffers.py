"""What XLA does with a kernel's buffers, where slices feed it and updates take its results.

Each program is compiled for an H100 with no GPU, to see what XLA fused with the kernel, and is run where there is one.
"""

import functools
import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_hopper
from jax_hopper.toolchain import stack

if reason := stack.why_unavailable():
    pytest.skip(reason, allow_module_level=True)

import triton
import triton.language as tl

from tests.toolchain import h100

WIDTH = 256


@triton.jit
def add_reversed(x, total):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(total + at, tl.load(total + at) + tl.load(x + 255 - at))


class Kernels:
    matmul = staticmethod(functools.partial(jax_hopper.matmul, implementation="hopper"))
    attention = staticmethod(functools.partial(jax_hopper.attention, implementation="triton"))

    @staticmethod
    def add_by_alias(x, total):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return jax_hopper.triton_call(
                x, total, kernel=add_reversed, out_type=total, grid=4, input_output_aliases={1: 0}
            )

    @staticmethod
    def add_by_reference(x, total):
        reference = jax.new_ref(total)
        jax_hopper.triton_call(x, reference, kernel=add_reversed, out_type=(), grid=4)
        return reference[...]


class Isolated:
    """The same kernels, with every operand and result in a buffer of its own."""

    def __getattr__(self, name):
        def call(*arrays, **named):
            arrays, named = jax.tree.map(lax.optimization_barrier, (arrays, named))
            return lax.optimization_barrier(getattr(Kernels, name)(*arrays, **named))

        return call


class Program(NamedTuple):
    function: Callable
    shapes: list[tuple[int, ...]]
    # What XLA should fuse with the kernel. An aligned slice that is only read needs no copy.
    fused: list[str]


def update_in_loop(ops, stacked, w):
    def step(i, stacked):
        return lax.dynamic_update_index_in_dim(stacked, ops.matmul(lax.dynamic_index_in_dim(stacked, i)[0], w), i, 0)

    return lax.fori_loop(0, 3, step, stacked)


def sliding_bias(ops, a, b, table):
    return lax.fori_loop(0, 3, lambda i, a: ops.matmul(a, b, lax.dynamic_slice_in_dim(table, i, WIDTH)), a)


def flat_weights(ops, a, flat):
    return ops.matmul(a, flat[3 : 3 + WIDTH**2].reshape(WIDTH, WIDTH))


def flat_keys(ops, query, flat):
    keys = flat[1 : 1 + query.size].reshape(query.shape)
    return ops.attention(query, keys, keys)


def stacked_weights(ops, x, weights):
    return lax.scan(lambda x, w: (ops.matmul(x, w), None), x, weights)[0]


def stacked_cache(ops, query, keys, values):
    return lax.scan(lambda query, cache: (ops.attention(query, *cache), None), query, (keys, values))[0]


MATRIX, ROWS, CACHE = (WIDTH, WIDTH), (4, WIDTH), (3, 2, 1024, 2, 64)
PROGRAMS = {
    "update of the operand": Program(
        lambda ops, s, w: s.at[1].set(ops.matmul(s[1], w)), [(3, 4096, 4096), (4096, 4096)], ["slice"]
    ),
    "update of the operand in a loop": Program(update_in_loop, [(3, 2048, 2048), (2048, 2048)], ["dynamic-slice"]),
    "mapped alias": Program(lambda ops, x, y: lax.map(lambda row: ops.add_by_alias(x, row), y), [(WIDTH,), ROWS], []),
    "mapped reference": Program(
        lambda ops, x, y: lax.map(lambda row: ops.add_by_reference(x, row), y), [(WIDTH,), ROWS], []
    ),
    "reference to a slice": Program(lambda ops, x: ops.add_by_reference(x[0], x[1]), [ROWS], ["slice"]),
    "unaligned bias": Program(lambda ops, a, b, t: ops.matmul(a, b, t[1:257]), [MATRIX, MATRIX, (512,)], []),
    "aligned bias": Program(lambda ops, a, b, t: ops.matmul(a, b, t[8:264]), [MATRIX, MATRIX, (512,)], ["slice"]),
    "sliding bias": Program(sliding_bias, [MATRIX, MATRIX, (512,)], []),
    "unaligned weights": Program(flat_weights, [MATRIX, (2 * WIDTH**2,)], []),
    "unaligned keys": Program(flat_keys, [(2, 256, 2, 64), (2**17,)], []),
    "unaligned rows": Program(
        lambda ops, x, y: ops.add_by_reference(x[1:129].reshape(-1), y), [(512, 2), (WIDTH,)], []
    ),
    "stacked weights": Program(stacked_weights, [MATRIX, (3, *MATRIX)], ["dynamic-slice"]),
    "stacked cache": Program(stacked_cache, [(2, 1, 2, 64), CACHE, CACHE], ["dynamic-slice"] * 2),
}


def types_of(shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]


def fused_with_kernels(program):
    """Slices and updates inside a fusion make no copy: the kernel gets an address in the larger buffer."""
    text = program.as_text()
    assert "triton_kernel_call" in text
    names = re.findall(r"kind=kCustom, calls=%([\w.-]+)", text)
    bodies = (re.search(rf"^%{re.escape(name)} \(.*?^}}$", text, re.MULTILINE | re.DOTALL)[0] for name in names)
    kernels = "".join(body for body in bodies if "triton_kernel_call" in body)
    return re.findall(r"\} (slice|dynamic-slice|dynamic-update-slice)\(", kernels)


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_aligned_slices_that_are_read_are_fused(name, offline):
    function, shapes, fused = PROGRAMS[name]
    assert fused_with_kernels(h100.compiled(functools.partial(function, Kernels), *types_of(shapes))) == fused


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_are_right_and_the_arguments_are_left_alone(name):
    function, shapes, _ = PROGRAMS[name]
    rng = np.random.default_rng(0)
    given = [(rng.standard_normal(shape, np.float32) / 8).astype(jnp.bfloat16) for shape in shapes]
    arrays = [jnp.asarray(x) for x in given]
    got = jax.jit(functools.partial(function, Kernels))(*arrays)
    want = jax.jit(functools.partial(function, Isolated()))(*map(jnp.asarray, given))
    assert jnp.isfinite(want).all() and jnp.array_equal(got, want)
    assert all(jnp.array_equal(x, y) for x, y in zip(arrays, given, strict=True))


@pytest.mark.parametrize("sliced", [False, True])
def test_array_that_is_both_read_and_updated_is_copied(sliced, offline):
    def add(x):
        return Kernels.add_by_reference(x[:WIDTH] if sliced else x, x)

    program = h100.compiled(add, *types_of([(2 * WIDTH,)]), donate_argnums=0)
    assert program.memory_analysis().temp_size_in_bytes >= 2 * WIDTH


def test_unaligned_slice_is_copied_on_a_mesh_and_donation_is_kept(offline):
    def product(a, b, table):
        return Kernels.matmul(a, b, table[1:257]) + a

    mesh, specs = h100.mesh(4), (jax.P("data"), jax.P(), jax.P())
    shapes = (4 * WIDTH, WIDTH), MATRIX, (512,)
    types = [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in zip(shapes, specs, strict=True)
    ]
    program = h100.compiled(
        jax.shard_map(product, mesh=mesh, in_specs=specs, out_specs=specs[0]), *types, donate_argnums=0
    )
    assert fused_with_kernels(program) == []
    assert program.output_shardings.spec == specs[0] and program.memory_analysis().alias_size_in_bytes == 2 * WIDTH**2


def test_exported_program_needs_no_pass_of_ours(offline):
    """It may be compiled by a process that has never lowered a kernel, so no slice at all may be fused."""
    function, shapes, _ = PROGRAMS["aligned bias"]
    waived = [jax.export.DisabledSafetyCheck.custom_call("triton_kernel_call_ffi")]
    export = jax.export.export(
        jax.jit(functools.partial(function, Kernels)), platforms=["cuda"], disabled_checks=waived
    )
    assert fused_with_kernels(h100.compiled(export(*types_of(shapes)).call, *types_of(shapes))) == []
