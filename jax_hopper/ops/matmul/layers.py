"""What the ops that are whole layers share: their dtypes, their checkpoint, and the products on each shard."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax._src import source_info_util

from jax_hopper import checkpoint_policies
from jax_hopper.ops import backends, checks, dispatch
from jax_hopper.ops.matmul import passes
from jax_hopper.ops.matmul.contraction import Contraction, arrange
from jax_hopper.ops.matmul.evaluation import why_only_jax
from jax_hopper.ops.transforms.platform import Platform
from jax_hopper.spec import interception
from jax_hopper.spec.matmul import xla
from jax_hopper.spec.matmul.params import Inputs, MatmulSpec
from jax_hopper.spec.precision import Settled, is_algorithm, settled

# Those that a forward pass makes. No public policy saves them, since a scan would keep a weight's for each step.
GRADIENTS = "jax_hopper_gradients"
_POLICY = jax.checkpoint_policies.save_only_these_names(checkpoint_policies.MATMUL, GRADIENTS)


def operand(name: str, given: Any) -> jax.Array:
    array = checks.floats(name, given)
    if array.dtype.itemsize < 2:
        raise TypeError(f"{name} must be an array of floats of 16 bits or more, got dtype {array.dtype}.")
    if reason := dispatch.why_types_suit_no_kernel(array):
        raise ValueError(f"{name} does not suit this layer, which has no form in plain JAX: {reason}")
    return array


def shared(array: jax.Array, rank: int) -> jax.Array:
    """With so many leading axes of size 1, for the tokens that share it."""
    return array.reshape((1,) * rank + array.shape)


def default_precision(dtype: np.dtype) -> Settled:
    """A level, since JAX's ragged product would drop a dot algorithm."""
    precision = settled(None, dtype)
    return settled("highest", dtype) if is_algorithm(precision) else precision


@interception.suspended()
def checkpointed[Result](function: Callable[..., Result], *arguments: Any, prevent_cse: bool = True) -> Result:
    """Calls it so that its gradient keeps only the arguments, and those results of operations that it needs."""
    caller = source_info_util.current().traceback

    def call(*arguments: Any) -> Result:
        # A checkpoint begins a trace of its own, in which `explain` would not find the caller's line.
        with source_info_util.user_context(caller), jax.numpy_rank_promotion("allow"):
            return function(*arguments)

    return jax.checkpoint(call, prevent_cse=prevent_cse, policy=_POLICY)(*arguments)


def product(contraction: Contraction, inputs: Inputs, result: jax.ShapeDtypeStruct) -> jax.Array:
    """The operands have one dtype. Axes before the named ones are batch axes, as under `vmap`."""
    if plain_inputs := _for_plain_jax(contraction, inputs, result.dtype):
        spec, restore = arrange(contraction, plain_inputs, result, False)
        return restore(xla.multiply(spec)["result"])
    return passes.contract(contraction, inputs, result)


def run(platform: Platform, contraction: Contraction, spec: MatmulSpec) -> Mapping[str, jax.Array]:
    """For an operation of a layer's own, which has made the spec."""
    # Operands that are read by index may have rows though the product has none.
    if 0 in (*spec.shape, spec.k) or _for_plain_jax(contraction, spec.inputs, spec.dtype):
        return xla.multiply(spec)
    return dispatch.run(backends.MATMUL, contraction.request, spec, platform, spec.inputs)


def _for_plain_jax(contraction: Contraction, inputs: Inputs, dtype: Any) -> Inputs | None:
    return dispatch.for_plain_jax(contraction.request, inputs, why_only_jax(inputs, dtype, contraction.precision, None))
