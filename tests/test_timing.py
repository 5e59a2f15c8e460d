"""The benchmarks' timing, against a clock that only the timed functions advance."""

import itertools

import pytest

from benchmarks import timing


class Clock:
    def __init__(self):
        self.now, self.calls_since_cooldown = 0.0, 0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now, self.calls_since_cooldown = self.now + seconds, 0

    def call(self, seconds):
        self.now, self.calls_since_cooldown = self.now + seconds, self.calls_since_cooldown + 1


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "time", Clock())
    return timing.time


@pytest.mark.parametrize("method", [timing.STEADY, timing.BURSTS])
def test_neither_cooldowns_nor_the_first_call_nor_a_stall_count(method, clock):
    def function(seconds):
        calls = itertools.count()
        return lambda: clock.call(1.0 if next(calls) in (0, 7) else seconds)

    seconds = timing.median_seconds({"quick": function(0.001), "slow": function(0.04)}, method)
    assert seconds == pytest.approx({"quick": 0.001, "slow": 0.04})


def test_a_burst_does_not_depend_on_which_call_is_throttled(clock):
    def function(throttled):
        return lambda: clock.call(0.046 if clock.calls_since_cooldown == throttled else 0.04)

    seconds = timing.median_seconds({"first": function(0), "last": function(2)}, timing.BURSTS)
    assert seconds == pytest.approx({"first": 0.042, "last": 0.042})
