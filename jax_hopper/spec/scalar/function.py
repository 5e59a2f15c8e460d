"""A function of float32 scalars that both a kernel and plain JAX can run, with its derivatives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jax_hopper.spec.scalar import lowering
from jax_hopper.spec.scalar.graph import UnsupportedError
from jax_hopper.spec.scalar.program import Program

# Derivatives are traced wherever they are needed, which may be under another mesh than the call's.
_without_mesh = functools.partial(jax.sharding.use_abstract_mesh, jax.sharding.AbstractMesh((), ()))


@dataclasses.dataclass(frozen=True)
class ScalarFunction:
    value: Program
    slopes: tuple[Program, ...]  # By each argument.
    # For higher derivatives. Programs have lost any custom rule, and a closure may have changed by then.
    jaxpr: Any = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of(cls, function: Callable[..., jax.Array], arity: int) -> "ScalarFunction":
        """Raises `UnsupportedError`."""
        jaxpr = _traced(lambda *scalars: jnp.asarray(function(*scalars), jnp.float32), arity)
        value = _program(jaxpr)
        try:
            slopes = [_slope(jaxpr, at) for at in range(arity)]
        except Exception as error:
            # A call that is never differentiated must not fail on that.
            raise UnsupportedError("a derivative rule that raises", None) from error
        return cls(value, tuple(map(_program, slopes)), jaxpr)

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        return _on_arrays(self.jaxpr, *arrays)


def _traced(function: Callable[..., jax.Array], arity: int) -> Any:
    with _without_mesh():
        return jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct((), jnp.float32)] * arity)


@functools.lru_cache
def _program(jaxpr: Any) -> Program:
    with _without_mesh():
        (program,) = lowering.programs(core.jaxpr_as_fun(jaxpr), *jaxpr.in_avals)
    return program


@functools.lru_cache
def _slope(jaxpr: Any, at: int) -> Any:
    def slope(*scalars: jax.Array) -> jax.Array:
        def of_one(moved: jax.Array) -> jax.Array:
            return core.jaxpr_as_fun(jaxpr)(*scalars[:at], moved, *scalars[at + 1 :])[0]

        return jax.jvp(of_one, [scalars[at]], [jnp.float32(1)])[1]

    return _traced(slope, len(jaxpr.in_avals))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _on_arrays(jaxpr: Any, *arrays: jax.Array) -> jax.Array:
    # The zeros give it the shape and the sharding of any argument that it does not read.
    return sum(map(jnp.zeros_like, arrays), _program(jaxpr)(*arrays))


@_on_arrays.defjvp
def _tangent(jaxpr: Any, arrays: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    first, *rest = (_on_arrays(_slope(jaxpr, at), *arrays) * tangent for at, tangent in enumerate(tangents))
    return _on_arrays(jaxpr, *arrays), sum(rest, first)
