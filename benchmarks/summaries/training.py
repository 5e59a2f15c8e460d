"""The training step's ratios, target and table."""

from collections.abc import Iterator, Sequence

from benchmarks.markdown import NamedTables, number, table
from benchmarks.ratios import NamedRatios, Ratio
from benchmarks.record import OURS, Row
from benchmarks.training import CUDNN, OUR_ATTENTION, WORKLOADS


def _speedup(row: Row, name: str) -> float:
    return row["seconds"][CUDNN] / row["seconds"][name]


def ratios(rows: Sequence[Row]) -> NamedRatios:
    for own, title, target in ((OURS, "our ops", 1.0), (OUR_ATTENTION, "our attention alone", None)):
        speedups = {row["workload"]: {CUDNN: _speedup(row, own)} for row in rows}
        yield from ((f"{x.name}, {title}", Ratio({x.name: speedups.get(x.name, {})}, target)) for x in WORKLOADS)


def _lines(row: Row) -> Iterator[list[str]]:
    for name, seconds in row["seconds"].items():
        speed = [f"{row['tokens'] / seconds:,.0f}", number(1e3 * seconds, 1), number(_speedup(row, name), 3)]
        yield [name, *speed, number(row["peak_bytes"][name] / 1e9, 1)]
    yield from ([name, "", "", "", "too large"] for name in row["out_of_memory"])


def tables(rows: Sequence[Row]) -> NamedTables:
    for row in rows:
        header = [row["workload"], "Tokens/s", "ms for a step", "Ratio to cuDNN", "Peak memory, GB"]
        yield row["workload"], table(header, _lines(row))
