"""The blocks that a window and lengths leave, against every pair that they hold, and their lists."""

import jax
import numpy as np
import pytest

from jax_hopper.spec.attention.params import Inputs, Options
from tests.machine import PORTABLE

pytest.importorskip("triton")
from jax_hopper.kernels.attention import block_lists, block_sparsity, padding
from jax_hopper.kernels.attention.summaries import Summary
from jax_hopper.toolchain import target

T, S, TILE = 11, 14, (4, 3)


@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize("seed", range(60))
def test_kinds_and_live_keys_are_exact(seed, is_paged):
    rng = np.random.default_rng(seed)
    left, right, query_length = (None if rng.random() < 0.3 else int(rng.integers(x, 16)) for x in (-6, -6, -1))
    key_length = int(rng.integers(-1, 17))
    options = Options(left, right, 1.0, None, 0.0, None, False, None)
    arrays = (jax.ShapeDtypeStruct((length, 1, 8), np.float32) for length in (T, S, S))
    given_lengths = {"query_length": query_length, "key_length": key_length}
    inputs = Inputs(*arrays, **jax.tree.map(np.int32, given_lengths))
    query, key = np.ogrid[:T, :S]
    if is_paged:
        # Its window is traced, and its queries have no length.
        options, query_length = Options(None, None, 1.0, None, 0.0, None, False, None, page_size=2), None
        bounds = {"key_start": left and -left, "key_stop": None if right is None else right + 1}
        ranges = jax.tree.map(lambda bound: np.int32(query[:, 0] + bound), bounds)
        inputs = inputs._replace(page_table=np.zeros(S // 2, np.int32), query_length=None, **ranges)
    shown = (key < key_length) & (query < (T if query_length is None else query_length))
    shown &= (left is None or key - query >= -left) & (right is None or key - query <= right)
    np.testing.assert_array_equal(padding.live_keys(Summary(), options, inputs), shown.any(0))

    blocks = np.pad(np.pad(shown, ((0, 1), (0, 0)), "edge"), ((0, 0), (0, 1))).reshape(3, TILE[0], 5, TILE[1])
    kinds = block_sparsity.classify(Summary(), options, inputs, TILE)[0]
    np.testing.assert_array_equal(kinds, blocks.any((1, 3)).astype(int) + blocks.all((1, 3)))


@pytest.mark.parametrize("implementation", [PORTABLE])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 5, 6), (1, 8, 256), (2, 3, 601)], ids=str)
def test_lists_have_the_visited_blocks_in_order_and_then_the_empty_ones(shape, transposed, implementation):
    kinds = np.random.default_rng(0).integers(0, 3, shape, np.int32)
    kinds[..., 1:2, :] = 0
    lists = jax.jit(lambda x: block_lists.of(target.resolve(), x, transposed))(kinds.mT if transposed else kinds)
    order, (tiles, blocks) = np.argsort(kinds == 0, stable=True), shape[-2:]
    is_partial = np.take_along_axis(kinds, order, -1) != 2
    np.testing.assert_array_equal(lists.entries[..., :tiles, :blocks], 2 * order + is_partial)
    np.testing.assert_array_equal(lists.counts[..., :tiles], (kinds != 0).sum(-1))
