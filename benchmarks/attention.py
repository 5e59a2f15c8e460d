"""Checks attention's results, then times it beside every installed peer."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measure import Race
from benchmarks.record import Row
from benchmarks.workloads import GRID, LAYERS, Workload

WORKLOADS = GRID + LAYERS


def measure(workloads: Sequence[Workload]) -> Iterator[Row]:
    # All compiling ends before any timing, since XLA tunes its kernels on the GPU.
    with ThreadPoolExecutor() as pool:
        races = [Race(workload, pool.submit) for workload in workloads]
    for race in races:
        yield from race.run()
