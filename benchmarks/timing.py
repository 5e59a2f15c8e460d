"""Times jitted calls by the wall clock."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

_ROUNDS = 5
_SECONDS_PER_TURN = 0.03
_REST_SECONDS = 0.03


def race(entries: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Median seconds for one call. Entries take turns and rest between them, so that all meet the same heat."""
    calls = {name: max(2, round(_SECONDS_PER_TURN / _seconds(entry, 2))) for name, entry in entries.items()}
    samples: dict[str, list[float]] = {name: [] for name in entries}
    for _ in range(_ROUNDS):
        for name, entry in entries.items():
            time.sleep(_REST_SECONDS)
            samples[name].append(_seconds(entry, calls[name]))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _seconds(entry: Callable[[], Any], calls: int) -> float:
    jax.block_until_ready(entry())
    start = time.perf_counter()
    for _ in range(calls):
        result = entry()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls
