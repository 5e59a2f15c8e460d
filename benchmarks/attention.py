"""Checks attention's results, then times it beside every installed baseline."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import timing
from benchmarks.attention_implementations import Implementation, baselines, ours
from benchmarks.attention_workloads import GRID, LAYERS, OPTIONS, Workload
from benchmarks.overrides import CompilePool
from benchmarks.record import BACKWARD, BOTH, FORWARD, OURS, Row, failure_reason

WORKLOADS = GRID + LAYERS + OPTIONS
_FLOPS = {FORWARD: 1.0, BACKWARD: 2.5, BOTH: 3.5}


class Programs:
    """An implementation's compiled passes. Making one only compiles, so several can be made at once."""

    def __init__(self, implementation: Implementation, passes: tuple[str, ...], **compiler_options: Any) -> None:
        self.implementation, self.passes, self.failures = implementation, {}, {}
        workload = implementation.workload
        primals, extras, output_grad = map(
            jax.eval_shape, (workload.primals, implementation.extras, workload.output_grad)
        )

        def build(function: Callable[..., Any], *types: Any) -> Any:
            return jax.jit(function).lower(*types).compile(compiler_options)

        def with_pullback(primals: Any, extras: Any) -> Any:
            return jax.vjp(lambda primals: implementation.attend(**primals, **extras), primals)

        def both(primals: Any, extras: Any, output_grad: jax.Array) -> Any:
            output, pullback = with_pullback(primals, extras)
            return output, pullback(output_grad)[0]

        for name in passes:
            try:
                if name == FORWARD:
                    self.passes[name] = build(
                        lambda primals, extras: implementation.attend(**primals, **extras), primals, extras
                    )
                elif name == BACKWARD:
                    self.forward_with_residuals = build(with_pullback, primals, extras)
                    self.passes[name] = build(
                        lambda pullback, x: pullback(x)[0], self.forward_with_residuals.out_info[1], output_grad
                    )
                else:
                    self.passes[name] = build(both, primals, extras, output_grad)
            except Exception as error:
                self.failures[name] = failure_reason(error)

    def calls(self) -> dict[str, Callable[[], Any]]:
        primals, extras, output_grad = _data(self.implementation)
        arguments = {FORWARD: (primals, extras), BOTH: (primals, extras, output_grad)}
        if BACKWARD in self.passes:
            arguments[BACKWARD] = (self.forward_with_residuals(primals, extras)[1], output_grad)
        return {name: functools.partial(program, *arguments[name]) for name, program in self.passes.items()}


@functools.lru_cache(1)
def _random(workload: Workload) -> tuple[dict[str, jax.Array], jax.Array]:
    return workload.primals(), workload.output_grad()


def _data(implementation: Implementation) -> tuple[dict[str, jax.Array], dict[str, jax.Array], jax.Array]:
    primals, output_grad = _random(implementation.workload)
    if implementation.query_factor != 1:
        primals = {**primals, "query": primals["query"] * implementation.query_factor}
    return primals, jax.device_put(implementation.extras()), output_grad


class Benchmark:
    def __init__(self, workload: Workload, submit: Callable[..., Any]) -> None:
        """`submit` is that of an executor, on which the compiling starts."""
        self.workload = workload
        self.passes = (FORWARD, BACKWARD, BOTH) if workload.is_in_grid else (BOTH,)
        implementations = {OURS: ours(workload), **dict(baselines(workload))}
        self._compiling = {name: submit(Programs, x, self.passes) for name, x in implementations.items()}
        sample = dataclasses.replace(
            workload, batch=1, heads=workload.heads // workload.key_heads, key_heads=1, dtype=jnp.float32
        )
        exact = ours(sample, "xla")
        exact = exact._replace(attend=functools.partial(exact.attend, precision="highest"))
        self._reference = submit(Programs, exact, (BOTH,), xla_gpu_autotune_level=0)

    def run(self) -> list[Row]:
        compiled = {name: future.result() for name, future in self._compiling.items()}
        if compiled[OURS].failures:
            raise RuntimeError(f"{self.workload.name}: {compiled[OURS].failures}")
        calls = {name: programs.calls() for name, programs in compiled.items()}
        error = self._check(compiled[OURS], calls[OURS])
        rows = []
        for name in self.passes:
            seconds = timing.median_seconds({who: own[name] for who, own in calls.items() if name in own})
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
                }
            )
        return rows

    def _check(self, programs: Programs, calls: dict[str, Callable[[], Any]]) -> float:
        """Compares the timed programs' results, for the last sequence and key head, with float32 attention."""
        workload = self.workload
        group = workload.heads // workload.key_heads

        def last(name: str, array: jax.Array) -> jax.Array:
            heads = slice(-1 if name in ("key", "value") else -group, None)
            index = {"bias": (slice(None), heads), "sinks": heads}.get(name, (slice(-1, None), slice(None), heads))
            return array[index].astype(jnp.float32)

        def last_extra(name: str, array: jax.Array) -> jax.Array:
            return array[-group if name == "bias" else -1 :] if array.ndim else array

        primals, extras, output_grad = _data(programs.implementation)
        want_output, want_grads = self._reference.result().passes[BOTH](
            {name: last(name, x) for name, x in primals.items()},
            {name: last_extra(name, x) for name, x in extras.items()},
            last("output", output_grad),
        )
        results = [calls[BOTH](), *([(calls[FORWARD](), calls[BACKWARD]())] if FORWARD in calls else [])]
        pairs = [(last("output", output), want_output) for output, _ in results]
        pairs += [(last(name, x[name]), want_grads[name]) for _, x in results for name in ("query", "key", "value")]
        errors = [float(jnp.linalg.norm(got - want) / jnp.linalg.norm(want)) for got, want in pairs]
        if not all(error < (2e-3 if workload.dtype == jnp.float32 else 1e-2) for error in errors):
            raise RuntimeError(f"{workload.name}: wrong results. Relative errors of the output and gradients: {errors}")
        return max(errors)


def measure(workloads: Sequence[Workload]) -> Iterator[Row]:
    # All compiling ends before any timing, since XLA tunes its kernels on the GPU.
    with CompilePool() as pool:
        benchmarks = [Benchmark(workload, pool.submit) for workload in workloads]
    for benchmark in benchmarks:
        yield from benchmark.run()
