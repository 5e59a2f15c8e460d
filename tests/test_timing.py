"""The benchmarks' races, against a clock that only the entries advance."""

import itertools

import pytest

from benchmarks import timing


class Clock:
    def __init__(self):
        self.now, self.calls_since_rest = 0.0, 0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now, self.calls_since_rest = self.now + seconds, 0

    def call(self, seconds):
        self.now, self.calls_since_rest = self.now + seconds, self.calls_since_rest + 1


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "time", Clock())
    return timing.time


@pytest.mark.parametrize("race", [timing.race, timing.race_in_bursts])
def test_neither_rests_nor_the_first_call_nor_a_stall_count(race, clock):
    def entry(seconds):
        calls = itertools.count()
        return lambda: clock.call(1.0 if next(calls) in (0, 7) else seconds)

    assert race({"quick": entry(0.001), "slow": entry(0.04)}) == pytest.approx({"quick": 0.001, "slow": 0.04})


def test_a_burst_does_not_depend_on_which_call_is_throttled(clock):
    def entry(throttled):
        return lambda: clock.call(0.046 if clock.calls_since_rest == throttled else 0.04)

    seconds = timing.race_in_bursts({"first": entry(0), "last": entry(2)})
    assert seconds == pytest.approx({"first": 0.042, "last": 0.042})
