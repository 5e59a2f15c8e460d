"""Runs plain JAX, and each of its derivatives, on every shard of a mesh as a kernel would run.

Left to JAX, grouped heads would be gathered on an Auto mesh and refused on an Explicit one.
"""

import collections
import dataclasses
from collections.abc import Hashable, Mapping
from typing import Protocol

import jax

from jax_hopper.ops.transforms import derivatives
from jax_hopper.ops.transforms.operation import Arrays, Axes, Operation, Types
from jax_hopper.spec.broadcasting import spread, sum_to


class Function(Hashable, Protocol):
    """It gives at least the results that are named, and its arrays may be shared along any axis."""

    @property
    def axes(self) -> Axes: ...

    def __call__(self, arrays: Arrays, results: Types) -> Arrays: ...


def call(function: Function, arrays: Arrays, results: Types) -> Arrays:
    # In order, since the shards follow the first operand.
    return _operation(function, collections.OrderedDict(arrays), results, _with_derivatives)


def _evaluated(function: Function, arrays: Arrays, results: Types) -> Arrays:
    """A result that is shared along an axis is the sum along it."""
    computed = function(arrays, results)
    return {name: sum_to(spread(computed[name], like), like) for name, like in results.items()}


_operation = Operation("jax_hopper_per_shard", lambda function: function.axes, lambda _, *given: _evaluated(*given))


def _with_derivatives(function: Function, arrays: Arrays, results: Types) -> Arrays:
    return derivatives.differentiable(_Passes(function, tuple(arrays), tuple(results.items())), arrays, tuple(results))


@dataclasses.dataclass(frozen=True)
class _Passes:
    function: Function
    operands: tuple[str, ...]
    results: tuple[tuple[str, jax.ShapeDtypeStruct], ...]

    checkpoint = "jax_hopper_per_shard"
    statistics = ()

    def forward(self, inputs: Arrays, saves: bool) -> Arrays:
        return call(self.function, self._ordered(inputs), dict(self.results))

    def saved(self, outputs: Arrays) -> Arrays:
        return {}

    def tangent(self, inputs: Arrays, saved: Arrays, tangents: Arrays) -> Arrays:
        function = _Tangent(self.function, tuple(tangents))
        return call(function, self._ordered(inputs) | function.renamed(tangents), dict(self.results))

    def backward(self, inputs: Arrays, saved: Arrays, cotangents: Arrays, names: tuple[str, ...]) -> Arrays:
        function = _Gradient(self.function, tuple(cotangents))
        types = {name: jax.ShapeDtypeStruct(inputs[name].shape, inputs[name].dtype) for name in names}
        return call(function, self._ordered(inputs) | function.renamed(cotangents), types)

    def _ordered(self, inputs: Arrays) -> dict[str, jax.Array]:
        return {name: inputs[name] for name in self.operands}


@dataclasses.dataclass(frozen=True)
class _Derivative:
    """It takes the operands of `of`, and a tangent or a cotangent for each of `names`."""

    of: Function
    names: tuple[str, ...]

    @property
    def axes(self) -> Axes:
        axes = self.of.axes
        return dataclasses.replace(axes, names={**axes.names, **self.renamed({x: axes.names[x] for x in self.names})})

    def renamed[Value](self, values: Mapping[str, Value]) -> dict[str, Value]:
        return {self._own(name): x for name, x in values.items()}

    def _own(self, name: str) -> str:
        # Each order has more names than the last, so none is used twice.
        return f"{name} {len(self.of.axes.names)}"

    def _parted(self, arrays: Arrays) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        primals = dict(arrays)
        return primals, {name: primals.pop(self._own(name)) for name in self.names}


class _Tangent(_Derivative):
    def __call__(self, arrays: Arrays, results: Types) -> Arrays:
        primals, tangents = self._parted(arrays)
        primals |= {name: spread(primals[name], x) for name, x in tangents.items()}
        tangents = {name: spread(x, primals[name]) for name, x in tangents.items()}
        return derivatives.tangent_of(lambda given: _evaluated(self.of, given, results), primals, tangents)


class _Gradient(_Derivative):
    def __call__(self, arrays: Arrays, results: Types) -> Arrays:
        primals, cotangents = self._parted(arrays)
        types = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in cotangents.items()}
        moving = {name: spread(primals[name], like) for name, like in results.items()}
        return jax.vjp(lambda moved: _evaluated(self.of, primals | moved, types), moving)[1](cotangents)[0]
