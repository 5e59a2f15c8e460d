"""The matrix products' ratios, bars and tables."""

from collections.abc import Sequence

from benchmarks.contenders import OURS
from benchmarks.markdown import NamedTables, number, table
from benchmarks.products import CUBLAS, DENSE, WORKLOADS, XLA
from benchmarks.ratios import Leads, NamedRatios, Ratio, each
from benchmarks.record import Row

_PLAIN = ("Product", "Gradient of a", "Gradient of b")
_FUSED_BARS = {"Bias and GELU": 1.0, "Gated SiLU": 1.05, "Float8": 0.95}
_HOST_BOUND = "Other: 1024³"


def _leads(row: Row, peers: Sequence[str] = (XLA, CUBLAS)) -> Leads:
    return {peer: row["tflops"][OURS] / rate for peer, rate in row["tflops"].items() if peer in peers}


def _names(*works: str) -> list[str]:
    return [workload.name for workload in WORKLOADS if workload.work in works]


def ratios(rows: Sequence[Row]) -> NamedRatios:
    leads = {x.name: {} for x in WORKLOADS} | {row["workload"]: _leads(row) for row in rows}
    yield "bfloat16 products and their gradients, mean", Ratio({x: leads[x] for x in _names(*_PLAIN)}, 1.0)
    for work, bar in _FUSED_BARS.items():
        yield f"{work}, mean", Ratio({x: leads[x] for x in _names(work)}, bar)
    too_large = [row["workload"] for row in rows if XLA in row["out_of_memory"]]
    yield "Ragged, mean where XLA's fits", Ratio({x: leads[x] for x in _names("Ragged") if x not in too_large}, 1.2)
    to_dense = {row["workload"]: _leads(row, [DENSE]) for row in rows}
    dense = {x: to_dense.get(x, {}) for x in _names("Ragged")}
    yield "Ragged against dense, mean", Ratio(dense, 0.75)
    yield from each(dense, " against dense")
    yield from ((x.name, Ratio({x.name: leads[x.name]}, is_host_bound=x.name == _HOST_BOUND)) for x in WORKLOADS)


def _rates(rows: Sequence[Row]) -> str:
    def line(row: Row) -> list[str]:
        rates = ("too large" if x in row["out_of_memory"] else number(row["tflops"].get(x), 0) for x in names)
        return [row["workload"].removeprefix("Other: "), *rates, number(min(_leads(row).values(), default=None), 2)]

    names = list(dict.fromkeys(name for row in rows for name in (*row["tflops"], *row["out_of_memory"])))
    return table(["TFLOP/s", *names, "Ratio to the faster XLA"], map(line, rows))


def tables(rows: Sequence[Row]) -> NamedTables:
    for title, works in (("plain", _PLAIN), ("fused", (*_FUSED_BARS, "Ragged")), ("other", ("Other",))):
        if own := [row for row in rows if row["workload"] in _names(*works)]:
            yield title, _rates(own)
