"""The ratios, targets and table of `vmap` and rings."""

from collections.abc import Sequence

from benchmarks.markdown import NamedTables, number, table
from benchmarks.ratios import NamedRatios, Ratio
from benchmarks.record import BACKWARD, FORWARD, Row
from benchmarks.scaling import WORKLOADS


def _speedup(row: Row) -> float:
    return row["tflops"]["ours"] / row["tflops"]["plain"]


def ratios(rows: Sequence[Row]) -> NamedRatios:
    speedups = {f"{row['workload']}, {row['pass']}": {"the plain call": _speedup(row)} for row in rows}
    for workload in WORKLOADS:
        for name in (f"{workload.name}, {direction}" for direction in (FORWARD, BACKWARD)):
            yield name, Ratio({name: speedups.get(name, {})}, workload.target)


def tables(rows: Sequence[Row]) -> NamedTables:
    lines: dict[str, list[str]] = {}
    for row in rows:
        line = lines.setdefault(row["workload"], [row["workload"]])
        line += ["{ours:.0f} / {plain:.0f}".format(**row["tflops"]), number(_speedup(row), 2)]
    yield "rates", table(["TFLOP/s, this / plain", "Forward", "Ratio", "Backward", "Ratio"], lines.values())
