"""Turns `score_mod` and `mask_mod` into a `Mod` and its operands.

Whatever does not depend on both the query and the key, or on the score, is computed here, once for each position. These
operands shard, travel round a ring and are differentiated as any other array is. A kernel computes only the rest.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval
from jax.sharding import NamedSharding

from jax_hopper.ops import checks, dispatch
from jax_hopper.ops.attention import window
from jax_hopper.ops.attention.sizes import Sizes
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.spec.attention.params import Derivative, Mod, computed_type, operand_name
from jax_hopper.spec.precision import wide_type
from jax_hopper.spec.scalar import lowering
from jax_hopper.spec.scalar.graph import GATHER, Graph, Table, UnsupportedError
from jax_hopper.spec.scalar.program import CAST, DTYPES, ancestors, load

# The arguments of a graph, which are its first steps. The score is last, since a mask has none.
_BATCH, _HEAD, _QUERY, _KEY, _SCORE = range(5)
_SIGNATURES = {"score_mod": "(score, batch, head, query, key)", "mask_mod": "(batch, head, query, key)"}

type _Operands = list[tuple[str, jax.Array]]  # Each with the name of its last axis.


def fields(
    sizes: Sizes,
    arrays: dict[str, Any],
    positions: Callable[[int], jax.Array] | None,
    offset: Any,
    **functions: Callable[..., Any] | None,
) -> dict[str, Any]:
    """`arrays` are the call's other fields, and `positions` is as in `arguments.checked`."""
    if not (functions := {name: x for name, x in functions.items() if x is not None}):
        return {}
    query, places = arrays["query"], positions or functools.partial(jnp.arange, dtype=jnp.int32)
    indices = [
        jnp.arange(math.prod(sizes.batch), dtype=jnp.int32).reshape(*sizes.batch, 1, 1),
        sizes.shared(jnp.arange(sizes.heads, dtype=jnp.int32)[:, None]),
        (sizes.shared(places(sizes.queries)) + window.shift(sizes, offset))[..., None, :],
        sizes.shared(places(sizes.keys)[None]),
    ]
    indices = typed.vary_alike((indices, [x for x in arrays.values() if isinstance(x, jax.Array)]))[0]
    found: dict[str, Any] = {"mod_operands": {}}
    for name, function in functions.items():
        traced = _Traced(name, function, sizes, query, indices)
        if positions:
            _refuse_slices(name, traced.closed.consts, sizes, typed.varying(positions(sizes.queries)))
        mod, operands = traced.mod()
        # A ring's positions have gaps.
        found[name] = mod._replace(positions=()) if positions else mod
        found["mod_operands"] |= dict(zip(mod.operands, operands, strict=True))
    return found


def _refuse_slices(name: str, captured: Sequence[Any], sizes: Sizes, ring_axes: frozenset[Any]) -> None:
    """Positions in the whole sequence would be clamped to the end of one device's slice."""
    for array in captured:
        is_sharded = any(jax.lax.axis_size(axis) > 1 for axis in typed.varying(array) & ring_axes)
        if is_sharded and {sizes.queries, sizes.keys} & set(array.shape):
            raise ValueError(
                f"{name} closes over an array of shape {array.shape} that is one device's slice of the sequence, but "
                "it gets positions in the whole sequence. Give every device the whole array, in its original order."
            )


class _Traced:
    def __init__(self, name: str, function: Any, sizes: Sizes, query: jax.Array, indices: Sequence[jax.Array]) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function of {_SIGNATURES[name]}, got {type(function).__name__}.")
        self.name, self.function, self.sizes, self.query, self.indices = name, function, sizes, query, indices
        self.dtype = wide_type(computed_type(query)) if name == "score_mod" else np.dtype(bool)
        self.graph = Graph({_BATCH: math.prod(sizes.batch), _HEAD: sizes.heads})
        self.closed = self._jaxpr()

    def mod(self) -> tuple[Mod, list[jax.Array]]:
        closed = self.closed
        try:
            if dispatch.why_types_suit_no_kernel([self.indices, closed.consts]):
                raise UnsupportedError("symbolic sizes, or a reduced or unreduced array", None)
            mod, operands = self._for_kernels(*self.graph.trace(closed))
        except UnsupportedError as error:
            operands = [(_axis(at), self._placed(x, at)) for at, x in enumerate(self.indices)]
            mod = Mod(self._names(operands), self._on_arrays, refusal=f"no kernel takes {self.name}'s use of {error}.")
        reads_query = partial_eval.dce_jaxpr(closed.jaxpr, [True])[1][_QUERY - len(closed.in_avals)]
        arrays = [x if self.name == "score_mod" else jax.lax.stop_gradient(x) for _, x in operands]
        return mod._replace(reads_query=reads_query), arrays

    def _examples(self, dtypes: Sequence[Any]) -> list[jax.Array]:
        return typed.vary_alike(([jnp.zeros((), dtype) for dtype in dtypes], self.indices))[0]

    def _jaxpr(self) -> Any:
        """Inside `shard_map`, the arguments vary along every axis that a captured array does."""
        examples = self._examples([jnp.int32] * 4 + [self.dtype] * (self.name == "score_mod"))
        closed, _ = checks.jaxpr(self.name, self._checked, *examples)
        if typed.varying(closed.consts) <= typed.varying(self.indices):
            return closed
        self.indices = typed.vary_alike((self.indices, closed.consts))[0]
        return self._jaxpr()

    def _checked(self, *arguments: jax.Array) -> jax.Array:
        try:
            returned = self.function(*arguments[_SCORE:], *arguments[:_SCORE])
        except Exception as error:
            error.add_note(
                f"This came from {self.name}, which is called with the traced scalars {_SIGNATURES[self.name]}."
            )
            raise
        kind, expected = (bool, "one bool") if self.dtype == bool else (jnp.floating, "one float")
        if not isinstance(returned, jax.Array | np.ndarray | np.generic | int | float):
            raise TypeError(f"{self.name} must return {expected}, got {type(returned).__name__}.")
        if (result := jnp.asarray(returned)).shape or not jnp.issubdtype(result.dtype, kind):
            error_type = ValueError if result.shape else TypeError
            raise error_type(f"{self.name} must return {expected}, got {result.dtype} of shape {result.shape}.")
        return result.astype(self.dtype)

    def _on_arrays(self, *arguments: jax.Array) -> jax.Array:
        scores, indices = arguments[:-4], arguments[-4:]
        return jnp.vectorize(self._checked)(*indices, *scores)

    def _names(self, operands: _Operands) -> tuple[str, ...]:
        return tuple(operand_name(self.name, at, axis) for at, (axis, _) in enumerate(operands))

    def _for_kernels(self, result: int) -> tuple[Mod, _Operands]:
        graph = self.graph

        def is_outside(at: int) -> bool:
            """A constant stays inside unless it came from an array, or took more than a kernel may be able to do."""
            reads, own = graph.reads[at], (graph.steps[x].op for x in ancestors(graph.steps, at))
            is_by_pair = _SCORE in reads or {_QUERY, _KEY} <= reads
            return not is_by_pair and (bool(reads) or not all(map(lowering.is_supported, own)))

        outside = functools.cache(is_outside)
        needed = ancestors(graph.steps, result, outside)
        sources = [at for at in needed if outside(at) or graph.steps[at].op == GATHER]
        scores = [_SCORE] if self.name == "score_mod" else []
        dtypes = [graph.steps[at].dtype for at in (*scores, *sources)]
        if refused := [dtype for dtype in dtypes if dtype not in DTYPES]:
            raise UnsupportedError(refused[0], None)

        def by_pair(*arguments: jax.Array) -> tuple[jax.Array, dict[int, jax.Array]]:
            own, indices = dict(zip((*scores, *sources), arguments, strict=True)), {}

            def gather(at: int, index: jax.Array) -> jax.Array:
                indices[list(own).index(at)] = index
                return lowering.load_p.bind(own[at], index)

            return graph.evaluate(
                result, {at: x for at, x in own.items() if at in scores or outside(at)}, gather
            ), indices

        examples = self._examples(dtypes)
        value = lowering.programs(lambda *x: by_pair(*x)[0], *examples)
        derivatives = _derivatives(by_pair, examples) if scores else ()
        operands = [self._vector(at) if outside(at) else ("entries", self._table(graph.table(at))) for at in sources]
        names = self._names(operands)
        positions = tuple(name for name, at in zip(names, sources, strict=True) if self._is_position(at))
        reads_score = any(x.reads(0) for derivative in derivatives if derivative for x in derivative if x)
        is_additive = bool(scores and value.addend()) and not reads_score
        return Mod(names, value, derivatives, positions=positions, is_additive=is_additive), operands

    def _is_position(self, at: int) -> bool:
        """Whether the step is `q` or `k`, plus anything that depends on neither."""
        step = self.graph.steps[at]
        moving = [x for x in step.inputs if self.graph.reads[x] & {_QUERY, _KEY}]
        is_shifted = step.op == "add" or (step.op in ("sub", CAST) and step.inputs[0] in moving)
        if is_shifted and step.dtype == "int32" and len(moving) == 1:
            return self._is_position(*moving)
        return at in (_QUERY, _KEY)

    def _vector(self, result: int) -> tuple[str, jax.Array]:
        side = _KEY if _KEY in self.graph.reads[result] else _QUERY
        arguments = {at: self._placed(self.indices[at], side) for at in self.graph.reads[result]}
        vector = self.graph.evaluate(
            result, arguments, lambda at, index: load(self._table(self.graph.table(at)), index)
        )
        return _axis(side), jnp.expand_dims(vector, range(self.indices[0].ndim - vector.ndim))

    def _table(self, table: Table) -> jax.Array:
        """[*batch, N, entries], so that an array which follows the batch or the heads is sharded with them."""
        array, axes, batch = jnp.asarray(table.array), table.axes, self.sizes.batch
        kept = [axes[at] for at in (_BATCH, _HEAD) if at in axes and (at == _HEAD or len(batch) == 1)]
        spec = jax.typeof(array).sharding.spec
        array = typed.shard_like(array, jax.P(*(x if at in kept else None for at, x in enumerate(spec))))
        array = jnp.moveaxis(array, [axes[at] for at in sorted(axes)], range(len(axes)))
        array = jnp.expand_dims(array, [at for at in (_BATCH, _HEAD) if at not in axes])
        shape = (*(batch if _BATCH in axes else [1] * len(batch)), array.shape[1], math.prod(array.shape[2:]))
        return self._placed(array.reshape(shape), _KEY)

    def _placed(self, array: jax.Array, side: int) -> jax.Array:
        """On Explicit axes, `vmap` needs all its arrays sharded alike. They follow the query."""
        mesh = typed.mesh_of([jax.typeof(x) for x in (self.query, array)])
        if not mesh.explicit_axes:
            return array
        *batch, queries, heads, _ = jax.typeof(self.query).sharding.spec
        spec = (*batch, heads, None if side == _KEY else queries)
        own = (None if size == 1 else x for x, size in zip(spec, array.shape, strict=True))
        return jax.reshard(array, NamedSharding(mesh, jax.P(*own)))


def _axis(argument: int) -> str:
    """What reads neither position is shared by the queries."""
    return "keys" if argument == _KEY else "queries"


def _derivatives(function: Callable[..., Any], examples: Sequence[jax.Array]) -> tuple[Derivative | None, ...]:
    """`function` also gives the index at which it reads each table, by the table's place among its arguments."""
    floats = tuple(at for at, x in enumerate(examples) if jnp.issubdtype(x.dtype, jnp.floating))
    slopes, indices = lowering.programs(jax.grad(function, floats, has_aux=True), *examples)
    by_place = {at: Derivative(slope, indices.get(at)) for at, slope in zip(floats, slopes, strict=True)}
    return tuple(map(by_place.get, range(len(examples))))
