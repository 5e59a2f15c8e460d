"""The public call that says which kernel each call in a function takes."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import source_info_util, xla_bridge
from jax.extend import core

from jax_hopper.ops import records, tuning
from jax_hopper.ops.records import Record
from jax_hopper.ops.transforms import operation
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
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {at: x for at, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)}

    def call(arrays: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(at, x) for at, x in enumerate(leaves)])
        return [x for x in jax.tree.leaves(function(*args, **kwargs)) if isinstance(x, jax.Array)]

    name = "cuda" if os.environ.get(target.VARIABLE) else xla_bridge.canonicalize_platform(jax.default_backend())
    with tuning.tracing_with(records.IS_EXPLAINING, True):
        return Records(_records(jax.jit(call).trace(arrays).jaxpr.jaxpr, Platform(name, None)))


def _records(jaxpr: core.Jaxpr, platform: Platform, source: str = "") -> Iterator[Record]:
    for equation in jaxpr.eqns:
        if equation.primitive is records.note_p:
            yield dataclasses.replace(equation.params["record"], source=source or _source(equation))
        elif (lowered := operation.as_lowered(equation, platform)) is not None:
            yield from _records(lowered, platform, source or _source(equation))
        else:
            for inner in core.jaxprs_in_params(equation.params):
                yield from _records(inner, platform, source)


def _source(equation: core.JaxprEqn) -> str:
    """The innermost line that is the user's, or else that of a library such as Flax."""
    frames = source_info_util.user_frames(equation.source_info.traceback)
    callers = (frame for frame in frames if PACKAGE not in Path(frame.file_name).parents)
    caller = min(callers, key=lambda frame: "-packages" in frame.file_name, default=None)
    return f"{caller.file_name}:{caller.start_line}" if caller else ""
