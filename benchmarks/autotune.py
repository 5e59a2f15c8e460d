"""Autotunes a baseline that has no default tiles: each result comes from the fastest candidate that is correct."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import timing
from benchmarks.record import failure_reason

MAX_ERROR = 5e-3


class NoCandidateError(Exception):
    """Its message says why the first one failed."""


@jax.jit
def relative_error(got: jax.Array, want: jax.Array) -> jax.Array:
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return jnp.linalg.norm(got - want) / jnp.linalg.norm(want)


def _fastest(programs: Mapping[str, Future[Any]], arguments: Sequence[Any], want: jax.Array) -> str:
    calls, failures = {}, []
    for name, program in programs.items():
        try:
            call = functools.partial(program.result(), *arguments)
            if not (error := float(relative_error(call(), want))) < MAX_ERROR:
                raise ValueError(f"wrong results. The relative error is {error:.3g}.")
        except Exception as problem:
            failures.append(f"{name}: {failure_reason(problem)}")
            print(f"Left out: {failures[-1]}", file=sys.stderr)
        else:
            calls[name] = call
    if not calls:
        raise NoCandidateError(failures[0])
    return timing.fastest(calls)


def tuned(
    candidates: Sequence[Mapping[str, Future[Any]]], arguments: Sequence[Any], results: Sequence[jax.Array]
) -> tuple[list[str], Callable[[], Any]]:
    """The choice for each of `results`, and a call that makes them all."""
    names = [_fastest(programs, arguments, want) for programs, want in zip(candidates, results, strict=True)]
    chosen = [programs[name].result() for programs, name in zip(candidates, names, strict=True)]
    return names, lambda: tuple(program(*arguments) for program in chosen)
