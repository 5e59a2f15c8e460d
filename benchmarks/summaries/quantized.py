"""The ratios, targets and table of products with quantised weights."""

from collections.abc import Sequence
from typing import Any

from benchmarks import targets
from benchmarks.markdown import NamedTables, number, table
from benchmarks.quantized import FORMATS, MOST_FEW_ROWS, PRODUCTS, WIDE, WORKLOADS, XLA, Workload
from benchmarks.ratios import NamedRatios, Ratio
from benchmarks.record import OURS, Row

_FOR_FEW_ROWS, _FOR_MANY_ROWS = {"int8": 1.8, "int4": 3.0}, 0.85


def _ratio(rows: Sequence[Row], workloads: Sequence[Workload], format: str, baseline: str, target: Any) -> Ratio:
    """`baseline` is the format that the baselines have."""
    seconds = {row["workload"]: row["seconds"] for row in rows}
    names = [f"{name}, {baseline}" for name in (PRODUCTS if baseline == WIDE else [XLA])]

    def speedups(own: dict[str, float]) -> dict[str, float]:
        return {name: own[name] / own[f"{OURS}, {format}"] for name in names if name in own}

    return Ratio({x.name: speedups(seconds.get(x.name, {})) for x in workloads}, target, is_worst_case=True)


def ratios(rows: Sequence[Row]) -> NamedRatios:
    few, many = [x for x in WORKLOADS if x.rows <= MOST_FEW_ROWS], [x for x in WORKLOADS if x.rows > MOST_FEW_ROWS]
    large, small = [x for x in few if x.exceeds_l2], [x for x in few if not x.exceeds_l2]
    for format in FORMATS:
        yield f"{format}, few rows, against {WIDE}", _ratio(rows, large, format, WIDE, _FOR_FEW_ROWS[format])
        yield f"{format}, few rows of small layers, against {WIDE}", _ratio(rows, small, format, WIDE, None)
        yield f"{format}, few rows, against {XLA}", _ratio(rows, few, format, format, 1.0)
        yield f"{format}, many rows, against {WIDE}", _ratio(rows, many, format, WIDE, _FOR_MANY_ROWS)


def tables(rows: Sequence[Row]) -> NamedTables:
    names = [f"{name}, {format}" for format in (WIDE, *FORMATS) for name in PRODUCTS]
    lines = ([row["workload"], *(number(1e6 * row["seconds"][name], 1) for name in names)] for row in rows)
    yield "times", table(["µs", *names], lines)
    yield "targets", targets.table("Quantised weights", [(name, ratio) for name, ratio in ratios(rows) if ratio.value])
