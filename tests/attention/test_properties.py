"""Seeded random shapes and combinations of features."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests import machine
from tests.attention import judge
from tests.attention.draws import random_options


def random_call(seed, dtypes):
    rng = np.random.default_rng(seed)
    batch = tuple(map(int, rng.integers(1, 3, rng.integers(0, 3))))
    key_heads, group = map(int, rng.integers(1, 3, 2))
    queries, keys = map(int, rng.integers(8, 200, 2))
    size, value_size = map(int, rng.choice([16, 40, 64, 128, 192, 256], 2))
    shape = (batch, queries, keys, key_heads * group, key_heads, size, value_size if rng.random() < 0.3 else size)
    options = random_options(rng, batch, key_heads * group, queries, keys)
    return judge.random_call(*shape, dtype=dtypes[rng.integers(len(dtypes))], seed=seed, **options)


@pytest.mark.parametrize("implementation", [None, *machine.KERNELS])
@pytest.mark.parametrize(
    "seed", [seed if seed < (3 if machine.why_no_kernel() else 5) else machine.thorough(seed) for seed in range(24)]
)
def test_random_calls_meet_the_accuracy_rule(seed, implementation):
    dtypes = (jnp.bfloat16, np.float16) + (np.float32,) * (implementation != "hopper")
    judge.check(random_call(seed, dtypes), implementation)
