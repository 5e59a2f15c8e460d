"""Tries other tile shapes, stages or splits than the heuristics give, with no change to the source."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import jax

from jax_hopper.ops import backends

OVERRIDES: ContextVar[tuple[tuple[str, Any], ...]] = ContextVar("overrides", default=())
# Made on first use, since it lengthens the key of every jitted function in the process.
_jit_key = functools.cache(jax.make_user_context)


@contextlib.contextmanager
def tracing_with[Value](variable: ContextVar[Value], value: Value) -> Iterator[None]:
    """Sets a variable that tracing reads, and keeps `jit` from reusing what it traced under another value."""
    token = variable.set(value)
    try:
        with _jit_key()((_jit_key().value, value)):
            yield
    finally:
        variable.reset(token)


def override(fields: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """For the calls that this thread traces, and their gradients. A key is `op.backend.field`."""
    ops: Any = backends.ATTENTION, backends.ATTENTION_BACKWARD, backends.MATMUL
    known = tuple(f"{op.name}.{backend.name}." for op in ops for backend in op.backends() if backend.name != "xla")
    if unknown := [key for key in fields if not key.startswith(known)]:
        raise ValueError(f"A key to override must begin with one of {', '.join(known)}, got {unknown[0]!r}.")
    return tracing_with(OVERRIDES, (*OVERRIDES.get(), *fields.items()))


def overridden(config: Any, path: str, overrides: tuple[tuple[str, Any], ...]) -> Any:
    """`path` is the start of the keys that name the fields of `config`."""
    for key, value in overrides:
        if key.startswith(f"{path}."):
            name, *inner = key.removeprefix(f"{path}.").split(".")
            if name not in getattr(config, "__dataclass_fields__", ()):
                raise ValueError(f"{key} names no field of {config}.")
            changed = overridden(getattr(config, name), f"{path}.{name}", ((key, value),)) if inner else value
            config = dataclasses.replace(config, **{name: changed})
    return config
