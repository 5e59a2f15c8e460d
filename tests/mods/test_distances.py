"""The parts of a `score_mod` that are computed once for each distance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_hopper.ops.attention import mods
from jax_hopper.ops.attention.sizes import Sizes
from jax_hopper.spec.attention import mods as plain
from jax_hopper.spec.attention.params import Inputs, Options
from jax_hopper.toolchain import target
from tests.machine import PORTABLE
from tests.mods.cases import normal
from tests.mods.judge import Case, indices

distances = pytest.importorskip("jax_hopper.kernels.attention.distances")
T, S = 5, 9
OFFSETS, TABLE, GATES = np.array([3, -2]), normal(3, 40), normal(2, 20)


def traced(score_mod, positions=None):
    query, key = jnp.zeros((2, T, 3, 1)), jnp.zeros((2, S, 3, 1))
    fields = mods.fields(Sizes((2,), 3, T, S, 1), {"query": query}, positions, OFFSETS, score_mod=score_mod)
    options = Options(None, None, 1.0, None, 0.0, None, False, None, score_mod=fields["score_mod"])
    return options, Inputs(query, key, key, mod_operands=fields["mod_operands"])


def table(*index):
    return jnp.asarray(TABLE)[index]


def gates(*index):
    return jnp.asarray(GATES)[index]


# With how many vectors by distance, and how many other operands, each is left.
FUNCTIONS = {
    "ALiBi": (lambda s, b, h, q, k: s - table(h, 0) * jnp.abs(q - k), 1, 0),
    "relative bias": (lambda s, b, h, q, k: s + table(h, k + 7 + b - q), 1, 0),
    "buckets": (lambda s, b, h, q, k: s + table(h, jnp.log2(1.0 + jnp.abs(k - q)).astype(int)), 1, 0),
    "gain and term": (lambda s, b, h, q, k: s * table(h, q - k) + jnp.sqrt(jnp.abs(q - k)), 2, 0),
    "no score": (lambda s, b, h, q, k: (q - k) / 3, 1, 0),
    "beside a position": (lambda s, b, h, q, k: s + gates(b, q) * (q - k), 1, 1),
    "too many": (lambda s, b, h, q, k: (s + (q - k) / 2) * ((q - k) / 3) + (q - k) % 3, 2, 2),
    "a sum": (lambda s, b, h, q, k: s + (q + k) / 3, 0, 2),
    "a stride": (lambda s, b, h, q, k: s + (q - 2 * k) / 3, 0, 2),
    "reversed": (lambda s, b, h, q, k: s + ((9 - q) - k) / 3, 0, 2),
    "wrapped": (lambda s, b, h, q, k: s + ((q + 126).astype(jnp.int8).astype(int) - k) / 3, 0, 2),
    "twice the query": (lambda s, b, h, q, k: s + (q + q - k) / 3, 0, 2),
    "blocks": (lambda s, b, h, q, k: s + (q // 4 - k // 4) / 3, 0, 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_only_what_is_constant_along_the_diagonals_becomes_a_vector(name):
    function, vectors, others = FUNCTIONS[name]
    rest, parts = distances.split(*traced(function))
    assert (len(parts), len(rest.score_mod.operands)) == (vectors, vectors + others)


def test_positions_in_a_ring_are_not_taken_to_follow_each_other():
    assert not distances.split(*traced(FUNCTIONS["ALiBi"][0], lambda length: jnp.arange(length)[::-1]))[1]


@pytest.mark.parametrize("implementation", [PORTABLE])
@pytest.mark.parametrize("name", [name for name, (_, vectors, _) in FUNCTIONS.items() if vectors])
def test_the_vectors_give_every_pair_its_score(name, implementation):
    function, scores = FUNCTIONS[name][0], normal(2, 3, T, S)

    def by_vectors():
        options, inputs = distances.tabulated(target.resolve(), *traced(function))
        entries = distances.origin.fn(T) + np.arange(S) - np.arange(T)[:, None]
        operands = zip(options.score_mod.operands, plain.operands(options.score_mod, inputs), strict=True)
        return options.score_mod.value(
            scores, *(x[..., 0, entries] if "distances" in own else x for own, x in operands)
        )

    want = jnp.vectorize(function)(scores, *indices((2,), 3, T, S, OFFSETS))
    np.testing.assert_allclose(jax.jit(by_vectors)(), want, 1e-5, 1e-6)


@pytest.mark.parametrize("implementation", [PORTABLE])
@pytest.mark.parametrize("tile", [(64, 16), (16, 64)])
def test_a_tables_gradient_sums_the_diagonals_of_any_tile(tile, implementation, monkeypatch):
    from jax_hopper.kernels.attention import tiling

    monkeypatch.setattr(tiling, "_LARGEST_FIRST", [(*tile, 2)])
    call = {"batch": (1,), "N": 1, "T": 70, "S": 75, "dtype": np.float32, "precision": "highest"}
    Case(lambda x: {"score_mod": lambda s, b, h, q, k: s + x[k - q + 69]}, {"x": normal(144)}, call).check(
        implementation
    )
