"""What only the Hopper kernel fuses into a product, as passes of XLA around one that lacks it."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_hopper.spec.matmul.params import Indices, MatmulSpec, activate, finish, group_bounds
from jax_hopper.spec.precision import wide_type

type Multiply = Callable[[MatmulSpec], dict[str, jax.Array]]


def unfused(spec: MatmulSpec, multiply: Multiply) -> dict[str, jax.Array]:
    order, plain = spec.indices.result, dataclasses.replace(gathered(spec, ("lhs", "rhs")), indices=Indices())
    if order is None:
        return _with_epilogue(plain, multiply)
    if spec.pullback is None:
        results, places = _with_epilogue(plain, multiply), scattered(jnp.arange(len(order), dtype=order.dtype), order)
        return results | {name: take(results[name], places, -2) for name in spec.scattered}
    sums, weights = jax.tree.map(lambda x: take(x, order, 0), spec.pullback[:2])
    grad = multiply(dataclasses.replace(plain, activation=None, pullback=None))["result"][0]
    pullback = spec.pullback._replace(sums=sums, weights=weights)
    return pullback.finish(functools.partial(activate, spec.activation), grad)


def gathered(spec: MatmulSpec, names: Collection[str]) -> MatmulSpec:
    """With sorted copies of those of the named operands that are read by index."""
    indices = {name: x for name in names if (x := getattr(spec.indices, name)) is not None}
    inputs = spec.inputs._replace(**{name: take(getattr(spec.inputs, name), x, -2) for name, x in indices.items()})
    return dataclasses.replace(spec, inputs=inputs, indices=spec.indices._replace(**dict.fromkeys(indices)))


def take(array: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    at = (*[slice(None)] * (axis % array.ndim), indices)
    return array.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scattered(numbers: jax.Array, order: jax.Array) -> jax.Array:
    return jnp.zeros_like(numbers).at[order].set(numbers, mode="promise_in_bounds", unique_indices=True)


def _with_epilogue(spec: MatmulSpec, multiply: Multiply) -> dict[str, jax.Array]:
    def sums(**changes: Any) -> jax.Array:
        fields = {"activation": None, "saves_preactivation": False, "is_packed": False, **changes}
        return multiply(dataclasses.replace(spec, second=None, addend=None, softmax=None, **fields))["result"]

    wide = wide_type(spec.dtype)
    if spec.softmax is not None:
        results = spec.softmax.finish(sums(dtype=wide))
        return {name: x.astype(spec.dtype) if name == "result" else x for name, x in results.items()}
    if spec.addend is not None:
        return {"result": (sums(dtype=wide) + spec.addend).astype(spec.dtype)}
    if spec.second is not None:
        return {"result": sums() + sums(inputs=spec.inputs._replace(lhs=spec.second[0], rhs=spec.second[1]))}
    if spec.ragged and spec.inputs.bias is not None:
        _, *weights = spec.inputs.operands().values()
        bare, shape = spec.inputs.bare(), (*spec.shape[:-1], spec.shape[-1] << spec.is_packed)
        both = jnp.concatenate([sums(inputs=bare._replace(rhs=w), shape=shape, dtype=wide) for w in weights], -1)
        both += _for_each_row(spec.inputs.bias[:, 0], bare.group_sizes, spec.shape[-2]).astype(wide)
        results = finish(bare, spec.activation, *jnp.split(both, 1 + spec.is_gated, -1))
        return {name: results[name].astype(spec.dtype) for name in spec.written}
    return multiply(spec)


def _for_each_row(by_group: jax.Array, sizes: Any, rows: int) -> jax.Array:
    """Rows past the last group get zeros."""
    groups = jnp.searchsorted(group_bounds(sizes, rows)[1:], jnp.arange(rows, dtype=jnp.int32), "right")
    return by_group.at[groups[None]].get(mode="fill", fill_value=0)
