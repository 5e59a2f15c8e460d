"""The ratios, targets and table of continuous batching."""

from collections.abc import Sequence

from benchmarks import targets
from benchmarks.markdown import NamedTables
from benchmarks.ratios import NamedRatios, Ratio
from benchmarks.record import Row
from benchmarks.serving import APPENDS, DEFAULT, FLOAT8, INVARIANT, MIXED, SMALL_POOL, TWO_CALLS, WIDE_PAGES
from benchmarks.summaries import times

# This leaves room for noise. A copy of the pool would give a sixteenth.
_SAME_TIME = 0.9


def _mixed(rows: Sequence[Row]) -> Ratio:
    return Ratio(times.cases(rows, [MIXED], [TWO_CALLS]), 1.0)


def _appends(rows: Sequence[Row]) -> Ratio:
    return Ratio(times.cases(rows, APPENDS, [SMALL_POOL]), _SAME_TIME, is_worst_case=True)


def _invariant(rows: Sequence[Row]) -> Ratio:
    return Ratio(times.cases(rows, INVARIANT, [DEFAULT]), 1 / 1.2, is_worst_case=True)


def _float8(rows: Sequence[Row]) -> Ratio:
    return Ratio(times.cases(rows, FLOAT8, [WIDE_PAGES]), 0.9, is_worst_case=True)


def ratios(rows: Sequence[Row]) -> NamedRatios:
    yield "one ragged call against two", _mixed(rows)
    yield "appending to a large pool, worst case", _appends(rows)
    yield "batch invariance, worst case", _invariant(rows)
    yield "prefill from float8 pages, worst case", _float8(rows)


def tables(rows: Sequence[Row]) -> NamedTables:
    notes = [
        targets.for_each_row("one ragged call is at least as fast as two calls", _mixed(rows)),
        targets.for_each_row(f"appending to a large pool keeps {_SAME_TIME} of its speed", _appends(rows)),
        targets.for_each_row("batch invariance takes at most 20% more time", _invariant(rows)),
        targets.for_each_row("prefill from float8 pages keeps 0.9 of bfloat16's speed", _float8(rows)),
    ]
    yield "times", "\n".join([times.table("µs per call", rows), "", *notes])
