"""The experts' MLPs as one operation for each pass, with the activation and its derivative in the products' epilogues.

Between the products, rows stay sorted by expert. Only what the backward pass is given returns to the tokens' own
order, since a mesh may split the two passes differently.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_hopper import checkpoint_policies
from jax_hopper.ops.matmul.contraction import GROUPS, PAIR, Contraction
from jax_hopper.ops.moe.arguments import FEATURES, HIDDEN
from jax_hopper.ops.moe.routing import Routing, Rows
from jax_hopper.ops.transforms import derivatives
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.ops.transforms.operation import Arrays, Axes, Operation, Types
from jax_hopper.ops.transforms.platform import Platform
from jax_hopper.spec.broadcasting import sum_to
from jax_hopper.spec.matmul.params import SUMS, Activation
from jax_hopper.spec.matmul.pullback import Pullback
from jax_hopper.spec.matmul.unfused import scattered

_CHOICES = "choices"
# The arrays that are added to the products with the gate and with `up`.
BIASES = {"gate": "gate_bias", "up": "up_bias"}


@dataclasses.dataclass(frozen=True)
class Options:
    contractions: tuple[tuple[str, Contraction], ...]  # By the names of the matrices, of which "down" is the last.
    activation: Activation
    # From these options and the arrays, the same output by operations that have every derivative.
    plain: Callable[["Options", Arrays], jax.Array]

    @property
    def first(self) -> tuple[str, ...]:
        """The matrices that multiply `x`."""
        return tuple(name for name, _ in self.contractions[:-1])

    @property
    def is_packed(self) -> bool:
        return PAIR in self.contractions[0][1].rhs

    @property
    def is_transposed(self) -> bool:
        return self.contractions[0][1].rhs[-1] == FEATURES

    @property
    def sums(self) -> tuple[str, ...]:
        return SUMS[: len(self.first) + self.is_packed]

    @property
    def biases(self) -> tuple[str, ...]:
        """One for each of the sums, whether it is given or not."""
        return tuple(BIASES.values())[-len(self.sums) :]


def run(options: Options, arrays: Arrays) -> jax.Array:
    """The arrays are "x", "experts", "weights", "ids", the matrices and any `BIASES`.

    They begin with the tokens' axes, or with 1.
    """
    like = jax.ShapeDtypeStruct(arrays["x"].shape, arrays["x"].dtype)
    return _forward(options, _ordered(arrays), {"output": like}, _with_derivatives)["output"]


def _ordered(arrays: Arrays) -> Arrays:
    """Shards follow the first operand."""
    return typed.vary_alike(collections.OrderedDict({"x": arrays["x"], **arrays}))


@dataclasses.dataclass(frozen=True)
class _Call:
    routing: Routing
    stacks: tuple[int, ...]  # The leading axes of the matrices.
    matrices: Arrays  # Each is [groups, rows, columns].

    @classmethod
    def of(cls, platform: Platform, options: Options, arrays: Arrays, results: Types) -> "_Call":
        rank, contractions = arrays["x"].ndim - 1, dict(options.contractions)
        shapes = [(name, x.shape[:rank]) for own in (arrays, results) for name, x in own.items()]
        stacks = jnp.broadcast_shapes(*(x for name, x in shapes if name in (*contractions, *options.biases)))
        experts, own = arrays["experts"], arrays["ids"][..., None, :]
        shape = *jnp.broadcast_shapes(*(x for _, x in shapes)), experts.shape[-1]
        routing = Routing.of(platform, contractions["down"], experts, own, shape, (*stacks, 1))

        def flat(name: str) -> jax.Array:
            sizes = arrays[name].shape[rank:]
            middle = 2 if contractions[name].rhs[1] == FEATURES else -1
            sides = math.prod(sizes[1:middle]), math.prod(sizes[middle:])
            return jnp.broadcast_to(arrays[name], stacks + sizes).reshape(len(routing.group_sizes), *sides)

        return cls(routing, stacks, {name: flat(name) for name in contractions})

    def bias(self, options: Options, arrays: Arrays) -> jax.Array | None:
        """As the spec takes it."""
        if not (given := [arrays[name] for name in options.biases if name in arrays]):
            return None
        like = jnp.zeros(self.stacks + given[0].shape[-2:], given[0].dtype)
        both = jnp.concatenate([like + arrays.get(name, 0) for name in options.biases], -1)
        return both.reshape(len(self.routing.group_sizes), 1, both.shape[-1])

    def by_token(self, array: jax.Array) -> Rows:
        return self.routing.sorted(array[..., None, :])

    def by_choice(self, rows: jax.Array) -> jax.Array:
        return rows.reshape(*self.routing.shape, rows.shape[-1])

    def flat(self, array: jax.Array) -> jax.Array:
        """From an array that has an entry for each choice."""
        shape = self.routing.shape
        own = array.shape[len(shape) :]
        return jnp.broadcast_to(array, shape + own).reshape(math.prod(shape), *own)


def _run_forward(platform: Platform, options: Options, arrays: Arrays, results: Types) -> Arrays:
    call, transposed = _Call.of(platform, options, arrays, results), options.is_transposed
    first, *others = (call.matrices[name] for name in options.first)
    saves = len(results) > 1
    # The activated result is only ever multiplied again, and so stays sorted.
    fields: Any = {"activation": options.activation, "saves_preactivation": saves, "scatters": saves}
    inputs = {"up": next(iter(others), None), "bias": call.bias(options, arrays)}
    made = call.routing.by_matrices(
        call.by_token(arrays["x"]), first, transposed, inputs, is_packed=options.is_packed, **fields
    )
    outputs = call.routing.by_matrices(Rows(made["result"][0]), call.matrices["down"], transposed)["result"]
    weights = arrays["weights"][..., None]
    output = (call.by_choice(outputs).astype(weights.dtype) * weights).sum(-2).astype(outputs.dtype)
    return {"output": output} | {name: call.by_choice(made[name]) for name in results if name in SUMS}


def _run_backward(platform: Platform, options: Options, arrays: Arrays, results: Types) -> Arrays:
    call, transposed = _Call.of(platform, options, arrays, results), options.is_transposed
    # Or XLA would keep any sorted copy that the forward pass made.
    x = call.by_token(jax.lax.optimization_barrier(arrays["x"]))
    routing, output_grad = call.routing, call.by_token(arrays["output"])
    sums = tuple(call.flat(arrays[name]) for name in options.sums)
    pullback = Pullback(sums, call.flat(arrays["weights"]), options.is_packed)
    fields: Any = {"activation": options.activation, "pullback": pullback}
    made = routing.by_matrices(output_grad, call.matrices["down"], not transposed, **fields)
    sums_grads = {name: made[own] for name, own in zip(options.first, pullback.grad_names, strict=True)}
    grads = {"weights": scattered(made["weights_grad"], routing.order).reshape(routing.shape)}
    if "x" in results:
        (lhs, rhs), *others = ((grad, call.matrices[name]) for name, grad in sums_grads.items())
        second = next(((grad[None], w) for grad, w in others), None)
        shares = routing.by_matrices(Rows(lhs), rhs, not transposed, second=second)["result"]
        grads["x"] = call.by_choice(shares).sum(-2, arrays["weights"].dtype)
    factors = {name: (x, Rows(grad)) for name, grad in sums_grads.items()}
    factors["down"] = Rows(made["hidden"]), output_grad
    by_group = {name: routing.between(*x[:: -1 if transposed else 1]) for name, x in factors.items() if name in results}
    if results.keys() & options.biases:
        totals = jnp.concatenate([routing.totals(grad) for grad in sums_grads.values()], 1)
        by_group |= zip(options.biases, jnp.split(totals, len(options.biases), 1), strict=True)
    for name in filter(results.__contains__, by_group):
        grads[name] = by_group[name].reshape(call.stacks + results[name].shape[len(call.stacks) :])
    return {name: sum_to(grads[name], like) for name, like in results.items()}


def _axes(options: Options) -> Axes:
    names: Mapping[str, tuple[str, ...]] = {
        **{name: contraction.rhs for name, contraction in options.contractions},
        **dict.fromkeys(("x", "output"), (FEATURES,)),
        **dict.fromkeys(("experts", "weights"), (_CHOICES,)),
        **dict.fromkeys(SUMS, (_CHOICES, HIDDEN)),
        **dict.fromkeys(BIASES.values(), (GROUPS, HIDDEN)),
        "ids": (GROUPS,),
    }
    return Axes(names, (GROUPS, HIDDEN))


_forward = Operation("jax_hopper_moe", _axes, _run_forward)
_backward = Operation("jax_hopper_moe_backward", _axes, _run_backward)


def _with_derivatives(options: Options, arrays: Arrays, results: Types) -> Arrays:
    return derivatives.differentiable(_Passes(options, results["output"]), arrays, ("output",))


@dataclasses.dataclass(frozen=True)
class _Passes:
    options: Options
    like: jax.ShapeDtypeStruct

    checkpoint = checkpoint_policies.MATMUL
    statistics = SUMS

    def forward(self, inputs: Arrays, saves: bool) -> Arrays:
        down = dict(self.options.contractions)["down"].rhs
        hidden = inputs["down"].shape[down.index(HIDDEN) - len(down)]
        sums = self.like.update(shape=(*self.like.shape[:-1], inputs["experts"].shape[-1], hidden))
        return _forward(
            self.options, _ordered(inputs), {"output": self.like, **dict.fromkeys(self.options.sums * saves, sums)}
        )

    def saved(self, outputs: Arrays) -> Arrays:
        return {name: outputs[name] for name in self.options.sums}

    def tangent(self, inputs: Arrays, saved: Arrays, tangents: Arrays) -> Arrays:
        return {"output": derivatives.tangent_of(functools.partial(self.options.plain, self.options), inputs, tangents)}

    def backward(self, inputs: Arrays, saved: Arrays, cotangents: Arrays, names: tuple[str, ...]) -> Arrays:
        plain = functools.partial(self.options.plain, self.options)
        by_products = functools.partial(derivatives.gradient_of, plain, names, "output")

        def by_epilogue(arrays: Arrays) -> Arrays:
            contractions = tuple((name, x.for_derivative("backward")) for name, x in self.options.contractions)
            types = {name: jax.ShapeDtypeStruct(arrays[name].shape, arrays[name].dtype) for name in names}
            return _backward(dataclasses.replace(self.options, contractions=contractions), _ordered(arrays), types)

        return derivatives.differentiated_as(by_products, by_epilogue, {**inputs, **saved, **cotangents})
