"""The ratios, targets and tables of `vmap` and rings."""

from collections.abc import Sequence

from benchmarks import targets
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
    named = dict(ratios(rows))

    def line(row: Row) -> list[str]:
        name = f"{row['workload']}, {row['pass']}"
        rates = (number(row["tflops"][variant], 0) for variant in ("ours", "plain"))
        # The plain call is ours too, so a ratio below 1 is an overhead and not a loss to a baseline.
        ratio = targets.speedup(_speedup(row), marks_loss=False)
        return [name, *rates, ratio, *targets.columns(named.get(name, Ratio({})))]

    for title, is_vmap in (("vmap", True), ("rings", False)):
        if own := [row for row in rows if row["workload"].startswith("vmap") == is_vmap]:
            yield title, table(["TFLOP/s", "This call", "Plain call", "Ratio", *targets.HEADER], map(line, own))
