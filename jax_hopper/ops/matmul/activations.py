"""The `activation` argument, and its application by XLA where no kernel's epilogue does that."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jax_hopper.ops import checks
from jax_hopper.spec.matmul.params import ACTIVATIONS, Activation, activate
from jax_hopper.spec.scalar.function import ScalarFunction
from jax_hopper.spec.scalar.graph import UnsupportedError

type Given = str | Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class Unfused:
    """A user's function that only XLA can run. It may close over traced values."""

    scalar: Callable[..., jax.Array]  # Of the pre-activation, and of any product with `up`.


def checked(given: Any, dtype: Any, *, is_gated: bool) -> Activation | Unfused:
    """For a result of that dtype."""
    for name, function in ACTIVATIONS.items():
        if given is function or (isinstance(given, str) and given == name):
            return name
    if not callable(given):
        raise ValueError(f"activation must be one of {[*ACTIVATIONS]} or a function, got {given!r}.")
    # A signature would not say how many arguments a ufunc or a wrapper takes.
    failures = []
    for arity in (1, 2) if is_gated else (1,):
        try:
            jaxpr, result = checks.jaxpr("activation", given, *[jax.ShapeDtypeStruct((), jnp.float32)] * arity)
        except (TypeError, ValueError, IndexError) as error:
            failures.append(f"With {('one', 'two')[arity - 1]}, it raised {type(error).__name__}: {error}")
            continue
        if getattr(result, "shape", None) != () or not jnp.issubdtype(result.dtype, jnp.floating):
            raise TypeError(f"activation must return one float scalar, got {result}.")
        whole = functools.partial(_times_up, given) if is_gated and arity == 1 else given
        if dtype.itemsize <= 4 and not jaxpr.consts:
            with contextlib.suppress(UnsupportedError):
                return ScalarFunction.of(whole, 1 + is_gated)
        return Unfused(whole)
    takes = "one scalar, or two (the gate and up)" if is_gated else "one scalar, since there is no gate"
    raise TypeError("\n".join([f"activation must be a function of {takes}.", *failures]))


def _times_up(function: Callable[..., jax.Array], gate: jax.Array, up: jax.Array) -> jax.Array:
    return jnp.asarray(function(gate)).astype(up.dtype) * up


def applied(activation: Activation | Unfused, *sums: jax.Array) -> jax.Array:
    """To the pre-activation, and to the product with `up` if there is one. The result is at least float32."""
    wide = [x.astype(jnp.float32) if x.dtype.itemsize < 4 else x for x in sums]
    if not isinstance(activation, Unfused):
        return activate(activation, *wide)
    function = activation.scalar
    for _ in range(wide[0].ndim):
        function = jax.vmap(function)
    return function(*wide).astype(wide[0].dtype)


def after_product(
    activation: Activation | Unfused, dtype: Any, sums: Any, parts: Callable[[Any], Iterable[jax.Array]] = lambda x: [x]
) -> jax.Array:
    """Its gradient keeps the sums alone, as a kernel's does. Their `parts` are the arguments of `applied`."""
    return jax.checkpoint(lambda sums: applied(activation, *parts(sums)).astype(dtype))(sums)
