"""Times jitted calls by the wall clock."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

type Function = Callable[[], Any]
type Sampler = Callable[[], float]  # Takes one sample of the seconds for a call.

_SECONDS_PER_SAMPLE = 0.03
_CALLS_PER_BURST = 3


def _seconds(function: Function, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = function()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def _warm_seconds(function: Function, calls: int) -> float:
    jax.block_until_ready(function())
    return _seconds(function, calls)


def _steady_sampler(function: Function) -> Sampler:
    calls = max(2, round(_SECONDS_PER_SAMPLE / _warm_seconds(function, 2)))
    return functools.partial(_warm_seconds, function, calls)


def _burst_sampler(function: Function) -> Sampler:
    """A burst's total varies about half as much as that of its later calls, so it has no warm-up call of its own."""
    jax.block_until_ready(function())
    return functools.partial(_seconds, function, _CALLS_PER_BURST)


class Method(NamedTuple):
    prepare: Callable[[Function], Sampler]
    cooldown_seconds: float  # Before each sample.


STEADY = Method(_steady_sampler, 0.03)
# For calls of tens of milliseconds, some of which the GPU's power limit throttles.
BURSTS = Method(_burst_sampler, 0.2)


def median_seconds(functions: Mapping[str, Function], method: Method = STEADY, rounds: int = 5) -> dict[str, float]:
    """For one call of each. The samples are interleaved, so that all functions meet the same temperature."""
    samplers = {name: method.prepare(function) for name, function in functions.items()}
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for _ in range(rounds):
        for name, sample in samplers.items():
            time.sleep(method.cooldown_seconds)
            samples[name].append(sample())
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def fastest(functions: Mapping[str, Function]) -> str:
    """Two rounds are enough to choose among tiles."""
    seconds = median_seconds(functions, rounds=2)
    return min(seconds, key=seconds.__getitem__)
