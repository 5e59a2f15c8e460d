"""A function of scalars as plain data, and its definition in JAX."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

ARGUMENT, CONSTANT, LOAD = "argument", "constant", "load"
CAST, BITCAST, SELECT = "convert_element_type", "bitcast_convert_type", "select_n"
DTYPES = (
    *("bool", "bfloat16", "float16", "float32", "float64"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)


def load(table: jax.Array, index: jax.Array) -> jax.Array:
    """From the table's last axis, whose place the index's last axis takes. The others broadcast."""
    if table.dtype in (jnp.bfloat16, jnp.float16):
        # Or its gradient would be added up in 16 bits.
        return load(table.astype(jnp.float32), index).astype(table.dtype)
    index = jnp.expand_dims(index, range(table.ndim - jnp.ndim(index)))

    def gather(table: jax.Array, index: jax.Array) -> jax.Array:
        return jnp.take_along_axis(table, index, -1, mode="clip")

    outer, inner = (jax.typeof(x).sharding for x in (table, index))
    if not any((*outer.spec, *inner.spec)):
        return gather(table, index)
    spec = jax.P(*(own or other for own, other in zip(inner.spec, outer.spec, strict=True)))
    sharding = (inner if any(inner.spec) else outer).update(spec=spec)
    return jax.sharding.auto_axes(gather, out_sharding=sharding)(table, index)


def _negated(x: jax.Array) -> jax.Array:
    """XLA's assembler may be one that drops an integer's negation inside two maxima, so it is shown a subtraction."""
    if not jnp.issubdtype(x.dtype, jnp.integer):
        return jax.lax.neg(x)
    return jax.lax.optimization_barrier(jnp.zeros((), x.dtype)) - x


def _absolute(x: jax.Array) -> jax.Array:
    return jnp.maximum(x, _negated(x)) if jnp.issubdtype(x.dtype, jnp.signedinteger) else jnp.abs(x)


# By the names of JAX's primitives.
OPERATIONS: Mapping[str, Callable[..., jax.Array]] = {
    **{
        name: getattr(jax.lax, name)
        for group in (
            "add sub mul div rem pow max min floor ceil eq ne lt le stop_gradient",
            "exp exp2 expm1 log log1p sqrt tanh logistic erf erfc",
            "shift_left shift_right_logical shift_right_arithmetic",
        )
        for name in group.split()
    },
    **{name: getattr(jax.lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "neg": _negated,
    "abs": _absolute,
    LOAD: load,
}


class Step(NamedTuple):
    op: str
    inputs: tuple[int, ...]  # Earlier steps.
    dtype: str
    # An argument's position, or a constant's bytes, which tell -0.0 from 0.0 and make NaN equal to itself.
    parameter: Any = None

    @property
    def constant(self) -> np.generic:
        return np.frombuffer(self.parameter, jnp.dtype(self.dtype))[0]

    def apply(self, *inputs: Any) -> jax.Array:
        if self.op == CONSTANT:
            return jnp.asarray(self.constant)
        if self.op in (CAST, BITCAST):
            return getattr(jax.lax, self.op)(*inputs, jnp.dtype(self.dtype))
        if self.op == SELECT:
            return jax.lax.select_n(*jnp.broadcast_arrays(*inputs))
        return OPERATIONS[self.op](*inputs)


@dataclasses.dataclass(frozen=True)
class Program:
    """Its last step is its result. An argument that `LOAD` reads is a table of one axis, and each index is in range."""

    steps: tuple[Step, ...]

    @classmethod
    def of(cls, steps: Sequence[Step], result: int) -> "Program":
        """With only the steps that lead to that one."""
        numbers = {old: new for new, old in enumerate(ancestors(steps, result))}
        return cls(tuple(steps[at]._replace(inputs=tuple(numbers[x] for x in steps[at].inputs)) for at in numbers))

    def __call__(self, *arguments: jax.Array) -> jax.Array:
        """For arrays of one rank, which broadcast."""
        values: list[jax.Array] = []
        for step in self.steps:
            inputs = (values[at] for at in step.inputs)
            values.append(arguments[step.parameter] if step.op == ARGUMENT else step.apply(*inputs))
        return values[-1]

    def is_constant(self, value: float) -> bool:
        return self.steps[-1].op == CONSTANT and self.steps[-1].constant == value

    def reads(self, argument: int) -> bool:
        return any(x.op == ARGUMENT and x.parameter == argument for x in self.steps)

    def addend(self) -> "Program | None":
        """If it only adds a term to its first argument, that term."""
        steps, last = self.steps, self.steps[-1]
        orders = {"add": (last.inputs, last.inputs[::-1]), "sub": (last.inputs,)}.get(last.op, ())
        for first, term in orders:
            if steps[first].op == ARGUMENT and steps[first].parameter == 0 and not Program.of(steps, term).reads(0):
                negated = (*steps, Step("neg", (term,), last.dtype))
                return Program.of(negated, term if last.op == "add" else len(steps))
        return None

    def mangle(self) -> str:
        """Triton names a helper after its constants."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:16]


def ancestors(steps: Sequence[Step], result: int, given: Callable[[int], bool] = lambda _: False) -> list[int]:
    """The steps that it needs, in order and with itself. One that is `given` needs no others."""
    needed = {result}
    for at in range(result, -1, -1):
        if at in needed and not given(at):
            needed.update(steps[at].inputs)
    return sorted(needed)
