"""The public calls."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_hopper.ops import checks, dispatch
from jax_hopper.ops.matmul import arguments, dtypes, passes
from jax_hopper.ops.matmul.contraction import GROUPS, RAGGED, Contraction, Names
from jax_hopper.spec import interception
from jax_hopper.spec.matmul import xla
from jax_hopper.spec.matmul.params import EPILOGUE_OPERANDS, FLOAT8_TYPES, WRITTEN_TYPES, Inputs, finish
from jax_hopper.spec.precision import Settled, is_algorithm, settled
from jax_hopper.spec.request import Request


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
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
        b: `[..., K, N]` or `[K]`. A float8 operand cannot be differentiated.
        bias: `[N]`, or anything else that broadcasts to the result.
        activation: `"relu"`, `"gelu"` (the tanh form), `"gelu_exact"`, `"silu"` or None.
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
    operands = arguments.operands(a=a, b=b)
    a, b = operands.values()
    dtype = dtypes.as_in_numpy(operands) if preferred_element_type is None else dtypes.preferred(preferred_element_type)
    transposed = checks.flag("transpose_b", transpose_b)
    batch, rows, columns = arguments.product_shape(("a", "b"), a.shape, b.shape, transposed)
    terms = {
        "lhs_scale": ("a_scale", a_scale, batch + rows + (1,) * len(columns), "[..., M, 1]"),
        "rhs_scale": ("b_scale", b_scale, batch + (1,) * len(rows) + columns, "[..., 1, N]"),
        "bias": ("bias", bias, batch + rows + columns, "[..., M, N]"),
    }
    inputs = Inputs(a, b, **{field: arguments.term(*term) for field, term in terms.items() if term[1] is not None})
    activation = arguments.activation(activation, optional=True)
    if interception.changes_matmul():
        options = {"precision": precision, "out_sharding": out_sharding, "implementation": implementation}
        return _unfused(inputs._replace(rhs=weights), transposed, activation, dtype, options)

    def product(lhs: jax.Array, rhs: jax.Array, **options: Any) -> jax.Array:
        return jnp.matmul(lhs, rhs.mT if transposed else rhs, **options)

    return _evaluate(
        product,
        _matmul_axes(a, b, transposed),
        inputs,
        jax.ShapeDtypeStruct(batch + rows + columns, dtype),
        (precision, out_sharding, dispatch.request("matmul", implementation)),
        activation,
    )


def gated_matmul(
    x: ArrayLike,
    w_gate: ArrayLike,
    w_up: ArrayLike,
    *,
    activation: str = "silu",
    precision: jax.lax.PrecisionLike = None,
    out_sharding: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """`activation(x @ w_gate) * (x @ w_up)` in one kernel, which writes only the result unless it is differentiated.

    `x` is `[..., M, K]`, and both weights are `[..., K, N]`. The other arguments are those of `matmul`.
    """
    if interception.changes_matmul():
        raise ValueError(
            "A Qwix rule matches gated_matmul, but Qwix cannot tell its two weights apart. Use a layer with "
            "dot_general=jax_hopper.dot_general for each, or leave this module out of the rule's module_path."
        )
    operands = arguments.operands(x=x, w_gate=w_gate, w_up=w_up)
    (x, w_gate, w_up), dtype = operands.values(), dtypes.as_in_numpy(operands)
    batch, rows, columns = arguments.product_shape(("x", "w_gate"), x.shape, w_gate.shape, False)
    return _evaluate(
        jnp.matmul,
        _matmul_axes(x, w_gate, False),
        Inputs(x, w_gate, checks.shaped("w_up", w_up, w_gate.shape, "of w_gate")),
        jax.ShapeDtypeStruct(batch + rows + columns, dtype),
        (precision, out_sharding, dispatch.request("gated_matmul", implementation)),
        arguments.activation(activation, optional=False),
    )


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: None = None,
    out_sharding: Any = None,
    *,
    reduction_order: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`: each group of rows times its own matrix.

    `lhs` is `[M, K]`, `rhs` is `[G, K, N]`, and `group_sizes` is `[G]` integers, which are read on the device. Rows
    past the last group give zeros. Groups are cut short at row `M`, and a negative size counts as zero. As in JAX,
    `group_offset` must be None. The other arguments are those of `dot_general`.
    """
    if group_offset is not None:
        raise ValueError("group_offset must be None, as jax.lax.ragged_dot too requires. Slice the groups instead.")
    request = dispatch.request("ragged_dot", implementation)
    if interception.is_active():
        given = lhs, rhs, group_sizes, precision, preferred_element_type
        options = {"out_sharding": out_sharding, "reduction_order": reduction_order}
        return interception.through_qwix(request, ragged_dot, *given, **options)
    lhs, rhs, dtype = _as_in_lax(lhs, rhs, preferred_element_type)
    sizes = arguments.group_sizes(group_sizes, lhs, rhs)
    return _evaluate(
        functools.partial(xla.ragged_dot, group_sizes=sizes),
        ((RAGGED, "k"), (GROUPS, "k", "columns"), (RAGGED, "columns")),
        Inputs(lhs, rhs, group_sizes=sizes),
        jax.ShapeDtypeStruct((lhs.shape[0], rhs.shape[2]), dtype),
        (precision, out_sharding, request),
        reduction_order=reduction_order,
    )


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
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
        options = {"out_sharding": out_sharding, "reduction_order": reduction_order}
        return interception.through_qwix(request, dot_general, *given, **options)
    lhs, rhs, dtype = _as_in_lax(lhs, rhs, preferred_element_type)
    *axes, shape = arguments.dimension_numbers(dimension_numbers, lhs.shape, rhs.shape)
    return _evaluate(
        functools.partial(jax.lax.dot_general, dimension_numbers=dimension_numbers),
        tuple(axes),
        Inputs(lhs, rhs),
        jax.ShapeDtypeStruct(shape, dtype),
        (precision, out_sharding, request),
        reduction_order=reduction_order,
    )


def _unfused(inputs: Inputs, transposed: bool, activation: str | None, dtype: Any, options: Any) -> jax.Array:
    """`matmul` as a `dot_general` and then an epilogue, since what Qwix adds must come before the activation."""
    if inputs.rhs.ndim != 2:
        raise ValueError(
            f"A Qwix rule matches matmul, so b must be a matrix, got {inputs.rhs.shape}. Use dot_general, or leave "
            "this module out of the rule's module_path."
        )
    if is_fused := _is_fused(inputs, activation):
        dtypes.check_fused([inputs.lhs, inputs.rhs], dtype)
    wide = jnp.float32 if is_fused and dtype.itemsize < 4 else dtype
    axes = ((inputs.lhs.ndim - 1,), (int(transposed),)), ((), ())
    sums = dot_general(inputs.lhs, inputs.rhs, axes, preferred_element_type=wide, **options)
    return finish(inputs, activation, sums)["result"].astype(dtype)


def _is_fused(inputs: Inputs, activation: str | None) -> bool:
    return activation is not None or any(name in EPILOGUE_OPERANDS for name in inputs.given())


def _as_in_lax(lhs: ArrayLike, rhs: ArrayLike, preferred: DTypeLike | None) -> tuple[jax.Array, jax.Array, Any]:
    lhs, rhs = arguments.operands(lhs=lhs, rhs=rhs).values()
    return lhs, rhs, dtypes.as_in_lax(lhs, rhs) if preferred is None else dtypes.preferred(preferred)


def _matmul_axes(a: jax.Array, b: jax.Array, transposed: bool) -> tuple[Names, ...]:
    batch = tuple(f"stack{axis}" for axis in range(max(a.ndim, b.ndim) - 2))
    rows, columns = ("rows",) * (a.ndim > 1), ("columns",) * (b.ndim > 1)
    lhs, rhs = (*batch, *rows, "k"), (*batch, *("k", *columns)[:: -1 if transposed else 1])
    return lhs[-a.ndim :], rhs[-b.ndim :], batch + rows + columns


@interception.suspended()
def _evaluate(
    product: Callable[..., jax.Array],
    axes: tuple[Names, ...],
    inputs: Inputs,
    result: jax.ShapeDtypeStruct,
    options: tuple[Any, Any, Request],
    activation: str | None = None,
    reduction_order: Any = None,
) -> jax.Array:
    """`product` is JAX's own, and `axes` name those of `lhs`, `rhs` and the result."""
    precision, out_sharding, request = options
    is_fused, operands = _is_fused(inputs, activation), inputs.operands()
    if is_fused:
        dtypes.check_fused([*operands.values()], result.dtype)
    common = dtypes.common([*operands.values()], result.dtype, is_fused)
    precision = settled(precision, _multiplied_in(inputs, common, result.dtype))
    # An algorithm says for itself how the operands are rounded.
    if common is not None and not is_algorithm(precision):
        inputs = inputs._replace(**{name: x.astype(common) for name, x in operands.items()})
    product = functools.partial(product, out_sharding=out_sharding)
    if reduction_order is not None:
        product = functools.partial(product, reduction_order=reduction_order)
    unusual = _why_only_jax(inputs, result.dtype, precision, reduction_order)

    def plain(inputs: Inputs) -> jax.Array:
        if unusual and not is_fused:
            return product(inputs.lhs, inputs.rhs, precision=precision, preferred_element_type=result.dtype)
        if inputs.up is not None and inputs.lhs.dtype == jnp.float16:
            # Its gradient has two shares, which may each overflow where their sum does not.
            inputs = inputs._replace(lhs=inputs.lhs.astype(jnp.float32))
        return xla.compute(product, inputs, activation, result.dtype, precision, _has_vector(axes, inputs))["result"]

    is_unreduced = getattr(getattr(out_sharding, "spec", out_sharding), "unreduced", None)
    reason = unusual or ("the kernels make no unreduced results." if is_unreduced else None)
    if plain_inputs := dispatch.for_plain_jax(request, inputs, reason):
        return plain(plain_inputs)
    # JAX cannot compile a `shard_map` of nothing but empty arrays.
    if 0 in inputs.lhs.shape + inputs.rhs.shape:
        return plain(inputs)
    contraction = Contraction(axes[0], axes[1], axes[2], precision, request, activation)
    written = result if result.dtype in WRITTEN_TYPES else result.update(dtype=jnp.float32)
    output = passes.contract(contraction, inputs, written).astype(result.dtype)
    if out_sharding is None and not jax.typeof(output).sharding.mesh.explicit_axes:
        return output
    # JAX's own product says how the result is sharded, or why that is unclear.
    return jax.reshard(output, jax.make_jaxpr(plain)(inputs).out_avals[0].sharding)


def _has_vector(axes: tuple[Names, ...], inputs: Inputs) -> bool:
    sides = ((axes[0], inputs.lhs, axes[1]), (axes[1], inputs.rhs, axes[0]))
    return any(
        all(size == 1 or axis in (*other, GROUPS) for axis, size in zip(own, x.shape, strict=True))
        for own, x, other in sides
    )


def _multiplied_in(inputs: Inputs, common: Any, result: Any) -> Any:
    is_uniform = inputs.lhs.dtype == inputs.rhs.dtype or dtypes.are_float8(inputs.lhs, inputs.rhs)
    return common if common is not None else inputs.lhs.dtype if is_uniform else result


def _why_only_jax(inputs: Inputs, result: Any, precision: Settled, reduction_order: Any) -> str | None:
    """For arithmetic other than the kernels', where JAX's own product says what the result is."""
    if is_algorithm(precision):
        return f"each kernel takes a precision of default, high or highest, got {precision}."
    if reduction_order is not None:
        return "the kernels take no reduction_order."
    operands = inputs.operands().values()
    for dtype in (*(x.dtype for x in operands), result):
        if dtype not in WRITTEN_TYPES + FLOAT8_TYPES:
            return f"the kernels take bfloat16, float16, float32, float8_e4m3fn and float8_e5m2, got {dtype}."
    if len({x.dtype for x in operands}) > 1 and not dtypes.are_float8(*operands):
        return f"the kernels make no {result} from operands of unlike dtypes."
    return None
