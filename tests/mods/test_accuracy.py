"""Every implementation, with every derivative, against the functions on whole arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests.machine import INTERPRETING, PORTABLE, thorough
from tests.mods import draws
from tests.mods.cases import CASES, EXACT, causal, normal
from tests.mods.judge import Case

# XLA's form has fewer ways to go wrong than the kernels have.
_FOR_XLA_TOO = ("with every other option", "padding", "undefined where hidden", "shared table, custom derivative")
# The interpreter has its twin in float32.
_SLOW = ("learned",) if INTERPRETING else ()


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        *((name, None) if name in _FOR_XLA_TOO else thorough(name, None) for name in CASES),
        *(
            pytest.param(name, "portable", marks=[*PORTABLE.marks, *[pytest.mark.thorough] * (name in _SLOW)])
            for name in CASES
        ),
    ],
)
def test_results_and_gradients_obey_the_accuracy_rule(name, implementation):
    CASES[name]().check(implementation)


@pytest.mark.parametrize("implementation", [PORTABLE])
@pytest.mark.parametrize("name", ["learned, float32", "with every other option", "undefined where hidden"])
def test_tangents(name, implementation):
    CASES[name]().check_derivatives(implementation, ["forward"])


@pytest.mark.parametrize(("implementation", "modes"), [(None, ["forward over reverse"]), (None, None), ("xla", None)])
@pytest.mark.thorough
def test_second_derivatives(implementation, modes):
    CASES["learned, float32"]().check_derivatives(implementation, modes)


@pytest.mark.parametrize("implementation", [None, PORTABLE])
@pytest.mark.parametrize("seed", [thorough(0), thorough(1), 2, *map(thorough, range(3, 40))])
def test_random_functions(seed, implementation):
    rng = np.random.default_rng(seed)
    call = {"T": int(rng.integers(17, 90)), "S": int(rng.integers(17, 150)), "K": 1, **EXACT}
    Case(*draws.mods(rng), call).check(implementation)


@pytest.mark.parametrize("implementation", [None, PORTABLE])
@pytest.mark.parametrize("bucket", [lambda q, k: jnp.clip(k - q, -1, 1), lambda q, k: k // 300], ids=["pairs", "keys"])
def test_the_gradient_of_a_bfloat16_table_is_added_up_in_float32(bucket, implementation):
    def loss(table):
        def score_mod(score, b, h, q, k):
            return score + table[bucket(q, k)]

        output = jax_hopper.attention(query, key, value, score_mod=score_mod, implementation=implementation)
        return output.sum()

    # The values fall along the keys, so an entry's terms share their sign.
    query, key, value = 0.1 * normal(1, 20, 1, 16), normal(1, 900, 1, 16), np.zeros((1, 900, 1, 16), np.float32)
    value[:, :300] = 1
    got, want = (jax.jit(jax.grad(loss))(jnp.zeros(3, dtype)) for dtype in (jnp.bfloat16, jnp.float32))
    np.testing.assert_allclose(got.astype(np.float32), want, rtol=1e-2)


@pytest.mark.gpu
def test_long_rows_of_many_heads_give_a_shared_table_the_same_gradient_in_every_run():
    def mods(table):
        return {"score_mod": lambda s, b, h, q, k: s + table[jnp.clip(q - k, 0, 31)], "mask_mod": causal}

    case = Case(mods, {"table": normal(32)}, {"T": 1100, "N": 8, "K": 2, "D": 128})
    case.check("portable")
    run = jax.jit(case.both(case.function("portable")))
    assert len({np.asarray(run(case.primals, case.cotangents)["table"]).tobytes() for _ in range(20)}) == 1
