"""The whole layers to time, each with its gradients, and the forms that a user would otherwise write."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_hopper
from benchmarks.experts import by_hand
from benchmarks.record import OURS

XLA, PLAIN, TUNED = "XLA", "ragged_dot", "ragged_dot, with custom gradients"
_DTYPE = jnp.bfloat16


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    # Gives the arrays that are differentiated, and then the others. Each program takes them all.
    draw: Callable[[jax.Array], tuple[list[jax.Array], list[jax.Array]]]
    programs: dict[str, Callable[..., jax.Array]]
    speedup: float  # The target.
    # The most that we may take of each baseline's "kept_bytes" or "temporary_bytes".
    memory: tuple[str, float] | None = None


def _normals(key: jax.Array, *arrays: tuple[tuple[int, ...], int]) -> list[jax.Array]:
    """Each is given as its shape and its fan-in."""
    keys = jax.random.split(key, len(arrays))
    return [jax.random.normal(own, x, _DTYPE) * fan_in**-0.5 for own, (x, fan_in) in zip(keys, arrays, strict=True)]


def _plain_moe(ragged_dot: Any, x: Any, w_gate: Any, w_up: Any, w_down: Any, weights: Any, experts: Any) -> Any:
    order = jnp.argsort(experts.ravel())
    rows, sizes = x[order // experts.shape[1]], jnp.bincount(experts.ravel(), length=len(w_down))
    outputs = ragged_dot(jax.nn.silu(ragged_dot(rows, w_gate, sizes)) * ragged_dot(rows, w_up, sizes), w_down, sizes)
    own = outputs.at[jnp.argsort(order)].get(unique_indices=True).reshape(*experts.shape, -1)
    return (own * weights[..., None]).sum(1).astype(x.dtype)


def experts(
    tokens: int, width: int, hidden: int, top_k: int, count: int, *targets: Any, implementation: str | None = "triton"
) -> Workload:
    def draw(key: jax.Array) -> Any:
        up, down = ((count, width, hidden), width), ((count, hidden, width), hidden)
        *arrays, logits = _normals(key, ((tokens, width), 1), up, up, down, ((tokens, count), 1))
        weights, chosen = jax.lax.top_k(jax.nn.softmax(logits.astype(jnp.float32)), top_k)
        return [*arrays, weights], [chosen]

    def ours(x: Any, w_gate: Any, w_up: Any, w_down: Any, weights: Any, experts: Any) -> Any:
        return jax_hopper.moe(x, w_gate, w_up, w_down, experts, weights, implementation=implementation)

    def tuned(x: Any, w_gate: Any, w_up: Any, w_down: Any, weights: Any, experts: Any) -> Any:
        return by_hand(ragged_dot, x, (w_gate, w_up), w_down, experts, weights, keeps_rows=True)

    ragged_dot = functools.partial(jax_hopper.ragged_dot, implementation=implementation)
    programs = {OURS: ours, PLAIN: functools.partial(_plain_moe, ragged_dot), TUNED: tuned}
    return Workload(f"moe: {tokens} tokens, {width}→{hidden}, {top_k} of {count}", draw, programs, *targets)


def loss(
    tokens: int, width: int, words: int, reduction: str, *targets: Any, implementation: str | None = "triton"
) -> Workload:
    def draw(key: jax.Array) -> Any:
        arrays = _normals(key, ((tokens, width), 1), ((words, width), width))
        return arrays, [jax.random.randint(key, (tokens,), 0, words)]

    def plain(x: Any, w: Any, labels: Any) -> Any:
        logits = (x @ w.T).astype(jnp.float32)
        losses = jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]
        return losses.mean() if reduction == "mean" else losses

    options = {"transpose_w": True, "reduction": reduction, "implementation": implementation}
    programs = {OURS: functools.partial(jax_hopper.linear_cross_entropy, **options), XLA: plain}
    title = "Mean loss" if reduction == "mean" else "Per-token loss"
    return Workload(f"{title}: {tokens} tokens, {width}→{words}", draw, programs, *targets)


def gated(tokens: int, k: int, n: int, layout: str, *targets: Any, implementation: str | None = "triton") -> Workload:
    """`layout` spells a weight's axes, with "2" for the one along which it holds both."""

    def draw(key: jax.Array) -> Any:
        weight = tuple({"K": k, "N": n, "2": 2}[axis] for axis in layout), k
        return _normals(key, ((tokens, k), 1), *[weight] * (1 if "2" in layout else 2)), []

    def plain(x: Any, *weights: Any) -> Any:
        if "2" in layout:
            both = jnp.einsum(f"MK,{layout.replace('2', 'P')}->MPN", x, *weights)
            # With `unstack`, the gradient would take one more pass.
            gate, up = both[:, 0], both[:, 1]
        else:
            gate, up = (jnp.einsum(f"MK,{layout}->MN", x, w) for w in weights)
        return jax.nn.silu(gate) * up

    ours = functools.partial(jax_hopper.gated_matmul, transpose_w=layout.endswith("K"), implementation=implementation)
    return Workload(f"Gated: {k}→{n}, [{', '.join(layout)}]", draw, {OURS: ours, XLA: plain}, *targets)


def _all() -> Iterator[Workload]:
    yield experts(16384, 2048, 768, 8, 128, 1.4, ("kept_bytes", 1 / 2))
    yield experts(8192, 4096, 14336, 2, 8, 1.0)
    yield experts(64, 2048, 768, 8, 128, 1.0)
    for reduction, speedup in (("mean", 1.1), ("none", 0.85)):
        yield loss(8192, 2048, 128256, reduction, speedup, ("temporary_bytes", 1 / 3))
    yield from (gated(8192, 4096, 14336, layout, 1.1) for layout in ("KN", "NK", "K2N", "2NK"))


WORKLOADS = list(_all())
