"""The training step's ratios, target and table."""

from collections.abc import Iterator, Sequence

from benchmarks import targets
from benchmarks.markdown import NamedTables, number, table
from benchmarks.ratios import NamedRatios, Ratio
from benchmarks.record import OURS, Row
from benchmarks.training import CUDNN, OUR_ATTENTION, WORKLOADS

_TARGET = 1.0


def _speedup(row: Row, name: str) -> float:
    return row["seconds"][CUDNN] / row["seconds"][name]


def ratios(rows: Sequence[Row]) -> NamedRatios:
    for own, title, target in ((OURS, "our ops", _TARGET), (OUR_ATTENTION, "our attention alone", None)):
        speedups = {row["workload"]: {CUDNN: _speedup(row, own)} for row in rows}
        yield from ((f"{x.name}, {title}", Ratio({x.name: speedups.get(x.name, {})}, target)) for x in WORKLOADS)


def _lines(row: Row) -> Iterator[list[str]]:
    for name, seconds in row["seconds"].items():
        figures = [
            f"{row['tokens'] / seconds:,.0f}",
            number(1e3 * seconds, 1),
            number(row["peak_bytes"][name] / 1e9, 1),
        ]
        ratio = Ratio({name: {CUDNN: _speedup(row, name)}}, _TARGET if name == OURS else None)
        yield [name, *figures, targets.speedup(ratio.value), *targets.columns(ratio)]
    yield from ([name, "", "", "too large", "", "", ""] for name in row["out_of_memory"])


def tables(rows: Sequence[Row]) -> NamedTables:
    for row in rows:
        header = [row["workload"], "Tokens/s", "ms per step", "Peak memory, GB", "Over cuDNN", *targets.HEADER]
        yield row["workload"], table(header, _lines(row))
