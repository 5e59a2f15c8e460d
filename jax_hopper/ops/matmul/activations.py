"""The `activation` argument, and its application by XLA where no kernel's epilogue does that."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jax_hopper.spec.matmul.params import ACTIVATIONS, activate

type Given = str | Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class Function:
    """A user's function of one scalar, or of the gate and `up`. It may close over traced values."""

    scalar: Callable[..., jax.Array]
    arity: int


def checked(given: Any, *, is_gated: bool) -> str | Function:
    """A name, if the kernels know the activation."""
    for name, function in ACTIVATIONS.items():
        if given is function or (isinstance(given, str) and given == name):
            return name
    if not callable(given):
        raise ValueError(f"activation must be one of {[*ACTIVATIONS]} or a function, got {given!r}.")
    # A signature would not say how many arguments a ufunc or a wrapper takes.
    failures = []
    for arity in (1, 2) if is_gated else (1,):
        try:
            result = jax.eval_shape(lambda *scalars: given(*scalars), *[jax.ShapeDtypeStruct((), jnp.float32)] * arity)
        except (TypeError, ValueError, IndexError) as error:
            failures.append(f"With {('one', 'two')[arity - 1]}, it raised {type(error).__name__}: {error}")
            continue
        if getattr(result, "shape", None) != () or not jnp.issubdtype(result.dtype, jnp.floating):
            raise TypeError(f"activation must return one float scalar, got {result}.")
        return Function(given, arity)
    takes = "one scalar, or two (the gate and up)" if is_gated else "one scalar, since there is no gate"
    raise TypeError("\n".join([f"activation must be a function of {takes}.", *failures]))


def applied(activation: str | Function, *sums: jax.Array) -> jax.Array:
    """To the pre-activation, and to the product with `up` if there is one. The result is at least float32."""
    wide = [x.astype(jnp.float32) if x.dtype.itemsize < 4 else x for x in sums]
    if isinstance(activation, str):
        return activate(activation, *wide)
    function = activation.scalar
    for _ in range(wide[0].ndim):
        function = jax.vmap(function)
    value = function(*wide[: activation.arity]).astype(wide[0].dtype)
    return value * wide[1] if len(wide) > activation.arity else value


def after_product(
    activation: str | Function, dtype: Any, sums: Any, parts: Callable[[Any], Iterable[jax.Array]] = lambda x: [x]
) -> jax.Array:
    """Its gradient keeps the sums alone, as a kernel's does. Their `parts` are the arguments of `applied`."""
    return jax.checkpoint(lambda sums: applied(activation, *parts(sums)).astype(dtype))(sums)
