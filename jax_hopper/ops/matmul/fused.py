"""A contraction and its epilogue as one operation."""

import jax.numpy as jnp

from jax_hopper.ops import backends, dispatch
from jax_hopper.ops.matmul.contraction import GROUPS, RAGGED, Contraction, arrange, halves, paired_like
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.ops.transforms.meshes.shard import Shard
from jax_hopper.ops.transforms.operation import Arrays, Axes, Compute, Operation, Types, add_up_shards
from jax_hopper.ops.transforms.platform import Platform
from jax_hopper.spec.matmul.params import Inputs, finish, group_bounds


def _axes(contraction: Contraction) -> Axes:
    names = {name: contraction.axes_of(name) for name in (*Inputs._fields, "result", "preactivation", "up_sums")}
    return Axes(names, tuple({*contraction.result, *contraction.lhs} - {GROUPS}), (RAGGED,))


def _multiply(platform: Platform, contraction: Contraction, inputs: Inputs, results: Types) -> Arrays:
    spec, restore = arrange(contraction, inputs, results["result"], "preactivation" in results)
    computed = dispatch.run(backends.MATMUL, contraction.request, spec, platform, inputs)
    return {name: restore(x) for name, x in computed.items()}


def _on_shard(compute: Compute, shard: Shard, contraction: Contraction, inputs: Inputs, results: Types) -> Arrays:
    if inputs.group_sizes is not None and RAGGED in shard.split.along:
        start, stop = shard.span(RAGGED)
        inputs = inputs._replace(group_sizes=jnp.diff(jnp.maximum(group_bounds(inputs.group_sizes, stop), start)))
    if not shard.is_partial("result") or (contraction.activation is None and inputs.bias is None):
        return add_up_shards(compute, shard, contraction, inputs, results)
    # A bias or an activation must wait for all of K.
    bare, like, is_packed = contraction.of_sums, results["result"], contraction.is_packed
    wide = {"result": (paired_like(like) if is_packed else like).update(dtype=jnp.float32)}
    rhs_arrays = (rhs for rhs in (inputs.rhs, inputs.up) if rhs is not None)
    sums = [compute(bare, inputs.bare()._replace(rhs=x), wide)["result"] for x in rhs_arrays]
    whole = (shard.completed("result", x) for x in (halves(*sums) if is_packed else sums))
    finished = finish(inputs, contraction.activation, *whole)
    return {name: finished[name].astype(like.dtype) for name in results}


_operation = Operation("jax_hopper_matmul", _axes, _multiply, _on_shard)


def run(contraction: Contraction, inputs: Inputs, results: Types, with_derivatives: Compute | None = None) -> Arrays:
    return _operation(contraction, typed.vary_alike(inputs), results, with_derivatives)
