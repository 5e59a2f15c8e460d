"""Tries other tile shapes, stages or splits than the heuristics give, with no change to the source."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax

from jax_hopper.ops import backends

# Made by the first `override` alone, since a new context has every jitted function in the process traced again.
_context = functools.cache(lambda: jax.make_user_context(()))


def active() -> tuple[tuple[str, Any], ...]:
    return _context().value if _context.cache_info().currsize else ()


def override(fields: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """For the calls that this thread traces, and their gradients. A key is `op.backend.field`."""
    ops: Any = backends.ATTENTION, backends.ATTENTION_TANGENT, backends.ATTENTION_BACKWARD, backends.MATMUL
    known = tuple(f"{op.name}.{backend.name}." for op in ops for backend in op.backends() if backend.name != "xla")
    if unknown := [key for key in fields if not key.startswith(known)]:
        starts = ", ".join(dict.fromkeys(known))
        raise ValueError(f"A key to override must begin with one of {starts}, got {unknown[0]!r}.")
    return _context()((*active(), *fields.items()))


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
