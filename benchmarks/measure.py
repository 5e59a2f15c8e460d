"""Compiles, checks and times one workload."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import contenders, timing
from benchmarks.contenders import OURS, Contender
from benchmarks.record import refusal
from benchmarks.workloads import Workload

FORWARD, BACKWARD, BOTH = "forward", "backward", "forward and backward"
_FLOPS = {FORWARD: 1.0, BACKWARD: 2.5, BOTH: 3.5}


class Entry:
    """A contender's programs. Making one only compiles, so several can be made at once."""

    def __init__(self, contender: Contender, passes: tuple[str, ...], **compiler_options: Any) -> None:
        self.contender, self.programs, self.refusals = contender, {}, {}
        workload = contender.workload
        primals, extras, output_grad = map(jax.eval_shape, (workload.primals, contender.extras, workload.output_grad))

        def build(function: Callable[..., Any], *types: Any) -> Any:
            return jax.jit(function).lower(*types).compile(compiler_options)

        def with_pullback(primals: Any, extras: Any) -> Any:
            return jax.vjp(lambda primals: contender.attend(**primals, **extras), primals)

        def both(primals: Any, extras: Any, output_grad: jax.Array) -> Any:
            output, pullback = with_pullback(primals, extras)
            return output, pullback(output_grad)[0]

        for name in passes:
            try:
                if name == FORWARD:
                    self.programs[name] = build(
                        lambda primals, extras: contender.attend(**primals, **extras), primals, extras
                    )
                elif name == BACKWARD:
                    self.saving = build(with_pullback, primals, extras)
                    self.programs[name] = build(
                        lambda pullback, x: pullback(x)[0], self.saving.out_info[1], output_grad
                    )
                else:
                    self.programs[name] = build(both, primals, extras, output_grad)
            except Exception as error:
                self.refusals[name] = refusal(error)

    def calls(self) -> dict[str, Callable[[], Any]]:
        primals, extras, output_grad = _data(self.contender)
        arguments = {FORWARD: (primals, extras), BOTH: (primals, extras, output_grad)}
        if BACKWARD in self.programs:
            arguments[BACKWARD] = (self.saving(primals, extras)[1], output_grad)
        return {name: functools.partial(program, *arguments[name]) for name, program in self.programs.items()}


@functools.lru_cache(1)
def _random(workload: Workload) -> tuple[dict[str, jax.Array], jax.Array]:
    return workload.primals(), workload.output_grad()


def _data(contender: Contender) -> tuple[dict[str, jax.Array], dict[str, jax.Array], jax.Array]:
    primals, output_grad = _random(contender.workload)
    if contender.query_factor != 1:
        primals = {**primals, "query": primals["query"] * contender.query_factor}
    return primals, jax.device_put(contender.extras()), output_grad


class Race:
    def __init__(self, workload: Workload, submit: Callable[..., Any]) -> None:
        """`submit` is that of an executor, on which the compiling starts."""
        self.workload = workload
        self.passes = (FORWARD, BACKWARD, BOTH) if workload.bar is None else (BOTH,)
        everyone = {OURS: contenders.ours(workload), **dict(contenders.peers(workload))}
        self._entries = {name: submit(Entry, contender, self.passes) for name, contender in everyone.items()}
        sample = dataclasses.replace(
            workload, batch=1, heads=workload.heads // workload.key_heads, key_heads=1, dtype=jnp.float32
        )
        exact = contenders.ours(sample, "xla")
        exact = exact._replace(attend=functools.partial(exact.attend, precision="highest"))
        self._reference = submit(Entry, exact, (BOTH,), xla_gpu_autotune_level=0)

    def run(self) -> list[dict[str, Any]]:
        entries = {name: future.result() for name, future in self._entries.items()}
        if entries[OURS].refusals:
            raise RuntimeError(f"{self.workload.name}: {entries[OURS].refusals}")
        calls = {name: entry.calls() for name, entry in entries.items()}
        error = self._check(entries[OURS], calls[OURS])
        rows = []
        for name in self.passes:
            seconds = timing.race({who: own[name] for who, own in calls.items() if name in own})
            rates = {
                who: _FLOPS[name] * entries[who].contender.workload.forward_flops() / s / 1e12
                for who, s in seconds.items()
            }
            rows.append(
                {
                    "workload": self.workload.name,
                    "pass": name,
                    "milliseconds": 1e3 * seconds[OURS],
                    "tflops": rates,
                    "peers": [who for who in rates if who != OURS and entries[who].contender.counts],
                    "refusals": {who: entry.refusals[name] for who, entry in entries.items() if name in entry.refusals},
                    "relative_error": error,
                    "temporary_bytes": entries[OURS].programs[name].memory_analysis().temp_size_in_bytes,
                }
            )
        return rows

    def _check(self, entry: Entry, calls: dict[str, Callable[[], Any]]) -> float:
        """Holds the timed programs' results, for the last sequence and key head, to float32 attention."""
        workload = self.workload
        group = workload.heads // workload.key_heads

        def last(name: str, array: jax.Array) -> jax.Array:
            heads = slice(-1 if name in ("key", "value") else -group, None)
            index = {"bias": (slice(None), heads), "sinks": heads}.get(name, (slice(-1, None), slice(None), heads))
            return array[index].astype(jnp.float32)

        primals, extras, output_grad = _data(entry.contender)
        want_output, want_grads = self._reference.result().programs[BOTH](
            {name: last(name, x) for name, x in primals.items()},
            {name: x[-1:] for name, x in extras.items()},
            last("output", output_grad),
        )
        results = [calls[BOTH](), *([(calls[FORWARD](), calls[BACKWARD]())] if FORWARD in calls else [])]
        pairs = [(last("output", output), want_output) for output, _ in results]
        pairs += [(last(name, x[name]), want_grads[name]) for _, x in results for name in ("query", "key", "value")]
        errors = [float(jnp.linalg.norm(got - want) / jnp.linalg.norm(want)) for got, want in pairs]
        if not all(error < (2e-3 if workload.dtype == jnp.float32 else 1e-2) for error in errors):
            raise RuntimeError(f"{workload.name}: wrong results. Relative errors of the output and gradients: {errors}")
        return max(errors)
