"""The recipes for serving give what attention over each whole sequence gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests.accuracy import assert_close
from tests.attention.cases import ints, normal
from tests.machine import ROUTES
from tests.test_docs import ROOT, blocks

PAGE = 16
whole = jax.jit(functools.partial(jax_hopper.attention, implementation="xla"))


@pytest.fixture(params=ROUTES)
def recipes(request, monkeypatch):
    """The page's functions, by name."""
    code, names = "\n".join(blocks(ROOT / "docs/serving.md", "python")), {}
    jax.eval_shape(lambda: exec(code, names))
    named = functools.partial(jax_hopper.paged_attention, implementation=request.param)
    monkeypatch.setattr(jax_hopper, "paged_attention", named)
    return {name: jax.jit(names[name]) for name in ("decode_with_prefix", "verify", "accept")}


def test_a_prefix_read_once_gives_what_shared_pages_give(recipes):
    pools, query = normal(2, 42, PAGE, 2, 64), normal(20, 1, 4, 64)
    prefix, table, lengths = ints(41, 40), np.arange(40).reshape(20, 2), np.arange(1, 21)
    shared = np.concatenate([np.tile(prefix, (20, 1)), table], 1)
    want = whole(query, *pools[:, shared].reshape(2, 20, -1, 2, 64), key_value_seq_lengths=lengths + 2 * PAGE)
    assert_close(jax.jit(jax_hopper.paged_attention)(query, *pools, shared, lengths + 2 * PAGE), want)
    assert_close(recipes["decode_with_prefix"](query, pools, prefix, table, lengths), want)


def test_each_draft_of_a_tree_sees_its_own_path_and_the_accepted_ones_stay(recipes):
    paths, held, table = ([0], [0, 1], [0, 2], [0, 2, 3]), ints(30, 0), ints([5, 0, 3], [1, 4, 2])
    ancestors = np.array([[draft in path for draft in range(4)] for path in paths])
    past, drafts, query = normal(2, 2, 30, 2, 64), normal(2, 2, 4, 2, 64)[::-1], normal(2, 4, 4, 64)
    empty, append = jnp.full((6, PAGE, 2, 64), jnp.nan, jnp.bfloat16), jax.jit(jax_hopper.append_pages)
    pools = [append(append(empty, x, table, held), y, table, held + 4) for x, y in zip(past, drafts, strict=True)]

    def along(sequence, path):
        tokens = np.concatenate([past[:, sequence, : held[sequence]], drafts[:, sequence, path]], 1)
        return whole(query[sequence, path[-1:]], *tokens)[0]

    got = recipes["verify"](query, pools, table, held + 4, ancestors)
    assert_close(got, np.array([[along(sequence, path) for path in paths] for sequence in range(2)]))
    chosen = table, held + 4, ints([0, 2, 3], [0, 1, 0]), ints(3, 2)
    (keys, lengths), (values, _) = (recipes["accept"](*own, *chosen) for own in zip(pools, drafts, strict=True))
    again = jax.jit(jax_hopper.paged_attention)(query[[0, 1], [3, 1], None], keys, values, table, lengths)
    assert_close(again[:, 0], np.array([along(0, paths[3]), along(1, paths[1])]))
