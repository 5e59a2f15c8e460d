"""Calls with no gradient, over a contiguous or a paged cache, held to the accuracy rule of attention."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_hopper
from tests.attention import judge
from tests.attention.cases import ints


@dataclasses.dataclass
class Inference:
    attend: Callable
    call: judge.Call  # The same, as a call of `attention`.
    arrays: dict
    options: dict

    def function(self, implementation):
        options = {**self.options, "return_residual": True, "implementation": implementation}
        return jax.jit(lambda arrays: self.attend(**arrays, **options))

    def check(self, implementation):
        results = jax.device_get(self.function(implementation)(self.arrays))
        judge.assert_accurate(self.call, dict(zip(("output", "residual"), results, strict=True)))


def contiguous(call):
    arrays = {name: x for name, x in call.arrays.items() if not name.endswith("_grad")}
    return Inference(jax_hopper.attention, call, arrays, call.options)


def paged(page_size, lengths, T=1, stored=None, scales=None, N=4, K=2, D=64, Dv=None, dtype=jnp.bfloat16, **options):
    """Pages lie in no order. Whatever no query sees holds NaN, or in the table a wild number.

    A tuple for `T` gives each sequence its own number of queries. With a `value_size` of `Dv`, the cache is latent.
    """
    own = {name: options.pop(name) for name in options.keys() & {"value_size"}}
    lengths, counts, rng = ints(*lengths), np.array(T, np.int32), np.random.default_rng(3)
    batch, each, offset = len(lengths), -(-int(lengths.max()) // page_size) + 1, lengths - counts
    placed = {"is_causal": True, "query_offset": offset, "key_value_seq_lengths": lengths}
    placed |= {"query_seq_lengths": counts} if counts.ndim else {}
    call = judge.random_call((batch,), int(counts.max()), each * page_size, N, K, D, Dv, dtype, **placed | options)
    table = rng.permutation(batch * each + 2)[: batch * each].reshape(batch, each).astype(np.int32)
    positions, behind = np.arange(each * page_size), (options.get("local_window_size") or (10**6,))[0]
    is_live = (positions < lengths[:, None]) & (positions // page_size >= (offset[:, None] - behind) // page_size)
    arrays = {"query": call.arrays["query"], "lengths": lengths}
    for name, kind, scale in zip(("key", "value"), stored or (dtype,) * 2, scales or (None,) * 2, strict=True):
        tokens = call.arrays[name].astype(kind)
        call.arrays[name] = tokens.astype(np.float64) * np.reshape(1 if scale is None else scale, (-1, 1))
        pool = np.full((batch * each + 2, page_size, *tokens.shape[2:]), np.nan, kind)
        pool[table] = np.where(is_live[..., None, None], tokens, pool.flat[0]).reshape(*table.shape, *pool.shape[1:])
        arrays |= {f"{name}_pages": pool, f"{name}_scale": scale}
    if own:
        call.arrays["value"] = call.arrays["key"][..., :Dv]
        arrays |= {"value_pages": None, "value_scale": None}
    wild = rng.choice(ints(-1, 2**31 - 1, -(2**31), *range(9)), table.shape)
    arrays["page_table"] = np.where(is_live[:, ::page_size], table, wild)
    return Inference(jax_hopper.paged_attention, call, arrays, options | own)


def latent(page_size, lengths, N=16, K=1, D=576, Dv=512, **options):
    return paged(page_size, lengths, N=N, K=K, D=D, Dv=Dv, value_size=Dv, **options)


def ragged(page_size, lengths, counts, spare=3, **options):
    """It takes and gives padded arrays, like the judge. The `spare` rows past the last sequence hold NaN."""
    case = paged(page_size, lengths, tuple(counts), **options)
    is_live = np.arange(max(counts)) < ints(*counts)[:, None]
    live, sinks = np.nonzero(is_live), options.get("sinks", -np.inf)

    def attend(query, **others):
        rows = jax.tree.map(lambda x: jnp.pad(x[live], [(0, spare), (0, 0), (0, 0)], constant_values=jnp.nan), query)
        return [
            jnp.full(is_live.shape + x.shape[1:], fill, x.dtype).at[live].set(x[: sum(counts)])
            for x, fill in zip(jax_hopper.ragged_paged_attention(rows, **others), (0, sinks), strict=True)
        ]

    return Inference(attend, case.call, case.arrays | {"query_lengths": ints(*counts)}, case.options)
