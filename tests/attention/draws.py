"""Random calls of attention, with enough results that the accuracy rule does not turn on chance."""

import math

import jax.numpy as jnp
import numpy as np

from tests.attention import judge, reference
from tests.draws import MOST_ELEMENTS, chance, length, one_of

# Errors within a row move together, so it is rows that count.
_FEWEST_ROWS = 64
# For each kind of call, the bounds of its two lengths, in either order.
_LENGTHS = {
    "short": ((1, 16), (1, 1300)),
    "middling": ((40, 1300), (40, 1300)),
    "crowded": ((17, 400), (65, 400)),
    "long": ((1025, 1700), (1025, 1700)),
    "one tile": ((2, 64), (2, 64)),
    "several tiles": ((128, 1200), (128, 1200)),
    "wide": ((65, 700), (65, 700)),
}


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
    if queries == 1:
        options.setdefault("query_offset", 0)
    if "dropout_rate" in options:
        options |= {
            "dropout_rng": rng.integers(2**32, size=2, dtype=np.uint32),
            "broadcast_dropout": rng.random() < 0.5,
        }
    return options


def head_sizes(rng, implementation):
    def size():
        if chance(rng, 0.5):
            return one_of(rng, 32, 64, 64, 128, 128, 256)
        return 8 * int(rng.integers(1, 33)) if implementation == "hopper" else length(rng, 3, 320)

    return (size(), size()) if chance(rng, 0.25) else (size(),) * 2


def wide_sizes(rng, dtype):
    """At least one of them has more than 512 bytes."""
    wide = one_of(rng, 512, length(rng, 512 // np.dtype(dtype).itemsize + 1, 600))
    return one_of(rng, (wide, wide), (wide, wide), (wide, length(rng, 16, 512)), (length(rng, 16, 512), wide))


def float_type(rng, implementation):
    return one_of(rng, jnp.bfloat16, np.float16, jnp.bfloat16 if implementation == "hopper" else np.float32)


def sequences_and_heads(rng, most_problems, is_crowded):
    """The batch's shape, the query heads and the key heads. A crowded batch is as large as it may be."""
    while True:
        batch = tuple(map(int, rng.integers(1, 4, rng.integers(0, 3))))
        key_heads = one_of(rng, 1, 2, 3, 4, 8)
        heads = key_heads * one_of(rng, 1, 1, 2, 3, 4, 7, 8)
        if math.prod(batch) * heads <= max(most_problems, 1):
            return (max(min(most_problems, 600) // heads, 1),) if is_crowded else batch, heads, key_heads


def training(rng, implementation):
    """A crowded call has several hundred tiles, and a long one over 1,024 queries and keys."""
    kind = rng.choice(["short", "middling", "crowded", "long"], p=[0.2, 0.47, 0.18, 0.15])
    return _with_gradients(rng, kind, head_sizes(rng, implementation), float_type(rng, implementation))


def short_sequences(rng, implementation):
    dtype = float_type(rng, implementation)
    sizes = wide_sizes(rng, dtype) if chance(rng, 0.3) else head_sizes(rng, implementation)
    return _with_gradients(rng, one_of(rng, "one tile", "one tile", "short"), sizes, dtype)


def wide_heads(rng, implementation):
    dtype = float_type(rng, implementation)
    return _with_gradients(rng, "wide", wide_sizes(rng, dtype), dtype)


def float32(rng, _):
    sizes = length(rng, 8, 128), length(rng, 8, 128)
    return _with_gradients(rng, "several tiles", one_of(rng, sizes, sizes[:1] * 2, (128, 128)), np.float32)


def _with_gradients(rng, kind, sizes, dtype):
    has_sinks = kind != "long" and chance(rng, 0.2)
    # Only a long call with narrow heads and no features takes three warpgroups.
    is_plain = kind == "long" and chance(rng, 0.35)
    if is_plain or kind == "crowded":
        sizes = tuple(min(size, 64 if is_plain else 128) for size in sizes)
    while True:
        queries, keys = (length(rng, *bounds) for bounds in rng.permutation(_LENGTHS[kind]).tolist())
        keys = queries if chance(rng, 0.3) else keys
        elements = max(queries * keys, (queries + keys) * max(sizes) // 2)
        batch, heads, key_heads = sequences_and_heads(rng, MOST_ELEMENTS // elements, kind == "crowded")
        problems = math.prod(batch) * heads
        # The gradient of the sinks has one number for each head.
        if (has_sinks and heads < 8) or (kind == "crowded" and problems * math.ceil(queries / 128) < 280):
            continue
        options = {} if is_plain else random_options(rng, batch, heads, queries, keys)
        if keys == 1:
            # Otherwise the gradients of query and key are nothing but rounding.
            options["return_residual"] = True
        if _has_enough_results(reference.visible((*batch, heads, queries, keys), options), options, min(sizes)):
            break
    if has_sinks:
        options["sinks"] = 2 * rng.standard_normal(heads, np.float32)
    if dtype == np.float32 and chance(rng, 0.5):
        options["precision"] = "highest"
    return judge.random_call(batch, queries, keys, heads, key_heads, *sizes, dtype, rng.integers(2**32), **options)


def _has_enough_results(seen, options, size):
    """A row that sees one key has no gradient, and neither has a key or an element of the bias that none sees."""
    seen = seen & (seen.sum(-1, keepdims=True) >= min(2, seen.shape[-1]))
    counts = [seen.any(-1).sum(), seen.any((-3, -2)).sum() * size]
    if "bias" in options:
        shared = tuple(axis for axis, extent in enumerate(options["bias"].shape) if extent == 1)
        counts.append(seen.any(shared).sum())
    return min(counts) >= _FEWEST_ROWS
