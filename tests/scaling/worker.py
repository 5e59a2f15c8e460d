"""One process of test_processes.py. Its arguments are the coordinator's address and its own number."""

import functools
import sys

import jax
import numpy as np

import jax_hopper
from tests.accuracy import assert_close, gradients
from tests.scaling import cases, rings

# The axis "data" runs across the processes.
PAIRS = [
    ("batch and heads", "Auto"),
    ("shards that cut groups of heads", "Explicit"),
    ("depth before a gate", "Auto"),
    ("rows", "shard_map"),
]


def assert_own_shards_close(got, want):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        for shard in ours.addressable_shards:
            assert_close(shard.data, np.asarray(theirs)[shard.index])
    print("agrees")


def main(address, process):
    jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    assert (jax.local_device_count(), jax.device_count()) == (2, 4)
    for name, style in PAIRS:
        case = cases.CASES[name]
        with case.sharded(style) as (_, both, arguments):
            compiled = both.lower(*arguments).compile()
            got = compiled(*arguments)
        assert set(cases.collectives(compiled)) == case.backward
        assert_own_shards_close(got, case.on_one_device)

    mesh, arrays = rings.mesh(4), [cases.normal(2, 32, heads, 16, seed=seed) for seed, heads in enumerate((4, 2, 2))]
    spec = jax.P(None, "ring")
    ring = functools.partial(jax_hopper.ring_attention, axis_name="ring", layout="zigzag", is_causal=True)
    placed = [cases.place(jax_hopper.to_zigzag(x, 4), jax.NamedSharding(mesh, spec)) for x in arrays]
    compiled = (
        jax.jit(gradients(jax.shard_map(ring, mesh=mesh, in_specs=spec, out_specs=spec))).lower(*placed).compile()
    )
    assert set(cases.collectives(compiled)) == {"collective-permute"}
    want = jax.jit(gradients(functools.partial(jax_hopper.attention, is_causal=True, implementation="xla")))(*arrays)
    assert_own_shards_close(compiled(*placed), [jax_hopper.to_zigzag(np.asarray(x), 4) for x in want])


if __name__ == "__main__":
    main(*sys.argv[1:])
