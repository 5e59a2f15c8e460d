"""The public call."""

import functools
from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jax_hopper.ops import checks, dispatch
from jax_hopper.ops.matmul import activations, layers
from jax_hopper.ops.matmul.contraction import Contraction
from jax_hopper.ops.matmul.float8 import operand as float8_operand
from jax_hopper.ops.moe import arguments, layer
from jax_hopper.ops.moe.arguments import FEATURES, HIDDEN
from jax_hopper.ops.quantization.quantized import Quantized
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.spec import interception


def moe(
    x: ArrayLike,
    w_gate: ArrayLike | Quantized | None,
    w_up: ArrayLike | Quantized | None,
    w_down: ArrayLike | Quantized,
    experts: ArrayLike,
    weights: ArrayLike,
    *,
    activation: activations.Given = "silu",
    biases: Sequence[ArrayLike | None] | None = None,
    transpose_w: bool = False,
    float8: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """A mixture of experts: for each token, the weighted sum of its experts' MLPs. No token is dropped.

    Args:
        x: `[..., D]`. The result has its shape and dtype, and the experts' parameters are cast to that dtype.
        w_gate: `[E, D, F]`, or None for ungated experts. With no `w_up` it holds both, the gate first: `[E, D, 2, F]`.
        w_up: `[E, D, F]`.
        w_down: `[E, F, D]`. Each of the three may be `Quantized`.
        experts: `[..., top_k]` ids, as `jax.lax.top_k` gives them. One outside `0..E-1` adds nothing.
        weights: `[..., top_k]`, for those experts' results.
        activation: As in `gated_matmul`. Ungated experts apply it to `x @ w_up`.
        biases: `(gate, up, down)`, of shapes `[E, F]`, `[E, F]` and `[E, D]`. Any may be None.
        transpose_w: Each weight has its two matrix axes swapped, and a packed one is `[E, 2, F, D]`.
        float8: All products and their gradients run in float8, as in `float8.ragged_dot`.
        implementation: As in `matmul`.

    Raises:
        ValueError, TypeError: For a bad argument, or one that the named `implementation` does not take.
        ToolchainError: If the named `implementation` cannot be built for, or run on, this machine.
    """
    for op in ("dot_general", "ragged_dot"):
        interception.refuse_rule("moe", "cannot reach its products. Build the layer from ragged_dot", op)
    request, transposed = dispatch.request("moe", implementation), checks.flag("transpose_w", transpose_w)
    in_float8 = checks.flag("float8", float8)
    x = (float8_operand if in_float8 else layers.operand)("x", x)
    if not x.ndim:
        raise ValueError("x must be [..., D], got a scalar.")
    matrices, sizes = arguments.matrices({"gate": w_gate, "up": w_up, "down": w_down}, x.shape[-1], transposed)
    if in_float8 and any(w.block_scales is not None for w in matrices.values()):
        raise ValueError("float8=True quantises the weights itself, so they must not be quantised already.")
    is_gated, precision = "gate" in matrices, layers.default_precision(x.dtype)

    def contraction(name: str) -> Contraction:
        axes, own = arguments.axes_of(name, "up" not in matrices, transposed), HIDDEN if name == "down" else FEATURES
        result = tuple(axis for axis in axes[1:] if axis != own)
        return Contraction((own,), axes, result, precision, request, float8=axes if in_float8 else None)

    inputs = layer.Inputs(
        x, matrices, arguments.biases(biases, sizes, is_gated), *arguments.routes(experts, weights, x.shape[:-1])
    )
    checked = activations.checked(activation, x.dtype, is_gated=is_gated)
    contractions = {name: contraction(name) for name in matrices}
    run = functools.partial(layer.run, contractions, checked)
    # The gradient keeps the products with the gate and `up`. Sorted rows and hidden values are cheap to make again.
    # Where it would make nothing large again, XLA may share one sort between the passes.
    casts = any(w.values.dtype != x.dtype for w in matrices.values())
    output = layers.checkpointed(run, inputs, prevent_cse=casts or not layer.is_fused(checked, contractions, inputs))
    return typed.shard_like(output, jax.typeof(x).sharding.spec)
