"""Times `vmap` against the same work given as a batch, and one device's part of a ring against plain attention."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import jax_hopper
from benchmarks import timing
from benchmarks.attention_workloads import normal
from benchmarks.overrides import CompilePool
from benchmarks.record import Row

TOKENS, DEVICES = 131072, 8
type Shapes = tuple[tuple[int, ...], ...]


@dataclasses.dataclass(frozen=True)
class Variant:
    function: Callable[..., jax.Array]
    shapes: Shapes
    flops: float  # Forward.

    def types(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in self.shapes]

    def lowered(self) -> list[Any]:
        """The forward pass, the same with residuals, and the backward pass."""
        with_residuals = jax.jit(lambda *arrays: jax.vjp(self.function, *arrays)).lower(*self.types())
        backward = jax.jit(lambda output, pullback: pullback(output)).lower(*with_residuals.out_info)
        return [jax.jit(self.function).lower(*self.types()), with_residuals, backward]


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    ours: Variant
    plain: Variant
    backward_flops: float  # As a multiple of the forward pass's.
    target: float | None
    method: timing.Method
    is_same: bool = True  # Whether both compute the same, so that their results can be compared.


_ATTEND = functools.partial(jax_hopper.attention, implementation="triton")


def _heads(batch: int, length: int, heads: tuple[int, int, int]) -> Shapes:
    return tuple((batch, length, count, heads[2]) for count in (heads[0], heads[1], heads[1]))


def _mapped(name: str, function: Any, in_axes: Any, shapes: Shapes, flops: float, backward_flops: float) -> Workload:
    variants = (Variant(f, shapes, flops) for f in (jax.vmap(function, in_axes), function))
    return Workload(f"vmap: {name}", *variants, backward_flops, 0.97, timing.STEADY)


def _one_device(device: int, *arrays: jax.Array, **options: Any) -> jax.Array:
    """One device's program. What it would send, it keeps, and XLA cannot tell."""
    with mock.patch.multiple(
        jax.lax,
        axis_size=lambda _: DEVICES,
        axis_index=lambda _: jax.lax.optimization_barrier(jnp.int32(device)),
    ):
        return jax_hopper.ring_attention(*arrays, axis_name="ring", implementation="triton", **options)


def _whole_ring(*arrays: jax.Array, layout: str, **options: Any) -> jax.Array:
    """Every device's part in turn, with a copy for each transfer."""
    attend = functools.partial(jax_hopper.ring_attention, axis_name="ring", layout=layout, implementation="triton")
    slices = (jax_hopper.to_zigzag(x, DEVICES).reshape(DEVICES, 1, -1, *x.shape[2:]) for x in arrays)
    output = jax.vmap(functools.partial(attend, **options), axis_name="ring")(*slices)
    return jax_hopper.from_zigzag(output.reshape(arrays[0].shape), DEVICES)


def _ring(heads: tuple[int, int, int], layout: str, causal: bool, device: int | None) -> Workload:
    """Plain attention gets the whole sequence and an eighth of the heads, which is an average device's work."""
    fewer = (heads[0] // DEVICES, heads[1] // DEVICES, heads[2])
    flops = 4 * fewer[0] * fewer[2] * TOKENS**2 / (1 + causal)
    plain = Variant(functools.partial(_ATTEND, is_causal=causal), _heads(1, TOKENS, fewer), flops)
    name = f"{layout}{' causal' * causal}, {{}}/{{}} heads, D={{}}"
    if device is None:
        ours = Variant(functools.partial(_whole_ring, layout=layout, is_causal=causal), plain.shapes, flops)
        return Workload(f"whole ring: {name.format(*fewer)}", ours, plain, 2.5, None, timing.BURSTS)
    own_flops = flops * (2 * device + 1) / DEVICES if causal and layout == "contiguous" else flops
    one_device = functools.partial(_one_device, device, layout=layout, is_causal=causal)
    ours = Variant(one_device, _heads(1, TOKENS // DEVICES, heads), own_flops)
    title = f"ring device {device}: {name.format(*heads)}"
    return Workload(title, ours, plain, 2.5, 0.9, timing.BURSTS, is_same=False)


_LLAMA, _PRODUCT = (32, 8, 128), ((8, 1024, 4096), (4096, 14336))
WORKLOADS = [
    _mapped("attention", functools.partial(_ATTEND, is_causal=True), 0, _heads(8, 4096, _LLAMA), 2.0**40, 2.5),
    _mapped(
        "matmul, shared weights",
        functools.partial(jax_hopper.matmul, implementation="triton"),
        *((0, None), _PRODUCT, 2.0 * 8192 * 4096 * 14336, 2),
    ),
    _mapped(
        "gated_matmul, shared weights",
        functools.partial(jax_hopper.gated_matmul, implementation="triton"),
        *((0, None, None), _PRODUCT + _PRODUCT[1:], 4.0 * 8192 * 4096 * 14336, 2),
    ),
    _ring(_LLAMA, "zigzag", True, 0),
    _ring(_LLAMA, "zigzag", True, 7),
    _ring(_LLAMA, "contiguous", True, 7),
    _ring(_LLAMA, "contiguous", False, 3),
    _ring((16, 16, 128), "zigzag", True, 3),
    _ring((32, 8, 64), "zigzag", True, 3),
    _ring((16, 8, 256), "zigzag", True, 3),
    _ring(_LLAMA, "zigzag", True, None),
]


def lower(workload: Workload) -> list[list[Any]]:
    def kept(arrays: Any, *_: Any) -> Any:
        return jax.lax.optimization_barrier(arrays)

    with mock.patch.object(jax.lax, "ppermute", jax.lax.ppermute if workload.is_same else kept):
        return [variant.lowered() for variant in (workload.ours, workload.plain)]


def _measure(workload: Workload, programs: list[list[Any]]) -> list[Row]:
    variants, calls = {"ours": workload.ours, "plain": workload.plain}, {}
    for (name, variant), (forward, with_residuals, backward) in zip(variants.items(), programs, strict=True):
        arrays = [normal(seed, shape, jnp.bfloat16) for seed, shape in enumerate(variant.shapes)]
        calls[name] = functools.partial(forward, *arrays), functools.partial(backward, *with_residuals(*arrays))
    if workload.is_same:
        for got, want in zip(*(jax.tree.leaves([call() for call in own]) for own in calls.values()), strict=True):
            if not (error := float(_relative_error(got, want))) < 1e-2:
                raise RuntimeError(f"{workload.name}: wrong results, with a relative error of {error}.")
    rows = []
    for index, (direction, factor) in enumerate((("forward", 1), ("backward", workload.backward_flops))):
        seconds = timing.median_seconds({name: own[index] for name, own in calls.items()}, workload.method)
        rates = {name: factor * variant.flops / seconds[name] / 1e12 for name, variant in variants.items()}
        rows.append({"workload": workload.name, "pass": direction, "tflops": rates})
    return rows


@jax.jit
def _relative_error(got: jax.Array, want: jax.Array) -> jax.Array:
    got, want = (x.astype(jnp.float32).ravel() for x in (got, want))
    return jnp.linalg.norm(got - want) / jnp.linalg.norm(want)


def measure(workloads: Sequence[Workload]) -> Iterator[Row]:
    with CompilePool() as pool:
        compiling = [jax.tree.map(lambda x: pool.submit(x.compile), lower(workload)) for workload in workloads]
    for workload, futures in zip(workloads, compiling, strict=True):
        yield from _measure(workload, jax.tree.map(lambda future: future.result(), futures))
