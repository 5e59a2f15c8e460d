"""The sum of the tokens' losses as one operation.

Its cotangent is a scalar, so its forward pass can make both gradients while it has the logits. The backward pass then
only scales them, and the whole takes three products, as the plain form does.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from jax_hopper.ops.cross_entropy import chunks, passes
from jax_hopper.ops.cross_entropy.chunks import VOCABULARY, Options
from jax_hopper.ops.matmul import layers
from jax_hopper.ops.transforms import derivatives
from jax_hopper.ops.transforms.meshes.shard import Shard
from jax_hopper.ops.transforms.operation import Arrays, Axes, Compute, Operation, Types, add_up_shards
from jax_hopper.ops.transforms.platform import Platform
from jax_hopper.spec.broadcasting import sum_to

_FACTORS = ("weights", "z_loss")
# The names of the results, by those of the inputs.
_GRADS = {"x": "x_grad", "w": "w_grad"}


def losses(rows: Arrays, labels: jax.Array, weights: jax.Array, z_loss: jax.Array) -> jax.Array:
    # In this order, large logits cancel before they can round the log of the sum away.
    own = (rows["row_max"] - rows["label_logit"]) + rows["log_sum"] + z_loss * (rows["row_max"] + rows["log_sum"]) ** 2
    return jnp.where(labels >= 0, own, 0) * weights


def total(options: Options, inputs: Arrays, weights: jax.Array, z_loss: jax.Array) -> jax.Array:
    ones = (1,) * weights.ndim
    arrays = {**inputs, "weights": weights, "z_loss": z_loss.reshape(ones)}
    like = jax.ShapeDtypeStruct(ones, weights.dtype)
    return _operation(options, _ordered(arrays), {"total": like}, _with_derivatives)["total"].reshape(())


def _ordered(arrays: Arrays) -> Arrays:
    return passes.ordered(arrays, **{name: arrays[name] for name in _FACTORS})


def _summed(rows: Arrays, arrays: Arrays, like: jax.ShapeDtypeStruct) -> jax.Array:
    return sum_to(losses(rows, arrays["labels"], arrays["weights"], arrays["z_loss"]), like)


def _wanted(results: Types) -> Types:
    return {name: results[own] for name, own in _GRADS.items() if own in results}


def _on_device(_: Platform, options: Options, arrays: Arrays, results: Types) -> Arrays:
    wanted = _wanted(results)
    made = chunks.both(options, arrays, wanted) if wanted else chunks.forward(options, arrays)
    grads = {_GRADS[name]: sum_to(made[name], like) for name, like in wanted.items()}
    return {"total": _summed(made, arrays, results["total"]), **grads}


def _on_shard(compute: Compute, shard: Shard, options: Options, arrays: Arrays, results: Types) -> Arrays:
    if VOCABULARY not in shard.split.along:
        return add_up_shards(compute, shard, options, arrays, results)
    # The gradients must wait for the other shards' sums, and then make the logits again.
    rows = passes.over_shards(passes.reduce_rows(options, arrays), shard.split.along[VOCABULARY])
    made = {"total": jnp.where(shard.span(VOCABULARY)[0] == 0, _summed(rows, arrays, results["total"]), 0)}
    if wanted := _wanted(results):
        weights = arrays["weights"]
        cotangents = {"log_sum": weights * chunks.lse_slope(rows, arrays["z_loss"]), "label_logit": -weights}
        grads = passes.derivative("backward", options, arrays, rows, cotangents, wanted)
        made |= {_GRADS[name]: x for name, x in grads.items()}
    return {name: shard.completed(name, x) for name, x in made.items()}


def _axes(options: Options) -> Axes:
    axes = passes.axes_of(options)
    names = dict.fromkeys(("total", *_FACTORS), ()) | {own: axes.names[name] for name, own in _GRADS.items()}
    return dataclasses.replace(axes, names={**axes.names, **names})


_operation = Operation("jax_hopper_total_cross_entropy", _axes, _on_device, _on_shard)


def _by_token(options: Options, like: jax.ShapeDtypeStruct, arrays: Arrays) -> jax.Array:
    return _summed(passes.reduce_rows(options, arrays), arrays, like)


def _with_derivatives(options: Options, arrays: Arrays, results: Types) -> Arrays:
    like, (*leading, features) = results["total"], arrays["x"].shape
    # Under `vmap`, each sum would keep a gradient of `w`. For few tokens, that is larger than the logits themselves.
    if like.size != 1 or math.prod(leading) < features or arrays["x"].dtype == jnp.float16:
        return {"total": _by_token(options, like, arrays)}
    return derivatives.differentiable(_Passes(options, like), arrays, ("total",))


@dataclasses.dataclass(frozen=True)
class _Passes:
    options: Options
    like: jax.ShapeDtypeStruct

    checkpoint = layers.GRADIENTS
    statistics = tuple(_GRADS.values())

    def forward(self, inputs: Arrays, saves: bool) -> Arrays:
        grads = {_GRADS[name]: like for name, like in passes.gradient_types(inputs).items() if saves}
        return _operation(self.options, _ordered(inputs), {"total": self.like, **grads})

    def saved(self, outputs: Arrays) -> Arrays:
        return {name: outputs[name] for name in self.statistics}

    def tangent(self, inputs: Arrays, saved: Arrays, tangents: Arrays) -> Arrays:
        return {
            "total": derivatives.tangent_of(functools.partial(_by_token, self.options, self.like), inputs, tangents)
        }

    def backward(self, inputs: Arrays, saved: Arrays, cotangents: Arrays, names: tuple[str, ...]) -> Arrays:
        plain = functools.partial(_by_token, self.options, self.like)
        by_token = functools.partial(derivatives.gradient_of, plain, names, "total")

        def scaled(arrays: Arrays) -> Arrays:
            grads = {name: arrays[_GRADS[name]].astype(self.like.dtype) * arrays["total"].reshape(()) for name in names}
            return {name: derivatives.conformed(x, jax.typeof(arrays[name])) for name, x in grads.items()}

        arrays = {**inputs, **saved, **cotangents}
        return (
            derivatives.differentiated_as(by_token, scaled, arrays) if _GRADS.keys() >= {*names} else by_token(arrays)
        )
