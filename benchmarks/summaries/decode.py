"""Decoding's ratios, targets and tables."""

import dataclasses
from collections.abc import Sequence

from benchmarks.decode_workloads import BASELINES, FLAX_MASK, FLOAT8, PAGE_SIZES, WORKLOADS, Workload
from benchmarks.markdown import NamedTables, number, table
from benchmarks.ratios import NamedRatios, Ratio, Speedups, each
from benchmarks.record import OURS, Row

_GRID = [workload for workload in WORKLOADS if workload.is_on_grid]
_LARGE = [workload for workload in _GRID if workload.bytes >= 1e9]
_PAGE_COSTS = {f"Pages of {size}": 0.05 if size >= 64 else 0.15 for size in PAGE_SIZES}
_FLOAT8_BASELINE = "Pages of 64"


def _speedups(row: Row, own: str = OURS, baselines: Sequence[str] = BASELINES) -> Speedups:
    times = row["microseconds"]
    return {baseline: times[baseline] / times[own] for baseline in baselines if baseline in times and own in times}


def _bandwidth(row: Row) -> float:
    return 1e6 * row["bytes"] / row["microseconds"][OURS]


def ratios(rows: Sequence[Row]) -> NamedRatios:
    measured = {row["workload"]: row for row in rows}

    def cases(
        workloads: Sequence[Workload], own: str = OURS, baselines: Sequence[str] = BASELINES
    ) -> dict[str, Speedups]:
        return {x.name: _speedups(measured[x.name], own, baselines) if x.name in measured else {} for x in workloads}

    yield "full caches and T=1, mean", Ratio(cases(_GRID), 1.0)
    yield from each(cases(WORKLOADS))

    to_copy = {name: {"a copy": _bandwidth(row) / row["copy_bytes_per_second"]} for name, row in measured.items()}
    large = {x.name: to_copy.get(x.name, {}) for x in _LARGE}
    yield "bandwidth from 1 GB on, worst case", Ratio(large, 0.92, is_worst_case=True)
    yield from each(large, " bandwidth")

    sparse = next(x for x in WORKLOADS if x.filling == "one eighth full")
    part, full = (measured.get(x.name) for x in (sparse, dataclasses.replace(sparse, filling="")))
    gain = {"a full cache": full["microseconds"][OURS] / part["microseconds"][OURS]} if part and full else {}
    yield "a cache that is one eighth full", Ratio({sparse.name: gain}, 5.0)

    for name, cost in _PAGE_COSTS.items():
        yield f"{name}, worst case", Ratio(cases(_GRID, name, [OURS]), 1 / (1 + cost), is_worst_case=True)
    yield "Float8 from 1 GB on, worst case", Ratio(cases(_LARGE, FLOAT8, [_FLOAT8_BASELINE]), 1.6, is_worst_case=True)
    for name, baseline in {**dict.fromkeys((*_PAGE_COSTS, FLAX_MASK), OURS), FLOAT8: _FLOAT8_BASELINE}.items():
        yield from each(cases(WORKLOADS, name, [baseline]), f", {name}")


def _contiguous_line(row: Row) -> list[str]:
    times = (number(row["microseconds"].get(name), 1) for name in (OURS, *BASELINES, FLAX_MASK))
    speedup, rate = number(min(_speedups(row).values(), default=None), 2), _bandwidth(row)
    return [row["workload"], *times, speedup, f"{rate / 1e9:.0f}", f"{rate / row['copy_bytes_per_second']:.0%}"]


def _paged_line(row: Row) -> list[str]:
    times = row["microseconds"]
    costs = (f"{times[name] / times[OURS] - 1:+.1%}" for name in _PAGE_COSTS)
    return [row["workload"], *costs, number(times[_FLOAT8_BASELINE] / times[FLOAT8], 2)]


def tables(rows: Sequence[Row]) -> NamedTables:
    copy = f"Of a copy's {rows[0]['copy_bytes_per_second'] / 1e9:.0f} GB/s"
    header = ["µs for each call", OURS, *BASELINES, FLAX_MASK, "Ratio to fastest baseline", "GB/s", copy]
    yield "contiguous", table(header, map(_contiguous_line, rows))
    if paged := [_paged_line(row) for row in rows if FLOAT8 in row["microseconds"]]:
        yield "paged", table(["Time over a contiguous cache", *_PAGE_COSTS, "Float8's speed-up"], paged)
