"""`ptxas` before 13.4 drops the sign in `max(max(-x, y), z)`, to which LLVM turns two comparisons of `abs`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests.accuracy import assert_close
from tests.machine import HOPPER, lower_for_cuda, needs_older_assembler
from tests.mods.cases import normal
from tests.toolchain import h100


def neighbourhood(b, h, q, k):
    return (abs(q // 64 - k // 64) <= 3) & (abs(q % 64 - k % 64) <= 3)


def band(b, h, q, k):
    return abs(q - k) <= 200


def spelled_out(b, h, q, k):
    def larger(x, y):
        return jnp.maximum(x, y) if isinstance(x, jax.Array) else np.maximum(x, y)

    return larger(larger(0 - (q ^ k), k - q), larger((q - k) * -1, q - k - 300)) < 100


MASKS = pytest.mark.parametrize("mask_mod", [neighbourhood, band, spelled_out])
X = jax.ShapeDtypeStruct((1, 4096, 1, 64), jnp.bfloat16)


def may_lose_a_sign(ptx):
    negated = set(re.findall(r"neg\.s32\s+(%\w+)", ptx))
    extremes = re.findall(r"(max|min)\.s32\s+(%\w+), ([%\w-]+), ([%\w-]+);", ptx)
    inner = {(op, result) for op, result, *operands in extremes if negated & set(operands)}
    return any((op, x) in inner for op, _, *operands in extremes for x in operands)


@pytest.mark.parametrize("mask_mod", [neighbourhood, pytest.param(spelled_out, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("implementation", ["xla", "portable"])
def test_xla_gives_its_assembler_none(mask_mod, implementation, offline):
    def attend(x):
        return jax_hopper.attention(x, x, x, mask_mod=mask_mod, implementation=implementation)

    fusions = h100.ptx_of_fusions(attend, X)
    assert any("max.s32" in ptx for ptx in fusions) and not any(map(may_lose_a_sign, fusions))


def test_the_older_assembler_gets_none_in_a_kernel(offline, monkeypatch, tmp_path):
    from jax_hopper.toolchain import assembler
    from tests.toolchain import kernels

    def ptx_for(name):
        given, ptxas = [], assembler._bundled(name)
        with monkeypatch.context() as patch:
            patch.setattr(assembler, "suited_to", lambda _: ptxas)
            patch.setattr(
                type(ptxas), "assemble", lambda own, ptx, *rest: given.append(ptx) or assemble(own, ptx, *rest)
            )
            x = jax.ShapeDtypeStruct((3, 128), jnp.int32)
            lower_for_cuda(lambda x: jax_hopper.triton_call(x, kernel=kernels.farthest, out_type=x, grid=1), x)
        return given[-1]

    needs_older_assembler()
    monkeypatch.setenv("JAX_HOPPER_CACHE_DIR", str(tmp_path))
    assemble = assembler.Assembler.assemble
    assert may_lose_a_sign(ptx_for("ptxas-blackwell")) and not may_lose_a_sign(ptx_for("ptxas"))


@pytest.mark.gpu
def test_a_kernel_from_the_older_assembler_keeps_the_sign(monkeypatch):
    from jax_hopper.toolchain import assembler
    from tests.toolchain import kernels

    needs_older_assembler()
    monkeypatch.setattr(assembler, "suited_to", lambda _: assembler._bundled("ptxas"))
    x = np.random.default_rng(0).integers(-99, 99, (3, 128), np.int32)
    got = jax.jit(lambda x: jax_hopper.triton_call(x, kernel=kernels.farthest, out_type=x, grid=1))(x)
    np.testing.assert_array_equal(got[0], np.abs(x).max(0))


@MASKS
@pytest.mark.parametrize(
    "implementation", [HOPPER, *(pytest.param(x, marks=pytest.mark.gpu) for x in ("portable", "xla"))]
)
def test_masks_are_as_numpy_makes_them(mask_mod, implementation):
    def attend(mask, **options):
        return jax.jit(lambda *x, mask: jax_hopper.attention(*x, mask=mask, **options))(*arrays, mask=mask)

    arrays = normal(3, *X.shape, dtype=X.dtype)
    want = attend(mask_mod(0, 0, *np.ogrid[:4096, :4096]), implementation="xla")
    assert_close(attend(None, mask_mod=mask_mod, implementation=implementation), want)
