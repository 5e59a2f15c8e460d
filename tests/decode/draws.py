"""Random calls over a cache."""

import numpy as np

from tests.attention import draws, judge, reference
from tests.decode import calls
from tests.draws import MOST_ELEMENTS, chance, length, one_of
from tests.matmul.cases import E4M3, E5M2

# An output is rounded once, so far fewer rows will do than for a gradient.
_FEWEST_ROWS = 4


def _shape(rng, queries, size):
    """The batch's shape, the keys and both counts of heads. One call in four has a crowded batch."""
    is_crowded = chance(rng, 0.25)
    while True:
        keys = length(rng, queries + 16, 600 if is_crowded else 9000)
        most_problems = 2 * MOST_ELEMENTS // (keys * max(size, queries))
        batch, heads, key_heads = draws.sequences_and_heads(rng, most_problems, is_crowded)
        if heads * queries >= _FEWEST_ROWS:
            return batch, keys, heads, key_heads


def _sinks(rng, heads):
    return {"sinks": 2 * rng.standard_normal(heads, np.float32)} if chance(rng, 0.3) else {}


def contiguous(rng, implementation):
    queries, sizes = length(rng, 1, 16), draws.head_sizes(rng, implementation)
    return over_a_cache(rng, queries, sizes, draws.float_type(rng, implementation))


def few_queries(rng, implementation):
    """Too many for decoding, but often too few to fill the GPU."""
    dtype = draws.float_type(rng, implementation)
    is_wide = implementation != "hopper" and chance(rng, 0.4)
    sizes = draws.wide_sizes(rng, dtype) if is_wide else draws.head_sizes(rng, implementation)
    return over_a_cache(rng, length(rng, 17, 256), sizes, dtype)


def over_a_cache(rng, queries, sizes, dtype):
    batch, keys, heads, key_heads = _shape(rng, queries, max(sizes))
    while True:
        options = draws.random_options(rng, batch, heads, queries, keys)
        # The judge finds dropout's pattern with a square of keys.
        if "dropout_rate" in options and np.prod(batch) * keys**2 > MOST_ELEMENTS:
            continue
        if reference.visible((*batch, heads, queries, keys), options).any(-1).sum() >= _FEWEST_ROWS:
            break
    shape = batch, queries, keys, heads, key_heads, *sizes
    return calls.contiguous(judge.random_call(*shape, dtype, rng.integers(2**32), **options, **_sinks(rng, heads)))


def _lengths_and_options(rng, batch, keys, heads):
    lengths = rng.permutation([keys, *rng.integers(keys + 1, size=int(np.prod(batch)) - 1)])
    features = {
        "local_window_size": (length(rng, 1, keys), 0),
        "softcap": float(rng.uniform(1, 30)),
        "scale": float(rng.uniform(-0.2, 0.2)),
    }
    return lengths, {name: x for name, x in features.items() if chance(rng, 0.3)} | _sinks(rng, heads)


def paged(rng, implementation):
    """One call in four is a prefill, for which the Hopper kernel takes only some pages."""
    queries = length(rng, 17, 300) if chance(rng, 0.25) else length(rng, 1, 16)
    sizes, dtype = draws.head_sizes(rng, implementation), draws.float_type(rng, implementation)
    batch, keys, heads, key_heads = _shape(rng, queries, max(sizes))
    takes_any_page = implementation != "hopper" or queries <= 16
    page_size = one_of(rng, 8, 16, 16, 32, 48, 64, 128, 256, *[1, 7, 20] * takes_any_page)
    lengths, options = _lengths_and_options(rng, batch, keys, heads)
    if chance(rng, 0.5):
        sizes = sizes if takes_any_page else [size + -size % 16 for size in sizes]
        mixed = [(E4M3, dtype)] * takes_any_page
        options["stored"] = one_of(rng, (E4M3, E4M3), (E4M3, E4M3), (E5M2, E5M2), (E4M3, E5M2), *mixed)
        options["scales"] = [
            None if kind == dtype else rng.uniform(0.3, 1.5, one_of(rng, (), key_heads)).astype(np.float32)
            for kind in options["stored"]
        ]
    shape = {"N": heads, "K": key_heads, "D": sizes[0], "Dv": sizes[1]}
    return calls.paged(page_size, lengths, queries, **shape, dtype=dtype, **options)


def over_pages(rng, queries, sizes, dtype):
    batch, keys, heads, key_heads = _shape(rng, queries, max(sizes))
    lengths, options = _lengths_and_options(rng, batch, keys, heads)
    page_size = one_of(rng, 8, 16, 48, 64, 256)
    return calls.paged(
        page_size, lengths, queries, N=heads, K=key_heads, D=sizes[0], Dv=sizes[1], dtype=dtype, **options
    )


def latent(rng, _):
    queries, value_size = one_of(rng, 1, 1, 2, length(rng, 1, 40)), one_of(rng, 512, 512, 256, length(rng, 8, 512))
    size = value_size + -value_size % 8 + one_of(rng, 64, 64, 32, 0)
    batch, keys, heads, _ = _shape(rng, queries, size)
    lengths, options = _lengths_and_options(rng, batch, keys, heads)
    shape = {"N": heads, "D": size, "Dv": value_size, "dtype": draws.float_type(rng, "hopper")}
    return calls.latent(one_of(rng, 8, 16, 48, 64, 64, 256), lengths, T=queries, **shape, **options)
