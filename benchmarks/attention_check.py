"""Compares a timed program's results, for the last sequence and key head, with float32 attention."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.attention_implementations import Implementation, ours
from benchmarks.attention_workloads import Workload
from benchmarks.autotune import relative_error
from benchmarks.record import FORWARD

_BY_HEAD = ("sinks", "slopes", "by_distance")


def _name(path: Any) -> str | None:
    return getattr(path[-1], "key", None) if path else None


def _sample(workload: Workload, arrays: Any) -> Any:
    def last(path: Any, array: jax.Array) -> jax.Array:
        name = _name(path)
        if not array.ndim:
            return array
        if name in ("mask", "segment_ids", "key_value_seq_lengths"):
            return array[-1:]
        heads = slice(-1 if name in ("key", "value") else -(workload.heads // workload.key_heads), None)
        if name == "chosen":
            return array[-1:, heads]
        index = {"bias": (..., heads, slice(None), slice(None))} | dict.fromkeys(_BY_HEAD, heads)
        return array[index.get(name, (slice(-1, None), slice(None), heads))].astype(jnp.float32)

    return jax.tree.map_with_path(last, arrays)


def compile_errors(implementation: Implementation, direction: str) -> Any:
    """A program that takes the arguments of a pass and its result, and gives the error of each array in that result."""
    workload = implementation.workload
    exact = ours(workload, "xla")
    exact = exact._replace(attend=functools.partial(exact.attend, precision="highest"))
    own, reference = (x.forward if direction == FORWARD else x.both for x in (implementation, exact))

    def errors(arguments: Any, result: Any) -> list[jax.Array]:
        each = jax.tree.map(relative_error, _sample(workload, result), reference(*_sample(workload, arguments)))
        # Those gradients are sums over the batch, which the sample lacks.
        return [error for path, error in jax.tree.leaves_with_path(each) if _name(path) not in ("bias", *_BY_HEAD)]

    arguments = implementation.types()[: 2 if direction == FORWARD else 3]
    return jax.jit(errors).lower(arguments, jax.eval_shape(own, *arguments)).compile({"xla_gpu_autotune_level": 0})


def largest_error(workload: Workload, errors: list[jax.Array]) -> float:
    """It raises if that is beyond the bound for the workload."""
    bound = 2e-3 if workload.dtype == jnp.float32 else 2e-2 if workload.derivative else 1e-2
    values = [float(error) for error in errors]
    if not all(value < bound for value in values):
        raise RuntimeError(f"{workload.name}: wrong results, with relative errors of {values}.")
    return max(values)
