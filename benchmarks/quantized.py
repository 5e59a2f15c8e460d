"""Checks products with quantised weights, then times them beside bfloat16 weights and beside XLA's fused form."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_hopper
from benchmarks import autotune, looping, memory, timing
from benchmarks.overrides import CompilePool
from benchmarks.record import OURS, Row

XLA, WIDE = "XLA", "bfloat16"
FORMATS = ("int8", "int4")
MOST_FEW_ROWS = 32
_GROUP = 128
# Of weights that one step of a program reads. Even in 4 bits they are more than twice the size of L2.
_FEWEST_WEIGHTS = 2**28
_STEPS = 8


@dataclasses.dataclass(frozen=True)
class Workload:
    rows: int
    k: int
    n: int

    @property
    def name(self) -> str:
        return f"M={self.rows} {self.k}→{self.n}"

    @property
    def exceeds_l2(self) -> bool:
        """Whether one layer's weights do, even in 4 bits."""
        return self.k * self.n > _FEWEST_WEIGHTS // 2

    @property
    def layers(self) -> int:
        return -(-_FEWEST_WEIGHTS // (self.k * self.n)) if self.rows <= MOST_FEW_ROWS else 1

    def arguments(self, format: str) -> tuple[list[jax.Array], list[Any]]:
        """Each layer has an input of its own, or XLA would merge their products."""
        for_x, for_w = jax.random.split(jax.random.key(0))
        inputs = jax.random.normal(for_x, (self.layers, self.rows, self.k), jnp.bfloat16)
        weights = [*jax.random.normal(for_w, (self.layers, self.k, self.n), jnp.bfloat16)]
        block_shape = self.k if format == "int8" else _GROUP, 1
        return [*inputs], weights if format == WIDE else [jax_hopper.quantize(w, block_shape, format) for w in weights]


WORKLOADS = [
    Workload(rows, k, n)
    # Of Llama 3's MLP at 70B, and then of its MLP and its attention at 8B.
    for k, n in ((8192, 57344), (28672, 8192), (4096, 14336), (4096, 4096))
    for rows in (1, 16, MOST_FEW_ROWS, 4096)
]


def _by_xla(x: jax.Array, w: Any) -> jax.Array:
    """A scale for each column comes after the product, which lets XLA fuse the widening."""
    if not isinstance(w, jax_hopper.Quantized):
        return x @ w
    if len(w.scales) == 1:
        return x @ w.values.astype(x.dtype) * w.scales
    return x @ (w.values.astype(x.dtype).reshape(-1, _GROUP, w.shape[1]) * w.scales[:, None]).reshape(w.shape)


PRODUCTS = {OURS: functools.partial(jax_hopper.matmul, implementation="triton"), XLA: _by_xla}


def program(product: Callable[..., jax.Array]) -> Any:
    return jax.jit(looping.repeated(lambda inputs, weights: list(map(product, inputs, weights)), _STEPS))


def _error(x: jax.Array, w: Any, result: jax.Array) -> jax.Array:
    """Of the last rows and columns."""
    true = (w.dequantize() if isinstance(w, jax_hopper.Quantized) else w.astype(jnp.float32))[:, -512:]
    return autotune.relative_error(result[-64:, -512:], jnp.dot(x[-64:].astype(jnp.float32), true, precision="highest"))


def _compile(workload: Workload, format: str) -> tuple[Any, Any, dict[str, Any]]:
    draw = jax.jit(functools.partial(workload.arguments, format))
    inputs, weights = types = jax.eval_shape(draw)
    check = jax.jit(_error).lower(inputs[0], weights[0], jax.eval_shape(_by_xla, inputs[0], weights[0]))
    programs = {name: program(product).lower(*types).compile() for name, product in PRODUCTS.items()}
    return draw.lower().compile(), check.compile(memory.UNTUNED), programs


def _measure(workload: Workload, compiled: dict[str, Any]) -> Row:
    calls, errors = {}, {}
    for format, (draw, check, programs) in compiled.items():
        inputs, weights = draw()
        for name, own in programs.items():
            calls[key := f"{name}, {format}"] = functools.partial(own, inputs, weights)
            errors[key] = float(check(inputs[-1], weights[-1], calls[key]()[-1]))
            if not errors[key] < autotune.MAX_ERROR:
                raise RuntimeError(f"{workload.name}: wrong results from {key}. The relative error is {errors[key]}.")
    seconds = {name: x / (_STEPS * workload.layers) for name, x in timing.median_seconds(calls).items()}
    return {"workload": workload.name, "seconds": seconds, "relative_errors": errors}


def measure(workloads: Sequence[Workload]) -> Iterator[Row]:
    formats = (WIDE, *FORMATS)
    # All compiling ends before any timing, since XLA tunes its kernels on the GPU.
    with CompilePool() as pool:
        futures = {pair: pool.submit(_compile, *pair) for pair in itertools.product(workloads, formats)}
    for workload in workloads:
        yield _measure(workload, {format: futures[workload, format].result() for format in formats})
