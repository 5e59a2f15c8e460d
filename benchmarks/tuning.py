"""A peer that leaves its tiles to the caller. Each of its results comes from the fastest choice that is right."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import timing
from benchmarks.record import refusal

MOST_ERROR = 5e-3


class NoCandidateError(Exception):
    """Its message says why the first one failed."""


@jax.jit
def relative_error(got: jax.Array, want: jax.Array) -> jax.Array:
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return jnp.linalg.norm(got - want) / jnp.linalg.norm(want)


def _fastest(programs: Mapping[str, Future[Any]], arguments: Sequence[Any], want: jax.Array) -> str:
    calls, refusals = {}, []
    for name, program in programs.items():
        try:
            call = functools.partial(program.result(), *arguments)
            if not (error := float(relative_error(call(), want))) < MOST_ERROR:
                raise ValueError(f"wrong results. The relative error is {error:.3g}.")
        except Exception as failure:
            refusals.append(f"{name}: {refusal(failure)}")
            print(f"Left out: {refusals[-1]}", file=sys.stderr)
        else:
            calls[name] = call
    if not calls:
        raise NoCandidateError(refusals[0])
    return timing.fastest(calls)


def tuned(
    candidates: Sequence[Mapping[str, Future[Any]]], arguments: Sequence[Any], results: Sequence[jax.Array]
) -> tuple[list[str], Callable[[], Any]]:
    """The choice for each of `results`, and a call that makes them all."""
    names = [_fastest(programs, arguments, want) for programs, want in zip(candidates, results, strict=True)]
    chosen = [programs[name].result() for programs, name in zip(candidates, names, strict=True)]
    return names, lambda: tuple(program(*arguments) for program in chosen)
