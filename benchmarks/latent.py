"""Decoding from a paged latent cache of DeepSeek's shape, beside XLA on a contiguous one."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jax_hopper
from benchmarks import autotune, decode, looping, timing
from benchmarks.attention_workloads import normal
from benchmarks.record import OURS, Row

SIZE, VALUE_SIZE, XLA = 576, 512, "XLA"


@dataclasses.dataclass(frozen=True)
class Workload:
    heads: int
    page_size: int = 64
    batch: int = 64
    length: int = 8192
    calls: int = 32

    @property
    def name(self) -> str:
        return f"B={self.batch} S={self.length}, {self.heads} heads, pages of {self.page_size}"


FEW_HEADS, MANY_HEADS = Workload(16), Workload(128)
WORKLOADS = [FEW_HEADS, Workload(64), MANY_HEADS, Workload(16, 16), Workload(128, 16), Workload(128, 64, 4, 32768)]


def _ours(query: jax.Array, pool: jax.Array, table: jax.Array, lengths: jax.Array) -> jax.Array:
    return jax_hopper.paged_attention(query, pool, None, table, lengths, value_size=VALUE_SIZE)


def _xla(query: jax.Array, cache: jax.Array) -> jax.Array:
    scores = jnp.einsum("btnd,bsd->btns", query, cache, preferred_element_type=jnp.float32) * SIZE**-0.5
    # Cutting the result spares a copy of the values.
    return jnp.einsum("btns,bsd->btnd", jax.nn.softmax(scores).astype(cache.dtype), cache)[..., :VALUE_SIZE]


def _calls(workload: Workload) -> dict[str, timing.Function]:
    pages = workload.batch * workload.length // workload.page_size
    query = normal(0, (workload.batch, 1, workload.heads, SIZE), jnp.bfloat16)
    pool = normal(1, (pages, workload.page_size, 1, SIZE), jnp.bfloat16)
    table = jnp.asarray(np.random.default_rng(0).permutation(pages).reshape(workload.batch, -1), jnp.int32)
    forms = {
        OURS: (_ours, query, pool, table, jnp.full(workload.batch, workload.length, jnp.int32)),
        XLA: (_xla, query, pool[table].reshape(workload.batch, -1, SIZE)),
    }
    calls: dict[str, timing.Function] = {
        name: functools.partial(jax.jit(looping.repeated(function, workload.calls)), *arguments)
        for name, (function, *arguments) in forms.items()
    }
    if not (error := float(autotune.relative_error(calls[OURS](), calls[XLA]()))) < 1e-2:
        raise RuntimeError(f"{workload.name}: wrong results, with a relative error of {error}.")
    return calls


def measure(workloads: Sequence[Workload]) -> Iterator[Row]:
    bandwidth = decode.copy_bandwidth()
    for workload in workloads:
        seconds, tokens = timing.median_seconds(_calls(workload)), workload.batch * workload.length
        yield {
            "workload": workload.name,
            "microseconds": {name: 1e6 * total / workload.calls for name, total in seconds.items()},
            "bytes": 2 * tokens * SIZE,
            "flops": 2 * tokens * workload.heads * (SIZE + VALUE_SIZE),
            "copy_bytes_per_second": bandwidth,
        }
