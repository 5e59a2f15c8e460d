"""Every product as a contraction of named axes, and its arrangement as stacks of matrices.

Axes keep their names until a call is lowered, so that sharding and `vmap` see them, and so that a gradient is the same
contraction with the names in other places.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_hopper.spec import blocks
from jax_hopper.spec.matmul.params import BLOCKS, EPILOGUE_OPERANDS, Activation, Inputs, MatmulSpec
from jax_hopper.spec.request import Request

type Names = tuple[str, ...]

# The axes of a ragged product. `GROUPS` divide `RAGGED`.
GROUPS, RAGGED = "groups", "ragged"
# The axis along which one array holds the gate and then `up`.
PAIR = "pair"

# A run of axes this long fills a tile.
_LONG_ENOUGH = 128


@dataclasses.dataclass(frozen=True)
class Contraction:
    """Sums over each axis that the result lacks, or has with size 1. Epilogue operands have the result's axes."""

    lhs: Names
    rhs: Names
    result: Names
    precision: Any
    request: Request
    activation: Activation | None = None
    # If the operands are to be quantised to float8, the axes by which the weights are known among them.
    float8: Names | None = None

    @property
    def is_packed(self) -> bool:
        """Whether `rhs` holds `up` too, and the activation takes both sums."""
        return self.activation is not None and PAIR in self.rhs

    @property
    def of_sums(self) -> "Contraction":
        """With no epilogue. Packed weights give both sums in one array."""
        return dataclasses.replace(self, result=paired(self.result) if self.is_packed else self.result, activation=None)

    def axes_of(self, array: str) -> Names:
        own = {"lhs": self.lhs, "rhs": self.rhs, "up": self.rhs, "group_sizes": (GROUPS,)}
        return own.get(BLOCKS.get(array, array), self.result)

    def between(self, lhs: str, rhs: str, result: str) -> "Contraction":
        """The bare contraction of arrays that have the axes of those named."""
        axes: Any = {"lhs": self.axes_of(lhs), "rhs": self.axes_of(rhs), "result": self.axes_of(result)}
        return dataclasses.replace(self, **axes, activation=None)

    def for_derivative(self, derivative: str) -> "Contraction":
        return dataclasses.replace(self, request=self.request._replace(derivative=derivative))


class _Roles(NamedTuple):
    """Which axes make up each of a matrix's own. The result's other axes are batch axes."""

    rows: Names
    columns: Names
    k: Names
    groups: Names = ()


def matmul_axes(lhs_rank: int, rhs_rank: int, transposed: bool) -> tuple[Names, ...]:
    """Those of the operands and the result of `jnp.matmul`."""
    batch = tuple(f"stack{axis}" for axis in range(max(lhs_rank, rhs_rank) - 2))
    rows, columns = ("rows",) * (lhs_rank > 1), ("columns",) * (rhs_rank > 1)
    lhs, rhs = (*batch, *rows, "k"), (*batch, *("k", *columns)[:: -1 if transposed else 1])
    return lhs[-lhs_rank:], rhs[-rhs_rank:], batch + rows + columns


def paired(axes: Names) -> Names:
    """The pair stands just before the columns in each layout, so that the two merge into one axis of a matrix."""
    at = axes.index("columns")
    return (*axes[:at], PAIR, *axes[at:])


def paired_like(result: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return result.update(shape=(*result.shape[:-1], 2, result.shape[-1]))


def halves(both: jax.Array) -> list[jax.Array]:
    """Of paired sums. The gradient of `unstack` is a concatenation, which XLA gives a pass of its own."""
    return [jax.lax.index_in_dim(both, at, -2, keepdims=False) for at in range(2)]


def from_halves(gate: jax.Array, up: jax.Array) -> jax.Array:
    """As the gradient of `halves` does it, and for the same reason."""
    before = [(0, 0)] * (gate.ndim - 1)
    return jnp.pad(gate[..., None, :], [*before, (0, 1), (0, 0)]) + jnp.pad(up[..., None, :], [*before, (1, 0), (0, 0)])


def arrange(
    contraction: Contraction, inputs: Inputs, result: jax.ShapeDtypeStruct, saves_preactivation: bool
) -> tuple[MatmulSpec, Callable[[jax.Array], jax.Array]]:
    """The spec, and what turns its results back. Arrays are only reshaped, unless their axes interleave."""
    mapped = tuple(f"mapped{axis}" for axis in range(result.ndim - len(contraction.result)))

    def sizes_of(name: str, array: Any) -> dict[str, int]:
        """Axes of size 1 are left out, so that having an axis means varying along it."""
        return {
            axis: size for axis, size in zip(mapped + contraction.axes_of(name), array.shape, strict=True) if size != 1
        }

    for name, entries in inputs.blocks().items():
        inputs = inputs._replace(
            **{BLOCKS[name]: blocks.with_axes_of(getattr(inputs, BLOCKS[name]), [entries], len(mapped))}
        )
    sizes = {name: sizes_of(name, x) for name, x in {**inputs.given(), "result": result}.items() if name not in BLOCKS}
    packing = (PAIR,) * contraction.is_packed
    are_weights = contraction.lhs == contraction.float8, contraction.rhs == contraction.float8
    if inputs.group_sizes is not None:
        roles = _ragged_roles(contraction)
        # As in some second derivatives.
        swaps = roles.rows[0] not in contraction.lhs
    else:
        # A square block of float8 must not span the weights of several models.
        weights = itertools.compress((sizes["lhs"], sizes["rhs"]), are_weights)
        roles = _dense_roles(sizes, packing, {axis for own in weights for axis in own if axis in mapped})
        may_swap = inputs.up is None and not packing and not inputs.is_quantized
        if swaps := may_swap and _ends_in(sizes["result"], roles.rows, roles.columns):
            roles = roles._replace(rows=roles.columns, columns=roles.rows)
    if swaps:
        inputs = inputs._replace(lhs=inputs.rhs, rhs=inputs.lhs)
        sizes |= {"lhs": sizes["rhs"], "rhs": sizes["lhs"]}
    batch = [(axis,) for axis in sizes["result"] if axis not in roles.rows + roles.columns + roles.groups]
    # A ragged K must run down the rows, where a copy can be cut short at any point.
    is_ragged = inputs.group_sizes is not None
    lhs_transposed = RAGGED in roles.k if is_ragged else _ends_in(sizes["lhs"], roles.rows, roles.k)
    rhs_transposed = _ends_in(sizes["rhs"], roles.k, roles.columns) and RAGGED not in roles.k
    right_matrix = (roles.k, packing + roles.columns)[:: -1 if rhs_transposed else 1]
    matrices: dict[str, tuple[Names, ...]] = {
        "lhs": (roles.rows, roles.k)[:: -1 if lhs_transposed else 1],
        **dict.fromkeys(("rhs", "up"), right_matrix),
        "group_sizes": (),
        **dict.fromkeys((*EPILOGUE_OPERANDS, "result"), (roles.rows, roles.columns)),
    }
    for name, entries in inputs.blocks().items():
        operand, axes = BLOCKS[name], mapped + contraction.axes_of(name)
        matrices[name] = matrices[operand]
        places = [[axes.index(axis) for axis in run if axis in sizes[operand]] for run in matrices[name]]
        inputs = inputs._replace(**{name: blocks.for_matrices(entries, getattr(inputs, operand).shape, places)})
        sizes[name] = sizes_of(name, getattr(inputs, name))
    runs = {name: (*batch, roles.groups, *matrices[name]) for name in sizes}
    spec = MatmulSpec(
        Inputs(**{name: _merge(x, sizes[name], runs[name]) for name, x in inputs.given().items()}),
        _shape(sizes["result"], runs["result"]),
        result.dtype,
        contraction.precision,
        lhs_transposed,
        rhs_transposed,
        None if not is_ragged else "k" if RAGGED in roles.k else "rows",
        contraction.activation,
        saves_preactivation,
        is_packed=contraction.is_packed,
        float8=None if contraction.float8 is None else (are_weights[swaps], are_weights[not swaps]),
    )
    return spec, lambda x: _unmerge(x, sizes["result"], runs["result"]).reshape(result.shape)


def _ends_in(sizes: Mapping[str, int], run: Names, other: Names) -> bool:
    """Whether, of the two runs, this one lies innermost."""
    return next((axis in run for axis in reversed([*sizes]) if axis in run + other), False)


def _ragged_roles(contraction: Contraction) -> _Roles:
    free = tuple(axis for axis in contraction.result if axis != GROUPS)
    first = contraction.lhs if free[0] in contraction.lhs else contraction.rhs
    rows, k = (
        tuple(axis for axis in first if (axis in free) == is_free and axis != GROUPS) for is_free in (True, False)
    )
    return _Roles(rows, free[len(rows) :], k, (GROUPS,))


def _dense_roles(sizes: Mapping[str, Mapping[str, int]], packing: Names, batch: Collection[str]) -> _Roles:
    """Axes in `batch` stay out of the rows and the columns."""
    lhs, rhs, result = sizes["lhs"], sizes["rhs"], sizes["result"]

    def merges(first: str, second: str) -> bool:
        return all((first, second) in itertools.pairwise(x) or not (first in x or second in x) for x in sizes.values())

    runs: list[Names] = []
    for axis in (axis for axis in result if axis not in batch):
        runs += [(*runs.pop(), axis) if runs and merges(runs[-1][-1], axis) else (axis,)]

    def best_run(own: Mapping[str, int], other: Mapping[str, int]) -> Names:
        """The last needs no copy, but a short one would leave its tiles empty."""
        candidates = [run for run in reversed(runs) if run[0] in own and run[0] not in other]
        return max(candidates, key=lambda run: min(math.prod(result[axis] for axis in run), _LONG_ENOUGH), default=())

    larger = max(lhs, rhs, key=lambda x: math.prod(x.values()))
    k = tuple(axis for axis in larger if axis not in (*result, *packing))
    return _Roles(best_run(lhs, rhs), best_run(rhs, lhs), k)


def _shape(sizes: Mapping[str, int], runs: tuple[Names, ...]) -> tuple[int, ...]:
    return tuple(math.prod(sizes.get(axis, 1) for axis in run) for run in runs)


def _order(sizes: Mapping[str, int], runs: tuple[Names, ...]) -> list[str]:
    return [axis for axis in itertools.chain(*runs) if axis in sizes]


def _merge(array: jax.Array, sizes: Mapping[str, int], runs: tuple[Names, ...]) -> jax.Array:
    """Makes one axis of each run."""
    ordered = jnp.transpose(array.reshape([*sizes.values()]), [[*sizes].index(axis) for axis in _order(sizes, runs)])
    return ordered.reshape(_shape(sizes, runs))


def _unmerge(array: jax.Array, sizes: Mapping[str, int], runs: tuple[Names, ...]) -> jax.Array:
    order = _order(sizes, runs)
    return jnp.transpose(array.reshape([sizes[axis] for axis in order]), [order.index(axis) for axis in sizes])
