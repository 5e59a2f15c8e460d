"""The matrix products' ratios, targets and tables."""

from collections.abc import Sequence

from benchmarks import targets
from benchmarks.markdown import NamedTables, number, table
from benchmarks.matmul_workloads import CUBLAS, DENSE, FAST_ACCUMULATION, PALLAS, WORKLOADS, XLA
from benchmarks.ratios import NamedRatios, Ratio, Speedups, each
from benchmarks.record import OURS, Row

_PLAIN = ("Product", "Gradient of a", "Gradient of b")
_FUSED_TARGETS = {"Bias and GELU": 1.0, "Gated SiLU": 1.05, "Float8": 0.95}
_RAGGED_TARGET = 1.2
_HOST_BOUND = "Other: 1024³"
_TABLES = {
    "plain": _PLAIN,
    "fused": ("Bias and GELU", "Gated SiLU"),
    "float8": ("Float8",),
    "ragged": ("Ragged",),
    "other": ("Other",),
}
_COLUMN_TITLES = {FAST_ACCUMULATION: "cuBLASLt, fast accumulation"}


def _speedups(row: Row, baselines: Sequence[str] = (XLA, CUBLAS, PALLAS)) -> Speedups:
    return {baseline: row["tflops"][OURS] / rate for baseline, rate in row["tflops"].items() if baseline in baselines}


def _title(row: Row) -> str:
    return row["workload"] + (f", {row['pass']} only" if "pass" in row else "")


def _names(*kinds: str, forward_only: bool = False) -> list[str]:
    return [_title(x.row_key) for x in WORKLOADS if x.kind in kinds and x.forward_only == forward_only]


def ratios(rows: Sequence[Row]) -> NamedRatios:
    titles = [_title(x.row_key) for x in WORKLOADS]
    speedups = {x: {} for x in titles} | {_title(row): _speedups(row) for row in rows}
    yield "bfloat16 products and their gradients, mean", Ratio({x: speedups[x] for x in _names(*_PLAIN)}, 1.0)
    for kind, target in _FUSED_TARGETS.items():
        yield f"{kind}, mean", Ratio({x: speedups[x] for x in _names(kind)}, target)
    for kind, forward_only in (("Ragged with gradients", False), ("Ragged, forward only", True)):
        cases = {x: speedups[x] for x in _names("Ragged", forward_only=forward_only)}
        yield f"{kind}, mean", Ratio(cases, _RAGGED_TARGET)
    to_dense = {_title(row): _speedups(row, [DENSE]) for row in rows}
    dense = {x: to_dense.get(x, {}) for x in _names("Ragged")}
    yield "Ragged against dense, mean", Ratio(dense, 0.75)
    yield from each(dense, " against dense")
    yield from ((x, Ratio({x: speedups[x]}, is_host_bound=x == _HOST_BOUND)) for x in titles)


def _rates(rows: Sequence[Row]) -> str:
    def line(row: Row) -> list[str]:
        rates = ("too large" if x in row["out_of_memory"] else number(row["tflops"].get(x), 0) for x in names)
        speedup = targets.speedup(min(_speedups(row).values(), default=None))
        return [_title(row).removeprefix("Other: "), *rates, speedup]

    attempted = ((*row["tflops"], *row.get("refusals", ()), *row["out_of_memory"]) for row in rows)
    names = list(dict.fromkeys(name for own in attempted for name in own))
    return table(["TFLOP/s", *(_COLUMN_TITLES.get(name, name) for name in names), "Speedup"], map(line, rows))


def tables(rows: Sequence[Row]) -> NamedTables:
    for title, kinds in _TABLES.items():
        if own := [row for row in rows if row["workload"] in _names(*kinds)]:
            yield title, _rates(own)
    if means := [(name, ratio) for name, ratio in ratios(rows) if ratio.target and ratio.value]:
        yield "means", targets.table("Matrix products", means)
