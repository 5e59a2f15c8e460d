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
from jax_hopper.ops.cross_entropy.chunks import VOCABULARY, Options, Partial
from jax_hopper.ops.matmul import layers
from jax_hopper.ops.transforms import derivatives, per_shard
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.ops.transforms.meshes.shard import Shard
from jax_hopper.ops.transforms.operation import Arrays, Axes, Compute, Operation, Types
from jax_hopper.spec.broadcasting import spread
from jax_hopper.spec.precision import wide_type

# Shards follow the first operand, so where `x` and `w` compete for a mesh axis, the tokens are gathered.
_INPUTS = ("w", "x", "labels", "ids")
_RESULTS = ("row_max", "log_sum", "label_logit", "entropy")
# What the name of a tangent or a cotangent begins with.
_MOVING = "d_"


def reduce_rows(options: Options, x: jax.Array, w: jax.Array, labels: jax.Array) -> Arrays:
    """Each token's `row_max`, `log_sum` and `label_logit`, and its `entropy` if that is wanted."""
    # The words' ids are sharded with `w`, and so tell a shard which labels are its own.
    ids = jnp.arange(w.shape[options.axis], dtype=jnp.int32)
    inputs = {"w": layers.shared(w, labels.ndim), "x": x, "labels": labels, "ids": layers.shared(ids, labels.ndim)}
    like = jax.ShapeDtypeStruct(labels.shape, wide_type(x.dtype))
    results = {name: like for name in _RESULTS if name != "entropy" or options.with_entropy}
    return _operation(options, _ordered(inputs), results, _with_derivatives)


def _ordered(inputs: Arrays, **more: jax.Array) -> Arrays:
    return typed.vary_alike(collections.OrderedDict({name: inputs[name] for name in _INPUTS} | more))


def _axes(options: Options) -> Axes:
    names = {"x": options.logits.lhs, "w": options.logits.rhs, "ids": (VOCABULARY,)}
    names |= dict.fromkeys(("labels", *_RESULTS, *Partial._fields), ())
    return Axes(names | {_MOVING + name: axes for name, axes in names.items()}, (VOCABULARY,))


def _on_shard(compute: Compute, shard: Shard, options: Options, inputs: Arrays, results: Types) -> Arrays:
    # Under Explicit axes, `compute` is this operation again, and gives finished results for its part.
    rows = compute(options, inputs, results)
    if not (names := shard.split.shared_over(shard.layout.results["row_max"])):
        return rows
    row_sum = jnp.exp(rows["log_sum"])
    moment = row_sum * (rows["log_sum"] - rows.get("entropy", 0))
    own = Partial(rows["row_max"], row_sum, moment, rows["label_logit"])
    over_shards = (functools.partial(reduce, axis_name=names) for reduce in (jax.lax.pmax, jax.lax.psum))
    return _finished(own.combined(*over_shards), results)


def _finished(whole: Partial, results: Types) -> Arrays:
    log_sum = jnp.log(whole.row_sum)
    rows = whole._asdict() | {"log_sum": log_sum, "entropy": log_sum - whole.moment / whole.row_sum}
    return {name: spread(rows[name], like) for name, like in results.items()}


_operation = Operation(
    "jax_hopper_cross_entropy",
    _axes,
    lambda _, options, inputs, results: _finished(chunks.forward(options, inputs), results),
    _on_shard,
)


def _with_derivatives(options: Options, inputs: Arrays, results: Types) -> Arrays:
    return derivatives.differentiable(_Passes(options, tuple(results.items())), inputs, tuple(results))


@dataclasses.dataclass(frozen=True)
class _Passes:
    options: Options
    results: tuple[tuple[str, jax.ShapeDtypeStruct], ...]

    checkpoint = checkpoint_policies.MATMUL
    statistics = ("row_max",)

    def forward(self, inputs: Arrays, saves: bool) -> Arrays:
        return _operation(self.options, _ordered(inputs), dict(self.results))

    def saved(self, outputs: Arrays) -> Arrays:
        return {name: x for name, x in outputs.items() if name != "label_logit"}

    def tangent(self, inputs: Arrays, saved: Arrays, tangents: Arrays) -> Arrays:
        results = {name: like for name, like in self.results if name not in self.statistics}
        return self._run("tangent", inputs, saved, tangents, results)

    def backward(self, inputs: Arrays, saved: Arrays, cotangents: Arrays, names: tuple[str, ...]) -> Arrays:
        # The shards' shares of the gradient of `x` may cancel, so they are not rounded before they are added.
        dtypes = {"x": saved["log_sum"].dtype, "w": inputs["w"].dtype}
        results = {name: jax.ShapeDtypeStruct(inputs[name].shape, dtypes[name]) for name in names}
        return self._run("backward", inputs, saved, cotangents, results)

    def _run(self, derivative: str, inputs: Arrays, saved: Arrays, moving: Arrays, results: Types) -> Arrays:
        options = dataclasses.replace(self.options, logits=self.options.logits.for_derivative(derivative))
        arrays = _ordered(inputs, **saved, **{_MOVING + name: x for name, x in moving.items()})
        return per_shard.call(_Derivative(options), arrays, results)


@dataclasses.dataclass(frozen=True)
class _Derivative:
    options: Options

    @property
    def axes(self) -> Axes:
        return _axes(self.options)

    def __call__(self, arrays: Arrays, results: Types) -> Arrays:
        moving = {name.removeprefix(_MOVING): x for name, x in arrays.items() if name.startswith(_MOVING)}
        if self.options.logits.request.derivative == "tangent":
            return chunks.tangent(self.options, arrays, moving)
        return chunks.backward(self.options, arrays, moving, results)
