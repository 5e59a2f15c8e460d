"""Times many steps of decoding inside one jitted loop, beside every installed baseline and a plain copy."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.attention_workloads import normal
from benchmarks.decode_workloads import (
    BASELINES,
    KEY_HEADS,
    SIZE,
    Implementation,
    Workload,
    implementations,
    page_table,
)
from benchmarks.overrides import CompilePool
from benchmarks.record import Row


def arguments(workload: Workload, implementation: Implementation, layers: Any) -> tuple[Any, ...]:
    table = implementation.page_size and jnp.asarray(page_table(workload, implementation.page_size))
    stored = jax.tree.map(lambda x: x.astype(implementation.dtype), layers)
    return workload.query(), stored, jnp.asarray(workload.lengths), table


def lower(workload: Workload, implementation: Implementation) -> Any:
    """The program gives the first layer's output, to be checked, and the last one's."""

    def loop(query: jax.Array, layers: list[Any], lengths: jax.Array, table: Any) -> Any:
        def step(_: jax.Array, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
            # Real queries and lengths change with each step, so nothing that follows from them may leave the loop.
            output, _, own_lengths = jax.lax.optimization_barrier((query, *state[1:]))
            outputs = []
            for layer in range(workload.layers):
                # Each layer's output is the next one's query, so that no two overlap.
                output = implementation.attend(output, *layers[layer % len(layers)], own_lengths, table)
                outputs.append(output)
            return outputs[0], output, own_lengths

        return jax.lax.fori_loop(0, workload.steps, step, (query, query, lengths))[:2]

    return jax.jit(loop).lower(*jax.eval_shape(lambda: arguments(workload, implementation, workload.caches())))


def check(name: str, got: jax.Array, query: Any, layers: Any, lengths: Any, table: Any) -> None:
    """Compares the last sequence's last query with attention in NumPy."""
    last = slice(-1, None) if table is None else table[-1]
    pools = (x if table is None else x.reshape(table.size, -1, *x.shape[2:]) for x in layers[0])
    key, value = (np.asarray(x[last], np.float32).reshape(-1, *x.shape[2:])[: int(lengths[-1])] for x in pools)
    rows = np.asarray(query[-1, -1], np.float32).reshape(KEY_HEADS, -1, SIZE)
    weights = np.exp(rows @ key.transpose(1, 2, 0) * SIZE**-0.5)
    want = (weights / weights.sum(-1, keepdims=True)) @ value.swapaxes(0, 1)
    error = np.linalg.norm(np.asarray(got[-1, -1], np.float32).ravel() - want.ravel()) / np.linalg.norm(want)
    if not error < 1e-2:
        raise RuntimeError(f"{name}: wrong results, with a relative error of {error}.")


def _microseconds(workload: Workload, programs: Mapping[str, tuple[Implementation, Any]]) -> dict[str, float]:
    layers, calls = workload.caches(), {}
    for name, (implementation, program) in programs.items():
        own = arguments(workload, implementation, layers)
        calls[name] = functools.partial(program, *own)
        if not name.startswith(BASELINES):
            check(f"{workload.name}, {name}", calls[name]()[0], *own)
    times: dict[str, float] = {}
    for name, seconds in timing.median_seconds(calls).items():
        each = 1e6 * seconds / (workload.steps * workload.layers)
        times[name.split(",")[0]] = min(each, times.get(name.split(",")[0], each))
    return times


def copy_bandwidth() -> float:
    """Bytes read and written in a second, by the driver's copy or by a kernel, whichever is faster."""
    array, result = (normal(seed, (2**30,), jnp.bfloat16) for seed in range(2))

    def call(function: Callable[..., jax.Array]) -> jax.Array:
        nonlocal result
        result = function(result, array)
        return result

    # Each call writes over the last one's result, since allocating one would take longer than the copy.
    jit = functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
    functions = {"copy": jit(lambda _, x: jnp.copy(x)), "negative": jit(lambda _, x: -x)}
    seconds = timing.median_seconds({name: functools.partial(call, x) for name, x in functions.items()})
    return 2 * array.nbytes / min(seconds.values())


def measure(workloads: Sequence[Workload], implementations: Callable[..., Any] = implementations) -> Iterator[Row]:
    with CompilePool() as pool:
        compiling = [
            {name: (x, pool.submit(lower(workload, x).compile)) for name, x in implementations(workload)}
            for workload in workloads
        ]
    bandwidth = copy_bandwidth()
    for workload, futures in zip(workloads, compiling, strict=True):
        programs = {name: (x, future.result()) for name, (x, future) in futures.items()}
        yield {
            "workload": workload.name,
            "bytes": workload.bytes,
            "microseconds": _microseconds(workload, programs),
            "copy_bytes_per_second": bandwidth,
        }
