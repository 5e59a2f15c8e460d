"""A step of continuous batching: 64 decoding steps of uneven length, and one chunk of a prefill."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_hopper
from benchmarks import autotune, looping, timing
from benchmarks.attention_workloads import normal
from benchmarks.decode_workloads import HEADS, KEY_HEADS, SIZE
from benchmarks.record import OURS, Row

TWO_CALLS, SMALL_POOL, DEFAULT = "Two calls", "The smallest pool", "The default call"
WIDE_PAGES = "Bfloat16 pages"
_PAGE_SIZE = 64

type Calls = dict[str, timing.Function]


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    prepare: Callable[["Workload"], Calls]
    steps: int = 64
    chunk: int = 1024
    capacity: int = 8192
    calls: int = 16
    pool_factor: int = 1  # The pool's size, as a multiple of what the sequences have room for.
    dtype: Any = jnp.bfloat16

    @property
    def pages(self) -> int:
        return (self.steps + 1) * self.capacity // _PAGE_SIZE

    def sequences(self, pages: int) -> tuple[jax.Array, ...]:
        """The page table, the lengths and the query lengths. The prefill is last, and fills half of its room."""
        rng = np.random.default_rng(0)
        table = rng.permutation(pages)[: self.pages].reshape(self.steps + 1, -1)
        lengths = [*rng.integers(self.capacity // 16, self.capacity, self.steps), self.capacity // 2]
        return tuple(jnp.asarray(x, jnp.int32) for x in (table, lengths, [1] * self.steps + [self.chunk]))

    def arguments(self) -> tuple[jax.Array, ...]:
        """Of `ragged_paged_attention`."""
        pools = (normal(seed, (self.pages, _PAGE_SIZE, KEY_HEADS, SIZE), self.dtype) for seed in range(2))
        return normal(2, (self.steps + self.chunk, HEADS, SIZE), jnp.bfloat16), *pools, *self.sequences(self.pages)


def _attention(workload: Workload) -> Calls:
    def two_calls(steps: Any, chunk: Any, key: Any, value: Any, table: Any, lengths: Any) -> list[jax.Array]:
        parts = (steps, slice(-1)), (chunk, slice(-1, None))
        return [jax_hopper.paged_attention(query, key, value, table[own], lengths[own]) for query, own in parts]

    query, *cache, counts = workload.arguments()
    parts = query[: workload.steps, None], query[None, workload.steps :]
    ours = jax_hopper.ragged_paged_attention, query, *cache, counts
    return _checked(workload, ours, TWO_CALLS, (two_calls, *parts, *cache))


def _invariant(workload: Workload) -> Calls:
    query, *pools, table, lengths, counts = workload.arguments()
    function: Callable[..., Any]
    arguments: tuple[jax.Array, ...]
    function, arguments = jax_hopper.ragged_paged_attention, (query, *pools, table, lengths, counts)
    if not workload.chunk:
        function, arguments = jax_hopper.paged_attention, (query[:, None], *pools, table[:-1], lengths[:-1])
    ours = functools.partial(function, batch_invariant=True), *arguments
    return _checked(workload, ours, DEFAULT, (function, *arguments))


def _float8(workload: Workload) -> Calls:
    """Every sequence is full, and has a chunk."""
    _, key, value, table, _, _ = workload.arguments()
    query = normal(2, (len(table), workload.chunk, HEADS, SIZE), jnp.bfloat16)
    places = table, jnp.full(len(table), workload.capacity, jnp.int32)
    ours = functools.partial(jax_hopper.paged_attention, key_scale=1.0, value_scale=1.0), query, key, value, *places
    wide = jax_hopper.paged_attention, query, key.astype(query.dtype), value.astype(query.dtype), *places
    return _checked(workload, ours, WIDE_PAGES, wide)


def _checked(workload: Workload, ours: tuple[Any, ...], baseline: str, other: tuple[Any, ...]) -> Calls:
    """Each form is a function and then its arguments."""
    calls: Calls = {
        name: functools.partial(jax.jit(looping.repeated(function, workload.calls)), *arguments)
        for name, (function, *arguments) in ((OURS, ours), (baseline, other))
    }
    got, want = (jnp.concatenate([x.ravel() for x in jax.tree.leaves(call())]) for call in calls.values())
    if not (error := float(autotune.relative_error(got, want))) < 1e-2:
        raise RuntimeError(f"{workload.name}: wrong results, with a relative error of {error}.")
    return calls


def _appending(workload: Workload, pages: int) -> timing.Function:
    @functools.partial(jax.jit, donate_argnums=0)
    def loop(pool: jax.Array, *others: jax.Array) -> jax.Array:
        def step(_: jax.Array, pool: jax.Array) -> jax.Array:
            return jax_hopper.append_pages(*jax.lax.optimization_barrier((pool, *others)))

        return jax.lax.fori_loop(0, workload.calls, step, pool)

    def call() -> jax.Array:
        nonlocal pool
        pool = loop(pool, new, table, lengths, counts)
        return pool

    pool = jnp.zeros((pages, _PAGE_SIZE, KEY_HEADS, SIZE), workload.dtype)
    new = normal(0, (workload.steps + workload.chunk, KEY_HEADS, SIZE), jnp.bfloat16)
    table, lengths, counts = workload.sequences(pages)
    column, slot = divmod(int(lengths[-1]) - 1, _PAGE_SIZE)
    if not np.array_equal(call()[table[-1, column], slot], new[-1].astype(workload.dtype)):
        raise RuntimeError(f"{workload.name}: wrong results, since the last token is not in its slot.")
    return call


def _append(workload: Workload) -> Calls:
    sizes = {OURS: workload.pool_factor * workload.pages, SMALL_POOL: workload.pages}
    return {name: _appending(workload, pages) for name, pages in sizes.items()}


MIXED = Workload("Decoding steps and a prefill chunk", _attention)
APPENDS = [
    Workload(f"Appending to a {name} pool, 16 times as large", _append, calls=256, pool_factor=16, dtype=dtype)
    for name, dtype in (("bfloat16", jnp.bfloat16), ("float8", jnp.float8_e4m3fn))
]
INVARIANT = [
    Workload("Batch-invariant, 64 steps", _invariant, chunk=0),
    Workload("Batch-invariant, 256 steps", _invariant, steps=256, chunk=0),
    Workload("Batch-invariant, 64 steps and a chunk", _invariant),
]
FLOAT8 = [
    Workload(f"Float8 prefill, B={batch} S={keys} T={chunk}", _float8, batch - 1, chunk, keys, dtype=jnp.float8_e4m3fn)
    for batch, keys, chunk in ((4, 8192, 512), (1, 32768, 2048), (8, 2048, 2048), (16, 8192, 64))
]
WORKLOADS = [MIXED, *APPENDS, *INVARIANT, *FLOAT8]


def measure(workloads: Sequence[Workload]) -> Iterator[Row]:
    for workload in workloads:
        seconds = timing.median_seconds(workload.prepare(workload))
        yield {"workload": workload.name, "microseconds": {x: 1e6 * y / workload.calls for x, y in seconds.items()}}
