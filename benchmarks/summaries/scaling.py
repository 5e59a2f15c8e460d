"""The ratios, bars and table of `vmap` and rings."""

from collections.abc import Sequence

from benchmarks.markdown import NamedTables, number, table
from benchmarks.measure import BACKWARD, FORWARD
from benchmarks.ratios import NamedRatios, Ratio
from benchmarks.record import Row
from benchmarks.scaling import WORKLOADS


def _lead(row: Row) -> float:
    return row["tflops"]["ours"] / row["tflops"]["plain"]


def ratios(rows: Sequence[Row]) -> NamedRatios:
    leads = {f"{row['workload']}, {row['pass']}": {"the plain call": _lead(row)} for row in rows}
    for workload in WORKLOADS:
        for name in (f"{workload.name}, {direction}" for direction in (FORWARD, BACKWARD)):
            yield name, Ratio({name: leads.get(name, {})}, workload.bar)


def tables(rows: Sequence[Row]) -> NamedTables:
    lines: dict[str, list[str]] = {}
    for row in rows:
        line = lines.setdefault(row["workload"], [row["workload"]])
        line += ["{ours:.0f} / {plain:.0f}".format(**row["tflops"]), number(_lead(row), 2)]
    yield "rates", table(["TFLOP/s, this / plain", "Forward", "Ratio", "Backward", "Ratio"], lines.values())
