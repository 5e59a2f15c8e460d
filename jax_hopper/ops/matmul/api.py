"""The public calls that have one weight."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_hopper.ops import checks, dispatch
from jax_hopper.ops.matmul import activations, arguments, dtypes
from jax_hopper.ops.matmul.contraction import GROUPS, RAGGED, matmul_axes
from jax_hopper.ops.matmul.evaluation import evaluate
from jax_hopper.ops.quantization.quantized import Quantized
from jax_hopper.spec import interception
from jax_hopper.spec.matmul import xla
from jax_hopper.spec.matmul.params import Activation, Inputs, finish, has_epilogue


def matmul(
    a: ArrayLike | Quantized,
    b: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    *,
    activation: activations.Given | None = None,
    a_scale: ArrayLike | None = None,
    b_scale: ArrayLike | None = None,
    transpose_b: bool = False,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """`activation(a_scale * (a @ b) * b_scale + bias)`, summed in float32 and rounded once.

    Args:
        a: `[..., M, K]` or `[K]`. Shapes broadcast and dtypes are promoted as in `jnp.matmul`.
        b: `[..., K, N]` or `[K]`. Either may be `Quantized`. That, or a float8 operand, cannot be differentiated.
        bias: `[N]`, or anything else that broadcasts to the result.
        activation: `"relu"`, `"gelu"` (the tanh form), `"gelu_exact"`, `"silu"`, a scalar function, or None.
        a_scale: A scalar, or `[..., M, 1]`.
        b_scale: A scalar, `[N]`, or `[..., 1, N]`.
        transpose_b: `b` is `[..., N, K]`, which is the faster order for float8.
        precision: A level for float32 operands, or a dot algorithm for any, as in `jax.lax.dot_general`.
        preferred_element_type: The result's dtype. By default that of the operands, or bfloat16 for float8.
        out_sharding: The result's sharding on an Explicit mesh.
        implementation: None for whatever is fastest. `"triton"` for the best kernel or an error. `"hopper"` or
            `"portable"` for that kernel or an error. `"xla"` for plain JAX.

    Raises:
        ValueError, TypeError: For a bad argument, or one that the named `implementation` does not take.
        ToolchainError: If the named `implementation` cannot be built for, or run on, this machine.
    """
    # Qwix knows a parameter by its identity, which the checks may not keep.
    weights: Any = b
    given_a, parts = a, arguments.operands(a=a, b=b)
    a, b, operands = parts["a"].values, parts["b"].values, dtypes.typed(parts)
    dtype = dtypes.as_in_numpy(operands) if preferred_element_type is None else dtypes.preferred(preferred_element_type)
    transposed = checks.flag("transpose_b", transpose_b)
    batch, rows, columns = arguments.product_shape(("a", "b", "transpose_b"), a.shape, b.shape, transposed)
    terms = {
        "lhs_scale": ("a_scale", a_scale, batch + rows + (1,) * len(columns), "[..., M, 1]"),
        "rhs_scale": ("b_scale", b_scale, batch + (1,) * len(rows) + columns, "[..., 1, N]"),
        "bias": ("bias", bias, batch + rows + columns, "[..., M, N]"),
    }
    inputs = arguments.inputs_of(
        parts["a"], parts["b"], **{field: arguments.term(*term) for field, term in terms.items() if term[1] is not None}
    )
    checked = None if activation is None else activations.checked(activation, dtype, is_gated=False)
    options = {"precision": precision, "out_sharding": out_sharding, "implementation": implementation}
    if isinstance(checked, activations.Unfused):
        dtypes.check_fused([a, b], dtype)
        given: Any = {"a_scale": a_scale, "b_scale": b_scale, "transpose_b": transposed, **options}
        sums = matmul(given_a, weights, bias, preferred_element_type=dtypes.of_sums(dtype), **given)
        return activations.after_product(checked, dtype, sums)
    if interception.changes_matmul():
        return _unfused(inputs._replace(rhs=weights), transposed, checked, dtype, options)

    def product(lhs: jax.Array, rhs: jax.Array, **options: Any) -> jax.Array:
        return jnp.matmul(lhs, rhs.mT if transposed else rhs, **options)

    return evaluate(
        product,
        matmul_axes(a.ndim, b.ndim, transposed),
        inputs,
        jax.ShapeDtypeStruct(batch + rows + columns, dtype),
        (precision, out_sharding, dispatch.request("matmul", implementation)),
        checked,
    )


def ragged_dot(
    lhs: ArrayLike | Quantized,
    rhs: ArrayLike | Quantized,
    group_sizes: ArrayLike,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: None = None,
    out_sharding: Any = None,
    *,
    transpose_rhs: bool = False,
    reduction_order: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`: each group of rows times its own matrix.

    `lhs` is `[M, K]`, `rhs` is `[G, K, N]`, and `group_sizes` is `[G]` integers, which are read on the device. Rows
    past the last group give zeros. Groups are cut short at row `M`, and a negative size counts as zero. As in JAX,
    `group_offset` must be None. With `transpose_rhs`, `rhs` is `[G, N, K]`. The other arguments are those of
    `dot_general`.
    """
    refuse_offset(group_offset)
    request, transposed = dispatch.request("ragged_dot", implementation), checks.flag("transpose_rhs", transpose_rhs)
    if transposed:
        interception.refuse_rule("ragged_dot", "takes no transpose_rhs. Store rhs as [G, K, N]", op="ragged_dot")
    elif interception.is_active():
        given = lhs, rhs, group_sizes, precision, preferred_element_type
        named = {"out_sharding": out_sharding, "reduction_order": reduction_order}
        return interception.through_qwix(request, ragged_dot, *given, **named)
    inputs, dtype = _as_in_lax(lhs, rhs, preferred_element_type)
    options = precision, out_sharding, request
    return ragged_product(inputs, group_sizes, transposed, dtype, options, reduction_order=reduction_order)


def refuse_offset(group_offset: Any) -> None:
    if group_offset is not None:
        raise ValueError("group_offset must be None, as jax.lax.ragged_dot too requires. Slice the groups instead.")


def ragged_product(
    inputs: Inputs, group_sizes: Any, transposed: bool, dtype: Any, options: Any, **others: Any
) -> jax.Array:
    """The last two are as in `evaluate`."""
    lhs, rhs = inputs[:2]
    sizes = arguments.group_sizes(group_sizes, lhs, rhs, transposed)
    return evaluate(
        lambda lhs, rhs, **options: xla.ragged_dot(lhs, rhs.mT if transposed else rhs, sizes, **options),
        ((RAGGED, "k"), (GROUPS, "columns", "k") if transposed else (GROUPS, "k", "columns"), (RAGGED, "columns")),
        inputs._replace(group_sizes=sizes),
        jax.ShapeDtypeStruct((lhs.shape[0], rhs.shape[1 if transposed else 2]), dtype),
        options,
        **others,
    )


def dot_general(
    lhs: ArrayLike | Quantized,
    rhs: ArrayLike | Quantized,
    dimension_numbers: jax.lax.DotDimensionNumbers,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    reduction_order: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.lax.dot_general`, for the `dot_general=` hook of Flax's layers and `jnp.einsum(..., _dot_general=)`.

    Float8 operands and `implementation` are as in `matmul`. A `reduction_order` is for JAX versions that take one.
    """
    request = dispatch.request("dot_general", implementation)
    if interception.is_active():
        given = lhs, rhs, dimension_numbers, precision, preferred_element_type
        named = {"out_sharding": out_sharding, "reduction_order": reduction_order}
        return interception.through_qwix(request, dot_general, *given, **named)
    inputs, dtype = _as_in_lax(lhs, rhs, preferred_element_type)
    options = precision, out_sharding, request
    return general_product(inputs, dimension_numbers, dtype, options, reduction_order=reduction_order)


def general_product(inputs: Inputs, dimension_numbers: Any, dtype: Any, options: Any, **others: Any) -> jax.Array:
    """The last two are as in `evaluate`."""
    *axes, shape = arguments.dimension_numbers(dimension_numbers, inputs.lhs.shape, inputs.rhs.shape)
    return evaluate(
        functools.partial(jax.lax.dot_general, dimension_numbers=dimension_numbers),
        tuple(axes),
        inputs,
        jax.ShapeDtypeStruct(shape, dtype),
        options,
        **others,
    )


def _unfused(inputs: Inputs, transposed: bool, activation: Activation | None, dtype: Any, options: Any) -> jax.Array:
    """`matmul` as a `dot_general` and then an epilogue, since what Qwix adds must come before the activation."""
    if inputs.blocks():
        raise ValueError(
            "A Qwix rule matches matmul, which has a Quantized operand. Leave this module out of the rule."
        )
    if inputs.rhs.ndim != 2:
        raise ValueError(
            f"A Qwix rule matches matmul, so b must be a matrix, got {inputs.rhs.shape}. Use dot_general, or leave "
            "this module out of the rule's module_path."
        )
    if is_fused := has_epilogue(inputs, activation):
        dtypes.check_fused([inputs.lhs, inputs.rhs], dtype)
    wide = jnp.float32 if is_fused and dtype.itemsize < 4 else dtype
    axes = ((inputs.lhs.ndim - 1,), (int(transposed),)), ((), ())
    sums = dot_general(inputs.lhs, inputs.rhs, axes, preferred_element_type=wide, **options)
    return finish(inputs, activation, sums)["result"].astype(dtype)


def _as_in_lax(lhs: Any, rhs: Any, preferred: DTypeLike | None) -> tuple[Inputs, Any]:
    parts = arguments.operands(lhs=lhs, rhs=rhs)
    dtype = dtypes.as_in_lax(*dtypes.typed(parts).values()) if preferred is None else dtypes.preferred(preferred)
    return arguments.inputs_of(*parts.values()), dtype
