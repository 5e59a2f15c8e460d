"""Decoding's ratios, targets and tables."""

import dataclasses
from collections.abc import Sequence

from benchmarks import targets
from benchmarks.decode_workloads import BASELINES, FLAX_MASK, FLOAT8, PAGE_SIZES, WORKLOADS, Workload
from benchmarks.markdown import NamedTables, number, table
from benchmarks.ratios import NamedRatios, Ratio, Speedups, each
from benchmarks.record import OURS, Row

_GRID = [workload for workload in WORKLOADS if workload.is_on_grid]
_LARGE = [workload for workload in _GRID if workload.bytes >= 1e9]
_PAGE_COSTS = {f"Pages of {size}": 0.05 if size >= 64 else 0.15 for size in PAGE_SIZES}
_FLOAT8_BASELINE = "Pages of 64"
_MEAN, _ONE_EIGHTH = "full caches and T=1, mean", "a cache that is one eighth full"
_BANDWIDTH, _LARGE_FLOAT8 = "bandwidth from 1 GB on, worst case", "Float8 from 1 GB on, worst case"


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

    yield _MEAN, Ratio(cases(_GRID), 1.0)
    yield from each(cases(WORKLOADS))

    to_copy = {name: {"a copy": _bandwidth(row) / row["copy_bytes_per_second"]} for name, row in measured.items()}
    large = {x.name: to_copy.get(x.name, {}) for x in _LARGE}
    yield _BANDWIDTH, Ratio(large, 0.92, is_worst_case=True)
    yield from each(large, " bandwidth")

    sparse = next(x for x in WORKLOADS if x.filling == "one eighth full")
    part, full = (measured.get(x.name) for x in (sparse, dataclasses.replace(sparse, filling="")))
    gain = {"a full cache": full["microseconds"][OURS] / part["microseconds"][OURS]} if part and full else {}
    yield _ONE_EIGHTH, Ratio({sparse.name: gain}, 5.0)

    for name, cost in _PAGE_COSTS.items():
        yield f"{name}, worst case", Ratio(cases(_GRID, name, [OURS]), 1 / (1 + cost), is_worst_case=True)
    yield _LARGE_FLOAT8, Ratio(cases(_LARGE, FLOAT8, [_FLOAT8_BASELINE]), 1.6, is_worst_case=True)
    for name, baseline in {**dict.fromkeys((*_PAGE_COSTS, FLAX_MASK), OURS), FLOAT8: _FLOAT8_BASELINE}.items():
        yield from each(cases(WORKLOADS, name, [baseline]), f", {name}")


def _contiguous_line(row: Row) -> list[str]:
    times = (number(row["microseconds"].get(name), 1) for name in (OURS, *BASELINES, FLAX_MASK))
    speedup, rate = targets.speedup(min(_speedups(row).values(), default=None)), _bandwidth(row)
    return [row["workload"], *times, speedup, f"{rate / 1e9:.0f}", f"{rate / row['copy_bytes_per_second']:.0%}"]


def _paged_line(row: Row) -> list[str]:
    times = row["microseconds"]
    costs = (f"{times[name] / times[OURS] - 1:+.1%}" for name in _PAGE_COSTS)
    return [row["workload"], *costs, targets.speedup(times[_FLOAT8_BASELINE] / times[FLOAT8])]


def tables(rows: Sequence[Row]) -> NamedTables:
    named = dict(ratios(rows))
    bandwidth, float8 = named[_BANDWIDTH], named[_LARGE_FLOAT8]
    large = "with T=1, every full cache of 1 GB or more"

    copy = f"Of a copy's {rows[0]['copy_bytes_per_second'] / 1e9:.0f} GB/s"
    times = table(["µs per call", OURS, *BASELINES, FLAX_MASK, "Speedup", "GB/s", copy], map(_contiguous_line, rows))
    note = targets.for_each_row(f"{large} is read at {bandwidth.target:.0%} of a copy's bandwidth or more", bandwidth)
    yield "contiguous", f"{times}\n\n{note}"

    if named[_MEAN].value or named[_ONE_EIGHTH].value:
        yield "summary", targets.table("Decoding", ((name, named[name]) for name in (_MEAN, _ONE_EIGHTH)))

    if paged := [_paged_line(row) for row in rows if FLOAT8 in row["microseconds"]]:
        notes = [
            targets.for_each_row(f"with T=1, {name.lower()} add at most {cost:.0%}", named[f"{name}, worst case"])
            for name, cost in _PAGE_COSTS.items()
        ]
        notes.append(targets.for_each_row(f"{large} is at least {float8.target} times as fast in float8", float8))
        costs = table(["Time added to a contiguous cache's", *_PAGE_COSTS, "Float8's speedup"], paged)
        yield "paged", "\n".join([costs, "", *notes])
