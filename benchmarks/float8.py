"""Checks block-scaled float8 products and a float8 linear layer, then times them beside cuBLAS in bfloat16."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_hopper
from benchmarks import autotune, looping, timing
from benchmarks.matmul_workloads import COMPILER_OPTIONS, CUBLAS, LLAMA, TOKENS
from benchmarks.overrides import CompilePool
from benchmarks.record import OURS, Row

GIVEN, FORWARD, BOTH = "Quantised operands", "Forward, quantising both", "Forward and backward"
TARGETS = {GIVEN: 1.65, FORWARD: 1.65, BOTH: 1.3}
# Rounding both operands to float8 gives about 0.04.
_MAX_DIFFERENCE = 0.06
_STEPS = 8
_TRANSPOSED = ((1,), (1,)), ((), ())


@dataclasses.dataclass(frozen=True)
class Workload:
    kind: str
    shape: str
    sizes: tuple[int, int, int]
    implementation: str | None = "triton"

    @property
    def name(self) -> str:
        return f"{self.kind}: {self.shape}"

    def arguments(self, name: str) -> list[Any]:
        """The input, weights of `[N, K]`, and a cotangent."""
        (m, k, n), keys = self.sizes, jax.random.split(jax.random.key(0), 3)
        x, w, cotangent = map(functools.partial(jax.random.normal, dtype=jnp.bfloat16), keys, ((m, k), (n, k), (m, n)))
        if (self.kind, name) == (GIVEN, OURS):
            x, w = jax_hopper.quantize(x, (1, 128)), jax_hopper.quantize(w, (128, 128))
        return [x, w, cotangent]

    def program(self, name: str) -> Callable[..., Any]:
        ours = (jax_hopper if self.kind == GIVEN else jax_hopper.float8).dot_general
        general = functools.partial(ours, implementation=self.implementation) if name == OURS else jax.lax.dot_general

        def results(x: Any, w: Any, cotangent: jax.Array) -> list[jax.Array]:
            if self.kind != BOTH:
                return [general(x, w, _TRANSPOSED)]
            output, pullback = jax.vjp(lambda x, w: general(x, w, _TRANSPOSED), x, w)
            return [output, *pullback(cotangent)]

        return looping.repeated(results, _STEPS)


WORKLOADS = [Workload(kind, f"Llama {name}", (TOKENS, *sizes)) for kind in TARGETS for name, sizes in LLAMA.items()]


def _compile(workload: Workload, name: str) -> tuple[Any, Any]:
    draw = jax.jit(functools.partial(workload.arguments, name))
    program = jax.jit(workload.program(name)).lower(*jax.eval_shape(draw)).compile(COMPILER_OPTIONS.get(name))
    return draw.lower().compile(), program


def _measure(workload: Workload, compiled: dict[str, Any]) -> Row:
    calls = {name: functools.partial(program, *draw()) for name, (draw, program) in compiled.items()}
    errors = [float(autotune.relative_error(*pair)) for pair in zip(calls[OURS](), calls[CUBLAS](), strict=True)]
    if not all(error < _MAX_DIFFERENCE for error in errors):
        raise RuntimeError(f"{workload.name}: wrong results. They differ from those in bfloat16 by {errors}.")
    seconds = {name: x / _STEPS for name, x in timing.median_seconds(calls).items()}
    return {"workload": workload.name, "seconds": seconds, "relative_errors": {OURS: max(errors)}}


def measure(workloads: Sequence[Workload]) -> Iterator[Row]:
    # All compiling ends before any timing, since XLA tunes its kernels on the GPU.
    with CompilePool() as pool:
        futures = [{name: pool.submit(_compile, x, name) for name in (OURS, CUBLAS)} for x in workloads]
    for workload, own in zip(workloads, futures, strict=True):
        yield _measure(workload, {name: future.result() for name, future in own.items()})
