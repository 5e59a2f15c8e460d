"""The public call for a gated product, in each layout of its weights."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jax_hopper.ops import checks, dispatch
from jax_hopper.ops.matmul import activations, arguments, dtypes
from jax_hopper.ops.matmul.contraction import PAIR, Names, halves, matmul_axes, paired, paired_like
from jax_hopper.ops.matmul.evaluation import evaluate
from jax_hopper.ops.quantization.quantized import Quantized
from jax_hopper.ops.transforms.derivatives import Arrays, differentiated_as
from jax_hopper.spec import interception
from jax_hopper.spec.matmul.params import SUMS, Inputs


def gated_matmul(
    x: ArrayLike | Quantized,
    w_gate: ArrayLike | Quantized,
    w_up: ArrayLike | Quantized | None = None,
    *,
    activation: activations.Given = "silu",
    transpose_w: bool = False,
    precision: jax.lax.PrecisionLike = None,
    out_sharding: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """`activation(x @ w_gate) * (x @ w_up)`, with the weights read in place.

    This is one kernel, which writes only the result unless it is differentiated. With quantised weights, or an
    activation that no kernel takes, the kernels write both products and XLA applies the activation.

    Args:
        x: `[..., M, K]`.
        w_gate: `[..., K, N]`. With no `w_up` it holds both, the gate first: `[..., K, 2, N]`.
        w_up: Of the shape of `w_gate`.
        activation: As in `matmul`, or a scalar function `f(gate, up)` that gives the whole result.
        transpose_w: The weights are `[..., N, K]`, or `[..., 2, N, K]` if one array holds both.

    The other arguments are those of `matmul`.
    """
    interception.refuse_rule(
        "gated_matmul",
        "cannot tell its two weights apart. Use a layer with dot_general=jax_hopper.dot_general for each",
    )
    parts = arguments.operands(x=x, w_gate=w_gate, **({} if w_up is None else {"w_up": w_up}))
    (lhs, *weights), operands = parts.values(), dtypes.typed(parts)
    each, dtype = [arguments.inputs_of(lhs, w) for w in weights], dtypes.as_in_numpy(operands)
    inputs = each[0]._replace(up=None if w_up is None else each[1].rhs)
    transposed, checked = checks.flag("transpose_w", transpose_w), activations.checked(activation, dtype, is_gated=True)
    one = _unpacked_shape(inputs.rhs.shape, inputs.lhs.shape, transposed) if inputs.up is None else inputs.rhs.shape
    batch, rows, columns = arguments.product_shape(("x", "w_gate", "transpose_w"), inputs.lhs.shape, one, transposed)
    if inputs.up is not None:
        checks.shaped("w_up", inputs.up, one, "of w_gate")
    axes, request = matmul_axes(inputs.lhs.ndim, len(one), transposed), dispatch.request("gated_matmul", implementation)
    result, options = jax.ShapeDtypeStruct(batch + rows + columns, dtype), (precision, out_sharding, request)

    def product(lhs: jax.Array, rhs: jax.Array, **options: Any) -> jax.Array:
        return jnp.matmul(lhs, rhs.mT if transposed else rhs, **options)

    dtypes.check_fused([*operands.values()], dtype)
    is_quantized = any(own.is_quantized for own in each)
    if not is_quantized and not isinstance(checked, activations.Unfused):
        if inputs.up is None:
            return _packed(axes, inputs, result, options, checked)
        return evaluate(product, axes, inputs, result, options, checked)
    like = result.update(dtype=jnp.promote_types(dtype, jnp.float32) if is_quantized else dtypes.of_sums(dtype))
    if inputs.up is None:
        return activations.after_product(checked, dtype, _packed(axes, inputs, like, options, None), halves)
    return activations.after_product(
        checked, dtype, _both_sums(product, axes, each, like, options), operator.itemgetter(*SUMS)
    )


def _both_sums(
    product: Callable[..., Any], axes: tuple[Names, ...], each: list[Inputs], like: jax.ShapeDtypeStruct, options: Any
) -> Arrays:
    """Of separate weights, by their names in `SUMS`."""

    def factors(arrays: Arrays, name: str) -> Inputs:
        return Inputs._make([arrays["x"], *(arrays.get(f"{name} {field}") for field in Inputs._fields[1:])])

    def apart(arrays: Arrays) -> Arrays:
        return {name: evaluate(product, axes, factors(arrays, name), like, options) for name in SUMS}

    def together(arrays: Arrays) -> Arrays:
        x, weights = arrays["x"], [factors(arrays, name).dequantized().rhs for name in SUMS]
        if "columns" in axes[1]:
            both = _packed(axes, Inputs(x, jnp.stack(weights, axes[1].index("columns"))), like, options, None)
            return dict(zip(SUMS, halves(both), strict=True))
        # Two vectors are the columns of a matrix.
        pair, columns = like.update(shape=(*like.shape, 2)), Inputs(x, jnp.stack(weights, 1))
        both = evaluate(product, matmul_axes(x.ndim, 2, False), columns, pair, options)
        return dict(zip(SUMS, jnp.unstack(both, axis=-1), strict=True))

    arrays = {"x": each[0].lhs}
    for name, own in zip(SUMS, each, strict=True):
        arrays |= {f"{name} {field}": array for field, array in own.given().items() if field != "lhs"}
    # The gradient of `x` has two shares, which may each overflow float16 where their sum does not.
    if arrays["x"].dtype == jnp.float16:
        return differentiated_as(together, apart, arrays)
    return apart(arrays)


def _unpacked_shape(packed: tuple[int, ...], x: tuple[int, ...], transposed: bool) -> tuple[int, ...]:
    """That of either weight in an array that holds both."""
    form, at, k_at = ("[..., 2, N, K]", -3, -1) if transposed else ("[..., K, 2, N]", -2, -3)
    if len(packed) < 3 or packed[at] != 2:
        raise ValueError(f"With no w_up, w_gate must hold both weights as {form}, got {packed}.")
    if x and packed[k_at] != x[-1]:
        raise ValueError(
            f"w_gate must be {form} with K = {x[-1]}, as x is {x} and transpose_w is {transposed}, got {packed}."
        )
    return packed[:at] + packed[at + 1 :]


def _packed(
    axes: tuple[Names, ...], inputs: Inputs, result: jax.ShapeDtypeStruct, options: Any, activation: Any
) -> jax.Array:
    """With no activation, it gives both sums in one array."""
    both, (precision, out_sharding, request) = (axes[0], paired(axes[1]), paired(axes[2])), options
    letters = {"rows": "m", "k": "k", "columns": "n", PAIR: "p"}
    formula = "...{},...{}->...{}".format(*("".join(letters.get(axis, "") for axis in own) for own in both))
    sharding = _paired_sharding(out_sharding, result.ndim)
    if activation is None:
        options = precision, sharding, request
        return evaluate(functools.partial(jnp.einsum, formula), both, inputs, paired_like(result), options)

    def product(*operands: jax.Array, **options: Any) -> list[jax.Array]:
        return halves(jnp.einsum(formula, *operands, **options | {"out_sharding": sharding}))

    return evaluate(product, (*both[:2], axes[2]), inputs, result, options, activation)


def _paired_sharding(sharding: Any, rank: int) -> Any:
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=_paired_sharding(sharding.spec, rank))
    if isinstance(sharding, PartitionSpec) and len(sharding) >= rank:
        return sharding.update(partitions=(*sharding[: rank - 1], None, *sharding[rank - 1 :]))
    return sharding
