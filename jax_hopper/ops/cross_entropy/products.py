"""The loss's products that have an epilogue: a softmax of the logits, or an addend."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_hopper.ops.matmul import layers
from jax_hopper.ops.matmul.contraction import Contraction
from jax_hopper.ops.transforms.operation import Arrays, Axes, Operation, Types
from jax_hopper.ops.transforms.platform import Platform
from jax_hopper.spec.broadcasting import spread
from jax_hopper.spec.matmul.params import Inputs, MatmulSpec
from jax_hopper.spec.matmul.softmax import Partial, Softmax
from jax_hopper.spec.precision import wide_type

_BY_ROW = ("labels", "shifts", "factors", "entropy_factors")


@dataclasses.dataclass(frozen=True)
class _Options:
    contraction: Contraction  # Of matrices. The result's rows are those of `lhs`.
    softmax: Softmax | None = None  # Without its arrays.

    def softmax_of(self, arrays: Any) -> Softmax | None:
        return self.softmax and self.softmax._replace(**{name: arrays.get(name) for name in _BY_ROW})


def with_softmax(contraction: Contraction, x: jax.Array, w: jax.Array, softmax: Softmax) -> Arrays:
    """Any result has the dtype of the operands."""
    shape = _shape(contraction, x, w)
    results = {} if softmax.shifts is None else {"result": jax.ShapeDtypeStruct(shape, x.dtype)}
    if softmax.labels is not None:
        results |= dict.fromkeys(Partial._fields, jax.ShapeDtypeStruct((*shape[:-1], 1), wide_type(x.dtype)))
    by_row = {name: own for name in _BY_ROW if (own := getattr(softmax, name)) is not None}
    options = _Options(contraction, Softmax(*softmax[:3]))
    return _operation(options, {"lhs": x, "rhs": w, **by_row}, results, _with_derivatives)


def product(contraction: Contraction, lhs: jax.Array, rhs: jax.Array, dtype: Any = None) -> jax.Array:
    """It is wide by default."""
    like = jax.ShapeDtypeStruct(_shape(contraction, lhs, rhs), dtype or wide_type(lhs.dtype))
    return layers.product(contraction, Inputs(lhs, rhs), like)


def added(contraction: Contraction, lhs: jax.Array, rhs: jax.Array, addend: jax.Array) -> jax.Array:
    results = {"result": jax.ShapeDtypeStruct(addend.shape, addend.dtype)}
    operands = {"lhs": lhs, "rhs": rhs, "addend": addend}
    return _operation(_Options(contraction), operands, results, _with_derivatives)["result"]


def _shape(contraction: Contraction, lhs: jax.Array, rhs: jax.Array) -> tuple[int, ...]:
    sizes = dict(zip(contraction.lhs + contraction.rhs, lhs.shape[-2:] + rhs.shape[-2:], strict=True))
    return *jnp.broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2]), *(sizes[axis] for axis in contraction.result)


def _multiply(platform: Platform, options: _Options, arrays: Arrays, results: Types) -> Arrays:
    contraction, stacks = options.contraction, {name: x[..., None, :, :] for name, x in arrays.items()}
    batch, matrix = next(iter(results.values())).shape[:-2], _shape(contraction, arrays["lhs"], arrays["rhs"])[-2:]
    spec = MatmulSpec(
        Inputs(stacks["lhs"], stacks["rhs"]),
        (*batch, 1, *matrix),
        arrays.get("addend", arrays["lhs"]).dtype,
        contraction.precision,
        lhs_transposed=contraction.lhs[0] != contraction.result[0],
        rhs_transposed=contraction.rhs[1] != contraction.result[1],
        addend=stacks.get("addend"),
        softmax=options.softmax_of(stacks),
    )
    computed = layers.run(platform, contraction, spec)
    return {name: spread(computed[name][..., 0, :, :], like) for name, like in results.items()}


def _with_derivatives(options: _Options, arrays: Arrays, results: Types) -> Arrays:
    sums, softmax = product(options.contraction, arrays["lhs"], arrays["rhs"]), options.softmax_of(arrays)
    computed = {"result": sums + arrays["addend"].astype(sums.dtype)} if softmax is None else softmax.finish(sums)
    return {name: spread(computed[name], like).astype(like.dtype) for name, like in results.items()}


def _axes(options: _Options) -> Axes:
    names = ("lhs", "rhs", "result", "addend", *_BY_ROW, *Partial._fields)
    return Axes({name: options.contraction.axes_of(name) for name in names}, ())


_operation = Operation("jax_hopper_logits_matmul", _axes, _multiply)
