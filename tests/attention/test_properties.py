"""Seeded random shapes and combinations of features."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests import machine
from tests.attention import judge


def random_options(rng, batch, heads, queries, keys):
    """Each feature is on in about one call in four."""

    def broadcast_shape():
        return (*(size if rng.random() < 0.6 else 1 for size in (*batch, heads, queries)), keys)

    def integers(low, high, *shape):
        return rng.integers(low, high, (*batch, *shape), np.int32)

    features = {
        "is_causal": lambda: True,
        "local_window_size": lambda: (int(rng.integers(3, 150)), int(rng.integers(0, 150))),
        "query_offset": lambda: int(rng.integers(-9, keys)) if rng.random() < 0.5 else integers(-9, keys),
        "query_seq_lengths": lambda: integers(0, queries + 9),
        "key_value_seq_lengths": lambda: integers(0, keys + 9),
        "segment_ids": lambda: tuple(np.sort(integers(-1, 3, length)) for length in (queries, keys)),
        "key_ranges": lambda: (integers(-9, keys // 2 + 1, queries), integers(keys // 2, keys + 9, queries)),
        "mask": lambda: rng.random(broadcast_shape()) < 0.8,
        "bias": lambda: rng.standard_normal(broadcast_shape(), np.float32),
        "softcap": lambda: float(rng.uniform(1, 30)),
        "scale": lambda: float(rng.uniform(-0.2, 0.2)),
        "return_residual": lambda: True,
        "reproducible": lambda: True,
        "dropout_rate": lambda: 0.5,
    }
    options = {name: draw() for name, draw in features.items() if rng.random() < 0.25}
    if "dropout_rate" in options:
        options |= {
            "dropout_rng": rng.integers(2**32, size=2, dtype=np.uint32),
            "broadcast_dropout": rng.random() < 0.5,
        }
    return options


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
@pytest.mark.parametrize("seed", [seed if seed < 5 else machine.thorough(seed) for seed in range(24)])
def test_random_calls_meet_the_accuracy_rule(seed, implementation):
    dtypes = (jnp.bfloat16, np.float16) + (np.float32,) * (implementation != "hopper")
    judge.check(random_call(seed, dtypes), implementation)
