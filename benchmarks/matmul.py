"""Checks the matrix products' results, then times them beside XLA's."""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import memory, products, timing
from benchmarks.contenders import OURS
from benchmarks.products import DENSE, XLA, Workload
from benchmarks.record import Row


def _compile(workload: Workload, name: str) -> Any:
    """None if the program cannot fit in the GPU's memory."""
    lowered = jax.jit(workload.programs[name]).lower(*jax.eval_shape(workload.arguments))
    # XLA may copy the rows once for each group, and would run that while it tunes.
    if name == XLA and workload.sizes is not None and not memory.fits(lowered):
        return None
    return lowered.compile(products.COMPILER_OPTIONS.get(name))


def _compile_check(workload: Workload) -> Any:
    def error(arguments: Any, result: Any) -> jax.Array:
        pairs = workload.check(arguments, result)
        return jnp.max(jnp.stack([jnp.linalg.norm(got - want) / jnp.linalg.norm(want) for got, want in pairs]))

    arguments = jax.eval_shape(workload.arguments)
    return jax.jit(error).lower(arguments, jax.eval_shape(workload.programs[OURS], *arguments)).compile(memory.UNTUNED)


def _measure(workload: Workload, programs: dict[str, Any], check: Any) -> Row:
    arguments = workload.arguments()
    calls = {name: functools.partial(program, *arguments) for name, program in programs.items() if program}
    errors = {name: float(check(arguments, call())) for name, call in calls.items() if name != DENSE}
    if not errors[OURS] < 5e-3:
        raise RuntimeError(f"{workload.name}: wrong results. The relative error is {errors[OURS]}.")
    return {
        "workload": workload.name,
        "tflops": {name: workload.flops / seconds / 1e12 for name, seconds in timing.race(calls).items()},
        "relative_errors": errors,
        "out_of_memory": [name for name in programs if name not in calls],
    }


def measure(workloads: Sequence[Workload]) -> Iterator[Row]:
    # All compiling ends before any timing, since XLA tunes its kernels on the GPU.
    with ThreadPoolExecutor() as pool:
        programs = [{name: pool.submit(_compile, each, name) for name in each.programs} for each in workloads]
        checks = [pool.submit(_compile_check, each) for each in workloads]
    for workload, futures, check in zip(workloads, programs, checks, strict=True):
        yield _measure(workload, {name: future.result() for name, future in futures.items()}, check.result())
