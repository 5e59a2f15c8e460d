"""The blocks that a window and lengths leave, against every pair that they hold."""

import jax
import numpy as np
import pytest

from jax_hopper.spec.attention.params import Inputs, Options

pytest.importorskip("triton")
from jax_hopper.kernels.attention import block_sparsity, padding
from jax_hopper.kernels.attention.summaries import Summary

T, S, TILE = 11, 14, (4, 3)


@pytest.mark.parametrize("seed", range(60))
def test_lists_and_live_keys_are_exact(seed):
    rng = np.random.default_rng(seed)
    left, right, query_length = (None if rng.random() < 0.3 else int(rng.integers(x, 16)) for x in (-6, -6, -1))
    key_length = int(rng.integers(-1, 17))
    options = Options(left, right, 1.0, None, 0.0, None, False, None)
    arrays = (jax.ShapeDtypeStruct((length, 1, 8), np.float32) for length in (T, S, S))
    given_lengths = {"query_length": query_length, "key_length": key_length}
    inputs = Inputs(*arrays, **jax.tree.map(np.int32, given_lengths))
    query, key = np.ogrid[:T, :S]
    shown = (key < key_length) & (query < (T if query_length is None else query_length))
    shown &= (left is None or key - query >= -left) & (right is None or key - query <= right)
    np.testing.assert_array_equal(padding.live_keys(Summary(), options, inputs), shown.any(0))

    blocks = np.pad(np.pad(shown, ((0, 1), (0, 0)), "edge"), ((0, 0), (0, 1))).reshape(3, TILE[0], 5, TILE[1])
    kinds, some, every = (
        block_sparsity.classify(Summary(), options, inputs, TILE)[0],
        blocks.any((1, 3)),
        blocks.all((1, 3)),
    )
    for own, visited, full in ((kinds, some, every), (kinds.T, some.T, every.T)):
        lists, counts = map(np.asarray, block_sparsity.tile_lists(options, inputs, own))
        for entries, count, ids, is_full in zip(lists, counts, map(np.flatnonzero, visited), full, strict=True):
            np.testing.assert_array_equal(entries[:count], 2 * ids + ~is_full[ids])
            assert (entries[count:] & 1).all()
