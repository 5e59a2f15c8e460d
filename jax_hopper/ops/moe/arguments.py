"""Checks of the experts' parameters. Each error names the argument, what was given and what is expected."""

from typing import Any

import jax

from jax_hopper.ops import checks
from jax_hopper.ops.matmul import layers
from jax_hopper.ops.matmul.arguments import operand
from jax_hopper.ops.matmul.contraction import GROUPS, PAIR, Names, paired
from jax_hopper.ops.quantization.quantized import Parts, Quantized
from jax_hopper.spec.blocks import NARROW_TYPES

# The axes of `x` and of an expert's hidden values.
FEATURES, HIDDEN = "features", "columns"
_LETTERS = {GROUPS: "E", FEATURES: "D", HIDDEN: "F", PAIR: "2"}


def axes_of(name: str, is_packed: bool, transposed: bool) -> Names:
    matrix = (FEATURES, HIDDEN)[:: -1 if transposed != (name == "down") else 1]
    return (GROUPS, *(paired(matrix) if is_packed and name == "gate" else matrix))


def matrices(given: dict[str, Any], features: int, transposed: bool) -> tuple[dict[str, Parts], dict[str, int]]:
    """Those of the gate, up and down that there are, and the size of each axis."""
    if given["gate"] is None and given["up"] is None:
        raise ValueError("w_gate and w_up are both None. Ungated experts need w_up, and packed weights go in w_gate.")
    weights = {name: _weight(f"w_{name}", w) for name, w in given.items() if w is not None or name == "down"}
    arrays, sizes = {name: w.values for name, w in weights.items()}, {FEATURES: features, PAIR: 2}
    for name, x in arrays.items():
        axes = axes_of(name, "up" not in arrays, transposed)
        if x.ndim != len(axes) or any(sizes.get(axis, size) != size for axis, size in zip(axes, x.shape, strict=True)):
            known = ", ".join(f"{_LETTERS[axis]} = {sizes[axis]}" for axis in axes if axis in sizes and axis != PAIR)
            why = f", since {'w_up is None and ' * (PAIR in axes)}transpose_w is {transposed}"
            hint = " Reshape a packed weight to that, or pass w_gate=None for ungated experts." * (PAIR in axes)
            raise ValueError(f"w_{name} must be {_form(axes)} with {known}{why}, got {x.shape}.{hint}")
        sizes |= dict(zip(axes, x.shape, strict=True))
    if not sizes[GROUPS]:
        raise ValueError(f"There must be at least one expert, got w_down of shape {arrays['down'].shape}.")
    return weights, sizes


def _weight(name: str, given: Any) -> Parts:
    if getattr(given, "dtype", None) in NARROW_TYPES:
        given = Quantized(given, 1.0)
    return operand(name, given) if isinstance(given, Quantized) else Parts(layers.operand(name, given))


def biases(given: Any, sizes: dict[str, int], is_gated: bool) -> dict[str, jax.Array]:
    if given is None:
        return {}
    if not isinstance(given, tuple | list) or len(given) != 3:
        found = f"{len(given)} of them" if isinstance(given, tuple | list) else type(given).__name__
        raise ValueError(f"biases must be a tuple (gate, up, down) of arrays or None, got {found}.")
    if given[0] is not None and not is_gated:
        raise ValueError("The gate's entry in biases must be None, since w_gate is.")

    def checked(name: str, bias: Any) -> jax.Array:
        label, axes = f"The {name} bias", (GROUPS, FEATURES if name == "down" else HIDDEN)
        return checks.shaped(label, layers.operand(label, bias), tuple(sizes[axis] for axis in axes), _form(axes))

    return {name: checked(name, x) for name, x in zip(("gate", "up", "down"), given, strict=True) if x is not None}


def routes(experts: Any, weights: Any, tokens: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    ids = checks.positions("experts", experts)
    if not ids.ndim or ids.shape[:-1] != tokens:
        form = ", ".join([*map(str, tokens), "top_k"])
        raise ValueError(f"experts must have the leading axes of x and one more, [{form}], got {ids.shape}.")
    return ids, checks.shaped("weights", checks.reals("weights", weights), ids.shape, "of experts")


def _form(axes: Names) -> str:
    return f"[{', '.join(_LETTERS[axis] for axis in axes)}]"
