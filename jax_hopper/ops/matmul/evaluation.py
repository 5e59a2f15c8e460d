"""From a checked call to its result: the dtype in which it multiplies, and whether plain JAX or a kernel does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_hopper.ops import dispatch
from jax_hopper.ops.matmul import dtypes, passes
from jax_hopper.ops.matmul.contraction import GROUPS, Contraction, Names
from jax_hopper.spec import interception
from jax_hopper.spec.matmul import xla
from jax_hopper.spec.matmul.params import FLOAT8_TYPES, WRITTEN_TYPES, Activation, Inputs, has_epilogue
from jax_hopper.spec.precision import Settled, is_algorithm, settled
from jax_hopper.spec.request import Request


@interception.suspended()
def evaluate(
    product: Callable[..., Any],
    axes: tuple[Names, ...],
    inputs: Inputs,
    result: jax.ShapeDtypeStruct,
    options: tuple[Any, Any, Request],
    activation: Activation | None = None,
    reduction_order: Any = None,
    in_float8: bool = False,
) -> jax.Array:
    """`product` is as in `xla.compute`, and `axes` name those of `lhs`, `rhs` and the result."""
    precision, out_sharding, request = options
    is_fused, operands = has_epilogue(inputs, activation), inputs.operands()
    if is_fused:
        dtypes.check_fused([*operands.values()], result.dtype)
    common = inputs.lhs.dtype if inputs.blocks() else dtypes.common([*operands.values()], result.dtype, is_fused)
    precision = settled(precision, _multiplied_in(inputs, common, result.dtype))
    # An algorithm says for itself how the operands are rounded.
    is_widened_later = inputs.is_quantized and common == inputs.lhs.dtype
    if common is not None and not is_algorithm(precision) and not is_widened_later:
        inputs = inputs._replace(**{name: x.astype(common) for name, x in operands.items()})
    product = functools.partial(product, out_sharding=out_sharding)
    if reduction_order is not None:
        product = functools.partial(product, reduction_order=reduction_order)
    unusual = why_only_jax(inputs, result.dtype, precision, reduction_order)

    def plain(inputs: Inputs) -> jax.Array:
        inputs = inputs.dequantized() if is_widened_later else inputs
        if unusual and not is_fused:
            return product(inputs.lhs, inputs.rhs, precision=precision, preferred_element_type=result.dtype)
        if inputs.up is not None and inputs.lhs.dtype == jnp.float16:
            # Its gradient has two shares, which may each overflow where their sum does not.
            inputs = inputs._replace(lhs=inputs.lhs.astype(jnp.float32))
        return xla.compute(product, inputs, activation, result.dtype, precision, _has_vector(axes, inputs))["result"]

    is_unreduced = getattr(getattr(out_sharding, "spec", out_sharding), "unreduced", None)
    reason = unusual or ("the kernels make no unreduced results." if is_unreduced else None)
    if in_float8 and reason:
        raise ValueError(f"A product in float8 has no form in plain JAX, and {reason}")
    if not in_float8 and (plain_inputs := dispatch.for_plain_jax(request, inputs, reason)):
        return plain(plain_inputs)
    # JAX cannot compile a `shard_map` of nothing but empty arrays.
    if 0 in inputs.lhs.shape + inputs.rhs.shape:
        return plain(inputs)
    contraction = Contraction(axes[0], axes[1], axes[2], precision, request, activation, axes[1] if in_float8 else None)
    written = result if result.dtype in WRITTEN_TYPES else result.update(dtype=jnp.float32)
    output = passes.contract(contraction, inputs, written).astype(result.dtype)
    if out_sharding is None and not jax.typeof(output).sharding.mesh.explicit_axes:
        return output
    # JAX's own product says how the result is sharded, or why that is unclear.
    scalars = {name: jnp.ones((1,) * x.ndim) for name, x in inputs.blocks().items()}
    return jax.reshard(output, jax.make_jaxpr(plain)(inputs._replace(**scalars)).out_avals[0].sharding)


def _has_vector(axes: tuple[Names, ...], inputs: Inputs) -> bool:
    sides = ((axes[0], inputs.lhs, axes[1]), (axes[1], inputs.rhs, axes[0]))
    return any(
        all(size == 1 or axis in (*other, GROUPS) for axis, size in zip(own, x.shape, strict=True))
        for own, x, other in sides
    )


def _multiplied_in(inputs: Inputs, common: Any, result: Any) -> Any:
    is_uniform = inputs.lhs.dtype == inputs.rhs.dtype or dtypes.are_float8(inputs.lhs, inputs.rhs)
    return common if common is not None else inputs.lhs.dtype if is_uniform else result


def why_only_jax(inputs: Inputs, result: Any, precision: Settled, reduction_order: Any) -> str | None:
    """For arithmetic other than the kernels', where JAX's own product says what the result is."""
    if is_algorithm(precision):
        return f"each kernel takes a precision of default, high or highest, got {precision}."
    if reduction_order is not None:
        return "the kernels take no reduction_order."
    is_widened = inputs.blocks() or (inputs.is_quantized and result in WRITTEN_TYPES)
    operands = [inputs.lhs] if is_widened else inputs.operands().values()
    for dtype in (*(x.dtype for x in operands), result):
        if dtype not in WRITTEN_TYPES + FLOAT8_TYPES:
            return f"the kernels take bfloat16, float16, float32, float8_e4m3fn and float8_e5m2, got {dtype}."
    if len({x.dtype for x in operands}) > 1 and not dtypes.are_float8(*operands):
        return f"the kernels make no {result} from operands of unlike dtypes."
    return None
