"""Lets a kernel's arguments be named tuples that hold None and compile-time constants, which jax-triton cannot pass.

jax-triton is given plain tuples of the run-time values, and the kernel is compiled for the structure as written. In
the kernel, read such a tuple through its parameter: assigning it to a variable turns its constants into tensors.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import triton.language as tl

type Path = tuple[int, ...]

_RUN_TIME = "run time"


def run_time_part(argument: Any) -> tuple[Any, ...]:
    """Always a tuple, since jax-triton builds another cubin for a bare integer that equals 1."""
    if isinstance(argument, tuple):
        return tuple(leaf for element in argument for leaf in run_time_part(element))
    return () if _is_constant(argument) else (argument,)


def outline(argument: Any) -> Any:
    """The argument's structure and constants."""
    if isinstance(argument, tuple):
        return _like(argument, map(outline, argument))
    return argument if _is_constant(argument) else _RUN_TIME


def fill(outlined: Any, kinds: Iterator[str]) -> Any:
    """Triton's type of an argument, from its outline and the types of its run-time part."""
    if isinstance(outlined, tuple):
        return _like(outlined, [fill(element, kinds) for element in outlined])
    return "constexpr" if _is_constant(outlined) else next(kinds)


def leaves(tree: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, tuple):
        for index, element in enumerate(tree):
            yield from leaves(element, (*path, index))
    else:
        yield path, tree


def replace(tree: Any, path: Path, replacements: Mapping[Path, Any]) -> Any:
    if isinstance(tree, tuple):
        return _like(tree, [replace(element, (*path, index), replacements) for index, element in enumerate(tree)])
    return replacements.get(path, tree)


def constants(outlined: Any, path: Path) -> dict[Path, Any]:
    return {at: getattr(leaf, "value", None) for at, leaf in leaves(outlined, path) if _is_constant(leaf)}


def _is_constant(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, tl.constexpr)


def _like(original: Any, elements: Any) -> tuple[Any, ...]:
    return type(original)(*elements) if hasattr(original, "_fields") else tuple(elements)
