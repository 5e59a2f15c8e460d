"""Times jitted calls by the wall clock."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

type Entries = Mapping[str, Callable[[], Any]]

_ROUNDS = 5
_SECONDS_PER_TURN = 0.03
_REST_SECONDS = 0.03
_CALLS_PER_BURST = 3
_REST_SECONDS_BEFORE_BURST = 0.2


def race(entries: Entries, rounds: int = _ROUNDS) -> dict[str, float]:
    """Median seconds for one call. Entries take turns and rest between them, so that all meet the same heat."""

    def turn(entry: Callable[[], Any]) -> Callable[[], float]:
        calls = max(2, round(_SECONDS_PER_TURN / _warm_seconds(entry, 2)))
        return functools.partial(_warm_seconds, entry, calls)

    return _medians({name: turn(entry) for name, entry in entries.items()}, _REST_SECONDS, rounds)


def fastest(entries: Entries) -> str:
    """By a short race, which is enough to choose among tiles."""
    seconds = race(entries, rounds=2)
    return min(seconds, key=seconds.__getitem__)


def race_in_bursts(entries: Entries) -> dict[str, float]:
    """For calls of tens of milliseconds, of which the GPU's power limit slows now one and now the next.

    A burst's total moves about half as much as that of its later calls, so none goes untimed.
    """
    for entry in entries.values():
        jax.block_until_ready(entry())
    turns = {name: functools.partial(_seconds, entry, _CALLS_PER_BURST) for name, entry in entries.items()}
    return _medians(turns, _REST_SECONDS_BEFORE_BURST, _ROUNDS)


def _medians(turns: Mapping[str, Callable[[], float]], rest_seconds: float, rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            time.sleep(rest_seconds)
            samples[name].append(turn())
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _warm_seconds(entry: Callable[[], Any], calls: int) -> float:
    jax.block_until_ready(entry())
    return _seconds(entry, calls)


def _seconds(entry: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = entry()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls
