"""Checks attention's results, then times it beside every installed baseline."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from benchmarks import attention_check, failures, looping, memory, timing
from benchmarks.attention_implementations import Implementation, baselines, ours
from benchmarks.attention_workloads import GRID, LAYERS, OPTIONS, Workload
from benchmarks.overrides import CompilePool
from benchmarks.record import BACKWARD, BOTH, FORWARD, OURS, Row, failure_reason

WORKLOADS = GRID + LAYERS + OPTIONS
_FLOPS = {FORWARD: 1.0, BACKWARD: 2.5, BOTH: 3.5}


type Implementations = Callable[[Workload], dict[str, Implementation]]  # By name, ours among them.


class Programs:
    """An implementation's compiled passes. Making one only compiles, so several can be made at once."""

    def __init__(self, implementation: Implementation, passes: tuple[str, ...]) -> None:
        self.implementation, self.passes, self.failures = implementation, {}, {}
        primals, extras, output_grad = implementation.types()

        def build(function: Callable[..., Any], *types: Any, calls: int = implementation.workload.calls) -> Any:
            return jax.jit(looping.repeated(function, calls)).lower(*types).compile(implementation.compiler_options)

        for name in passes:
            try:
                if implementation.foreign:
                    self.passes[name] = implementation.foreign(implementation.workload)
                elif name == FORWARD:
                    self.passes[name] = build(implementation.forward, primals, extras)
                elif name == BACKWARD:
                    self.forward_with_residuals = build(implementation.with_pullback, primals, extras, calls=1)
                    self.passes[name] = build(
                        lambda pullback, x: pullback(x)[0], self.forward_with_residuals.out_info[1], output_grad
                    )
                else:
                    self.passes[name] = build(implementation.both, primals, extras, output_grad)
            except Exception as error:
                self.failures[name] = failure_reason(error)

    def calls(self) -> dict[str, Callable[[], Any]]:
        """Each is run once, since a program that compiles may still lack the memory to run."""
        primals, extras, output_grad = _data(self.implementation)
        arguments = {FORWARD: (primals, extras), BOTH: (primals, extras, output_grad)}
        if BACKWARD in self.passes:
            arguments[BACKWARD] = (self.forward_with_residuals(primals, extras)[1], output_grad)
        calls = {name: functools.partial(program, *arguments[name]) for name, program in self.passes.items()}
        for name, call in calls.items():
            try:
                jax.block_until_ready(call())
            except jax.errors.JaxRuntimeError as error:
                self.failures[name] = failure_reason(error)
        return {name: call for name, call in calls.items() if name not in self.failures}


@functools.lru_cache(1)
def _random(workload: Workload) -> tuple[dict[str, jax.Array], jax.Array]:
    return workload.primals(), workload.output_grad()


def _data(implementation: Implementation) -> tuple[dict[str, jax.Array], dict[str, jax.Array], jax.Array]:
    primals, output_grad = _random(implementation.workload)
    if implementation.query_factor != 1:
        primals = {**primals, "query": primals["query"] * implementation.query_factor}
    return primals, jax.device_put(implementation.extras()), output_grad


class Benchmark:
    def __init__(self, implementations: dict[str, Implementation], submit: Callable[..., Any]) -> None:
        """`submit` is that of an executor, on which the compiling starts."""
        self.workload = workload = implementations[OURS].workload
        self.passes = workload.passes or ((FORWARD, BACKWARD, BOTH) if workload.is_in_grid else (BOTH,))
        self._compiling = {name: submit(Programs, x, self.passes) for name, x in implementations.items()}
        self._errors = submit(attention_check.compile_errors, implementations[OURS], self.passes[-1])

    def run(self) -> list[Row]:
        compiled = {name: future.result() for name, future in self._compiling.items()}
        calls = {name: programs.calls() for name, programs in compiled.items() if programs.passes}
        if compiled[OURS].failures:
            raise RuntimeError(f"{self.workload.name}: {compiled[OURS].failures}")
        error = self._check(calls[OURS])
        rows = []
        for name in self.passes:
            totals = timing.median_seconds({who: own[name] for who, own in calls.items() if name in own})
            seconds = {who: total / self.workload.calls for who, total in totals.items()}
            rates = {
                who: _FLOPS[name] * compiled[who].implementation.workload.forward_flops() / s / 1e12
                for who, s in seconds.items()
            }
            rows.append(
                {
                    "workload": self.workload.name,
                    "pass": name,
                    "milliseconds": 1e3 * seconds[OURS],
                    "tflops": rates,
                    "peers": [who for who in rates if who != OURS and compiled[who].implementation.counts],
                    "refusals": {who: x.failures[name] for who, x in compiled.items() if name in x.failures},
                    "relative_error": error,
                    "temporary_bytes": compiled[OURS].passes[name].memory_analysis().temp_size_in_bytes,
                    "peak_bytes": memory.peak_bytes(compiled[OURS].passes[name]),
                }
            )
        return rows

    def _check(self, calls: dict[str, Any]) -> float:
        whole = calls[self.passes[-1]]
        results = [whole(), *([(calls[FORWARD](), calls[BACKWARD]())] if BACKWARD in calls else [])]
        errors = [error for result in results for error in self._errors.result()(whole.args, result)]
        return attention_check.largest_error(self.workload, errors)


def _beside_every_baseline(workload: Workload) -> dict[str, Implementation]:
    return {OURS: ours(workload), **dict(baselines(workload))}


def measure(workloads: Sequence[Workload], implementations: Implementations = _beside_every_baseline) -> Iterator[Row]:
    # All compiling ends before any timing, since XLA tunes its kernels on the GPU.
    with CompilePool() as pool:
        benchmarks = [Benchmark(implementations(workload), pool.submit) for workload in workloads]
    yield from failures.deferred(benchmark.run for benchmark in benchmarks)
