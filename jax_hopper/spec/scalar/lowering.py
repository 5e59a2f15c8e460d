"""From a JAX function of scalars to programs, in the few operations that kernels implement."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_hopper.spec.scalar.graph import Graph, UnsupportedError
from jax_hopper.spec.scalar.program import BITCAST, CAST, CONSTANT, DTYPES, LOAD, OPERATIONS, SELECT, Program, Step

# A scalar stands for the table. So if that is loaded once, a derivative by it is one by the entry that was loaded.
load_p = Primitive(LOAD)
load_p.def_abstract_eval(lambda table, index: table)
ad.defjvp(load_p, lambda tangent, table, index: tangent, None)


def programs(function: Callable[..., Any], *examples: Any) -> Any:
    """One in the place of each result, for arguments of those types. Raises `UnsupportedError`."""
    with jax.numpy_dtype_promotion("standard"):
        graph = _Lowering()
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
        results = graph.trace(closed)
    if graph.tables:
        raise UnsupportedError("an array inside a function that has a custom derivative", None)
    return jax.tree.unflatten(jax.tree.structure(shapes), [Program.of(graph.steps, result) for result in results])


def is_supported(op: str) -> bool:
    return op in (*OPERATIONS, *_EXPANSIONS, CAST, BITCAST, SELECT, CONSTANT)


def _integer_pow(x: Any, y: int) -> Any:
    if y < 2:
        return x if y == 1 else x.dtype.type(1) if y == 0 else 1 / _integer_pow(x, -y)
    root = _integer_pow(x, y // 2)
    return root * root * x if y % 2 else root * root


def _round(x: Any, rounding_method: Any) -> Any:
    below = jax.lax.floor(x)
    is_tie_up = (
        x > 0 if rounding_method == jax.lax.RoundingMethod.AWAY_FROM_ZERO else jax.lax.rem(below, x.dtype.type(2)) != 0
    )
    return jnp.where((x - below > 0.5) | ((x - below == 0.5) & is_tie_up), below + 1, below)


def _widened(function: Callable[..., Any]) -> Callable[..., Any]:
    """Rounds once, as the primitive does."""

    def wide(x: Any, **parameters: Any) -> Any:
        is_narrow = x.dtype in (jnp.bfloat16, jnp.float16)
        return function(x.astype(jnp.float32), **parameters).astype(x.dtype) if is_narrow else function(x, **parameters)

    return wide


# Each takes a primitive's operands and parameters.
_EXPANSIONS: Mapping[str, Callable[..., Any]] = {
    **dict.fromkeys(("copy", "name", "reduce_sum", "reduce_max", "reduce_min"), lambda x, **_: x),
    "add_any": jax.lax.add,
    "gt": lambda x, y: jax.lax.lt(y, x),
    "ge": lambda x, y: jax.lax.le(y, x),
    "clamp": lambda least, x, most: jnp.minimum(jnp.maximum(x, least), most),
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, np.array(-1).astype(x.dtype), x)),
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "square": lambda x: x * x,
    "one_minus_square": _widened(lambda x: (1 + x) * (1 - x)),
    "polynomial": lambda x, *factors, **_: functools.reduce(lambda total, own: total * x + own, reversed(factors)),
    "integer_pow": _widened(_integer_pow),
    "rsqrt": _widened(lambda x, **_: 1 / jnp.sqrt(x)),
    "log2": _widened(lambda x, **_: jnp.log(x) / float(np.log(2))),
    "round": _widened(_round),
}


class _Lowering(Graph):
    """Derivatives have been taken by now, so a custom rule is of no more use."""

    def _on_arrays(self, equation: Any, inputs: list[Any], traceback: Any) -> Sequence[Any]:
        raise UnsupportedError(f"{equation.primitive.name} on an array", traceback)

    def _on_scalars(self, equation: Any, inputs: list[int], traceback: Any) -> Sequence[Any]:
        name, dtypes = equation.primitive.name, [str(x.aval.dtype) for x in (*equation.invars, *equation.outvars)]
        # Not a `custom_vjp`, whose rule need not be linear in the cotangent, and so may have no slope.
        if name == "custom_jvp_call":
            return self._follow(equation.params["call_jaxpr"], inputs, traceback)
        if refused := [dtype for dtype in dtypes if dtype not in DTYPES]:
            raise UnsupportedError(f"{name} on {refused[0]}", traceback)
        if name in _EXPANSIONS:
            return [self._call(functools.partial(_EXPANSIONS[name], **equation.params), *inputs)]
        if name == CAST and dtypes[0] == dtypes[1]:
            return inputs
        if not is_supported(name) or (name == SELECT and dtypes[0] != "bool"):
            raise UnsupportedError(name, traceback)
        return [self._simplified(Step(name, tuple(inputs), dtypes[-1]))]

    def _simplified(self, step: Step) -> int:
        """A slope is then the very steps of the factor that it came from, and every negation is a "neg"."""
        for at, other in {"sub": [step.inputs], "mul": [step.inputs, step.inputs[::-1]]}.get(step.op, ()):
            constant = self.steps[at].constant.item() if self.steps[at].op == CONSTANT else None
            if (step.op, constant) == ("mul", 1):
                return other
            if "int" in step.dtype and (step.op, constant) in (("sub", 0), ("mul", -1)):
                return self._add(Step("neg", (other,), step.dtype))
        return self._add(step)
