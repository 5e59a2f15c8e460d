"""The ratios, targets and table of products in float8."""

from collections.abc import Sequence

from benchmarks import targets
from benchmarks.float8 import TARGETS, WORKLOADS
from benchmarks.markdown import NamedTables, number, table
from benchmarks.matmul_workloads import CUBLAS
from benchmarks.ratios import NamedRatios, Ratio
from benchmarks.record import OURS, Row


def _speedup(row: Row) -> float:
    return row["seconds"][CUBLAS] / row["seconds"][OURS]


def ratios(rows: Sequence[Row]) -> NamedRatios:
    speedups = {row["workload"]: {CUBLAS: _speedup(row)} for row in rows}
    for kind, target in TARGETS.items():
        yield kind, Ratio({x.name: speedups.get(x.name, {}) for x in WORKLOADS if x.kind == kind}, target)


def tables(rows: Sequence[Row]) -> NamedTables:
    def line(row: Row) -> list[str]:
        return [
            row["workload"],
            *(number(1e6 * row["seconds"][x], 0) for x in (OURS, CUBLAS)),
            number(_speedup(row), 3),
        ]

    yield "times", table(["µs", OURS, f"{CUBLAS}, bfloat16", "Speedup"], map(line, rows))
    yield "targets", targets.table("Float8", [(name, ratio) for name, ratio in ratios(rows) if ratio.value])
