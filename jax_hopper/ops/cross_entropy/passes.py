"""The reductions over each token's logits as one operation, with its derivatives.

A shard of the vocabulary makes its own logits alone. Given the forward pass's results, a tangent or a gradient is a
plain sum over the shards.
"""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp

from jax_hopper import checkpoint_policies
from jax_hopper.ops.cross_entropy import chunks
from jax_hopper.ops.cross_entropy.chunks import FEATURES, VOCABULARY, Options
from jax_hopper.ops.matmul import layers
from jax_hopper.ops.transforms import derivatives, per_shard
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.ops.transforms.meshes.shard import Shard
from jax_hopper.ops.transforms.operation import Arrays, Axes, Compute, Operation, Types
from jax_hopper.spec.matmul.softmax import Partial
from jax_hopper.spec.precision import wide_type

# Shards follow the first operand, so where `x` and `w` compete for a mesh axis, the tokens are gathered.
_INPUTS = ("w", "x", "labels", "ids")
_RESULTS = ("row_max", "log_sum", "label_logit", "entropy")
# What the name of a tangent or a cotangent begins with.
_MOVING = "d_"


def inputs_of(options: Options, x: jax.Array, w: jax.Array, labels: jax.Array) -> Arrays:
    # The words' ids are sharded with `w`, and so tell a shard which labels are its own.
    ids = jnp.arange(w.shape[options.axis], dtype=jnp.int32)
    return {"w": layers.shared(w, labels.ndim), "x": x, "labels": labels, "ids": layers.shared(ids, labels.ndim)}


def reduce_rows(options: Options, inputs: Arrays) -> Arrays:
    """Each token's `row_max`, `log_sum` and `label_logit`, and its `entropy` if that is wanted."""
    shape = jnp.broadcast_shapes(*(inputs[name].shape[: inputs["labels"].ndim] for name in _INPUTS))
    like = jax.ShapeDtypeStruct(shape, wide_type(inputs["x"].dtype))
    results = {name: like for name in _RESULTS if name != "entropy" or options.with_entropy}
    return _operation(options, ordered(inputs), results, _with_derivatives)


def ordered(inputs: Arrays, **more: jax.Array) -> Arrays:
    return typed.vary_alike(collections.OrderedDict({name: inputs[name] for name in _INPUTS} | more))


def axes_of(options: Options) -> Axes:
    names = {
        "x": (FEATURES,),
        "w": options.logits.rhs,
        "ids": (VOCABULARY,),
        **dict.fromkeys(("labels", *_RESULTS), ()),
    }
    return Axes(names | {_MOVING + name: axes for name, axes in names.items()}, (VOCABULARY,))


def over_shards(rows: Arrays, names: tuple[str, ...]) -> Arrays:
    """From the results for each part of the vocabulary, which those mesh axes split."""
    row_sum = jnp.exp(rows["log_sum"])
    own = Partial(rows["row_max"], row_sum, row_sum * (rows["log_sum"] - rows.get("entropy", 0)), rows["label_logit"])
    whole = own.combined(*(functools.partial(reduce, axis_name=names) for reduce in (jax.lax.pmax, jax.lax.psum)))
    return {name: x for name, x in chunks.finished(whole).items() if name in rows}


def _on_shard(compute: Compute, shard: Shard, options: Options, inputs: Arrays, results: Types) -> Arrays:
    # Under Explicit axes, `compute` is this operation again, and gives finished results for its part.
    rows, names = compute(options, inputs, results), shard.split.along.get(VOCABULARY)
    return over_shards(rows, names) if names else rows


_operation = Operation(
    "jax_hopper_cross_entropy", axes_of, lambda _, options, inputs, __: chunks.forward(options, inputs), _on_shard
)


def gradient_types(inputs: Arrays) -> Types:
    # The shards' shares of the gradient of `x` may cancel, so they are not rounded before they are added.
    dtypes = {"x": wide_type(inputs["x"].dtype), "w": inputs["w"].dtype}
    return {name: jax.ShapeDtypeStruct(inputs[name].shape, dtype) for name, dtype in dtypes.items()}


def derivative(kind: str, options: Options, inputs: Arrays, rows: Arrays, moving: Arrays, results: Types) -> Arrays:
    arrays = ordered(inputs, **rows, **{_MOVING + name: x for name, x in moving.items()})
    return per_shard.call(_Derivative(options.for_derivative(kind)), arrays, results)


def _with_derivatives(options: Options, inputs: Arrays, results: Types) -> Arrays:
    return derivatives.differentiable(_Passes(options, tuple(results.items())), inputs, tuple(results))


@dataclasses.dataclass(frozen=True)
class _Passes:
    options: Options
    results: tuple[tuple[str, jax.ShapeDtypeStruct], ...]

    checkpoint = checkpoint_policies.MATMUL
    statistics = ("row_max",)

    def forward(self, inputs: Arrays, saves: bool) -> Arrays:
        return _operation(self.options, ordered(inputs), dict(self.results))

    def saved(self, outputs: Arrays) -> Arrays:
        return outputs

    def tangent(self, inputs: Arrays, saved: Arrays, tangents: Arrays) -> Arrays:
        results = {name: like for name, like in self.results if name not in self.statistics}
        return derivative("tangent", self.options, inputs, saved, tangents, results)

    def backward(self, inputs: Arrays, saved: Arrays, cotangents: Arrays, names: tuple[str, ...]) -> Arrays:
        results = {name: like for name, like in gradient_types(inputs).items() if name in names}
        return derivative("backward", self.options, inputs, saved, cotangents, results)


@dataclasses.dataclass(frozen=True)
class _Derivative:
    options: Options

    @property
    def axes(self) -> Axes:
        return axes_of(self.options)

    def __call__(self, arrays: Arrays, results: Types) -> Arrays:
        moving = {name.removeprefix(_MOVING): x for name, x in arrays.items() if name.startswith(_MOVING)}
        others = {name: x for name, x in arrays.items() if not name.startswith(_MOVING)}
        if self.options.logits.request.derivative == "tangent":
            return chunks.tangent(self.options, others, moving)
        return chunks.backward(self.options, others, moving, results)
