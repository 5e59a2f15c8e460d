"""The public call that says which kernel each call in a function takes."""

import contextvars
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import source_info_util, xla_bridge
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core
from jax.interpreters import partial_eval

from jax_hopper.ops import records
from jax_hopper.ops.records import Record
from jax_hopper.ops.transforms import derivatives, operation
from jax_hopper.ops.transforms.platform import PACKAGE, Platform
from jax_hopper.toolchain import target

_MAIN_OPERANDS = ("query", "key", "value", "lhs", "rhs")


class Records(list[Record]):
    def __repr__(self) -> str:
        if not self:
            return "The function makes no call of jax_hopper."
        rows = [("op", "shapes", "kernel", "called at", "why not a faster kernel"), *map(_row, self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _row(record: Record) -> tuple[str, ...]:
    main = (x for name, x in record.shapes.items() if name in _MAIN_OPERANDS)
    shapes = " ".join(jax.core.ShapedArray(x.shape, x.dtype).str_short(short_dtypes=True) for x in main)
    return record.op, shapes, record.kernel, Path(record.source).name, " ".join(record.reasons)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Records:
    """For each call of ours in `function(*args, **kwargs)`: its op, shapes and kernel, and why no faster one takes it.

    The function is traced and not run, so an array may be a `jax.ShapeDtypeStruct`. Other arguments reach it as they
    are. Without a GPU, `JAX_HOPPER_TARGET` names the one to ask about.

    Returns:
        A list of records that prints as a table. Each has `op`, `shapes`, `kernel`, `reasons`, `config` and `source`.

    Raises:
        Whatever tracing the function raises, and the error of a named `implementation` that cannot run.
    """
    if not callable(function):
        raise TypeError(f"explain takes a function and then its arguments, got {type(function).__name__} first.")
    # A module of nnx is a function too, and may change its own state.
    leaves, tree = jax.tree.flatten((function, args, kwargs))
    arrays = {at: x for at, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)}

    def call(arrays: dict[int, Any]) -> Any:
        given = function, args, kwargs = jax.tree.unflatten(tree, [arrays.get(at, x) for at, x in enumerate(leaves)])
        # What it changes in place is a result too.
        return [x for x in jax.tree.leaves((function(*args, **kwargs), given)) if isinstance(x, jax.Array)]

    def traced() -> Records:
        records.IS_EXPLAINING.set(True)
        # Metadata is part of `jit`'s key, so no trace with records is mistaken for one without.
        with set_xla_metadata(jax_hopper="explain"):
            jaxpr = jax.jit(call).trace(arrays).jaxpr.jaxpr
            used, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
            return Records(_records(used, Platform(platform, None), []))

    platform = "cuda" if os.environ.get(target.VARIABLE) else xla_bridge.canonicalize_platform(jax.default_backend())
    return contextvars.copy_context().run(traced)


def _records(jaxpr: core.Jaxpr, platform: Platform, outer_frames: Sequence[Any]) -> Iterator[Record]:
    for equation in jaxpr.eqns:
        inner = _inner_jaxprs(equation, platform)
        lowered = operation.as_lowered(equation, platform) or derivatives.as_lowered(equation)
        if not (inner or lowered or equation.primitive is records.note_p):
            continue
        # A traceback ends where its trace began.
        frames = [*source_info_util.user_frames(equation.source_info.traceback), *outer_frames]
        if equation.primitive is records.note_p:
            yield dataclasses.replace(equation.params["record"], source=_source(frames))
        elif lowered:
            yield from (dataclasses.replace(x, source=_source(frames)) for x in _records(lowered, platform, []))
        else:
            yield from (record for each in inner for record in _records(each, platform, frames))


def _inner_jaxprs(equation: core.JaxprEqn, platform: Platform) -> list[core.Jaxpr]:
    inner = list(core.jaxprs_in_params(equation.params))
    if platforms := equation.params.get("branches_platforms"):
        # Of `platform_dependent`, whose default comes last.
        return [x for x, names in zip(inner, platforms, strict=True) if names is None or platform.name in names][:1]
    return inner


def _source(frames: Sequence[Any]) -> str:
    """The innermost line that is the user's, or else that of a library such as Flax."""
    callers = (frame for frame in frames if PACKAGE not in Path(frame.file_name).parents)
    caller = min(callers, key=lambda frame: "-packages" in frame.file_name, default=None)
    return f"{caller.file_name}:{caller.start_line}" if caller else ""
