"""The matrix products' ratios, targets and tables."""

from collections.abc import Sequence

from benchmarks.markdown import NamedTables, number, table
from benchmarks.matmul_workloads import CUBLAS, DENSE, PALLAS, WORKLOADS, XLA
from benchmarks.ratios import NamedRatios, Ratio, Speedups, each
from benchmarks.record import OURS, Row

_PLAIN = ("Product", "Gradient of a", "Gradient of b")
_FUSED_TARGETS = {"Bias and GELU": 1.0, "Gated SiLU": 1.05, "Float8": 0.95}
_RAGGED_TARGET = 1.2
_HOST_BOUND = "Other: 1024³"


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
        yield (
            f"{kind}, mean",
            Ratio({x: speedups[x] for x in _names("Ragged", forward_only=forward_only)}, _RAGGED_TARGET),
        )
    to_dense = {_title(row): _speedups(row, [DENSE]) for row in rows}
    dense = {x: to_dense.get(x, {}) for x in _names("Ragged")}
    yield "Ragged against dense, mean", Ratio(dense, 0.75)
    yield from each(dense, " against dense")
    yield from ((x, Ratio({x: speedups[x]}, is_host_bound=x == _HOST_BOUND)) for x in titles)


def _rates(rows: Sequence[Row]) -> str:
    def line(row: Row) -> list[str]:
        rates = ("too large" if x in row["out_of_memory"] else number(row["tflops"].get(x), 0) for x in names)
        return [_title(row).removeprefix("Other: "), *rates, number(min(_speedups(row).values(), default=None), 2)]

    entered = ((*row["tflops"], *row.get("refusals", ()), *row["out_of_memory"]) for row in rows)
    names = list(dict.fromkeys(name for own in entered for name in own))
    return table(["TFLOP/s", *names, "Ratio to fastest baseline"], map(line, rows))


def tables(rows: Sequence[Row]) -> NamedTables:
    for title, kinds in (("plain", _PLAIN), ("fused", (*_FUSED_TARGETS, "Ragged")), ("other", ("Other",))):
        if own := [row for row in rows if row["workload"] in _names(*kinds)]:
            yield title, _rates(own)
