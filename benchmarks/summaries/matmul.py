"""The matrix products' ratios, bars and tables."""

from collections.abc import Sequence

from benchmarks.contenders import OURS
from benchmarks.markdown import NamedTables, number, table
from benchmarks.products import CUBLAS, DENSE, PALLAS, WORKLOADS, XLA
from benchmarks.ratios import Leads, NamedRatios, Ratio, each
from benchmarks.record import Row

_PLAIN = ("Product", "Gradient of a", "Gradient of b")
_FUSED_BARS = {"Bias and GELU": 1.0, "Gated SiLU": 1.05, "Float8": 0.95}
_RAGGED_BAR = 1.2
_HOST_BOUND = "Other: 1024³"


def _leads(row: Row, peers: Sequence[str] = (XLA, CUBLAS, PALLAS)) -> Leads:
    return {peer: row["tflops"][OURS] / rate for peer, rate in row["tflops"].items() if peer in peers}


def _title(row: Row) -> str:
    return row["workload"] + (f", {row['pass']} only" if "pass" in row else "")


def _names(*works: str, forward_only: bool = False) -> list[str]:
    return [_title(x.heading) for x in WORKLOADS if x.work in works and x.forward_only == forward_only]


def ratios(rows: Sequence[Row]) -> NamedRatios:
    titles = [_title(x.heading) for x in WORKLOADS]
    leads = {x: {} for x in titles} | {_title(row): _leads(row) for row in rows}
    yield "bfloat16 products and their gradients, mean", Ratio({x: leads[x] for x in _names(*_PLAIN)}, 1.0)
    for work, bar in _FUSED_BARS.items():
        yield f"{work}, mean", Ratio({x: leads[x] for x in _names(work)}, bar)
    for work, forward_only in (("Ragged with gradients", False), ("Ragged, forward only", True)):
        yield f"{work}, mean", Ratio({x: leads[x] for x in _names("Ragged", forward_only=forward_only)}, _RAGGED_BAR)
    to_dense = {_title(row): _leads(row, [DENSE]) for row in rows}
    dense = {x: to_dense.get(x, {}) for x in _names("Ragged")}
    yield "Ragged against dense, mean", Ratio(dense, 0.75)
    yield from each(dense, " against dense")
    yield from ((x, Ratio({x: leads[x]}, is_host_bound=x == _HOST_BOUND)) for x in titles)


def _rates(rows: Sequence[Row]) -> str:
    def line(row: Row) -> list[str]:
        rates = ("too large" if x in row["out_of_memory"] else number(row["tflops"].get(x), 0) for x in names)
        return [_title(row).removeprefix("Other: "), *rates, number(min(_leads(row).values(), default=None), 2)]

    entered = ((*row["tflops"], *row.get("refusals", ()), *row["out_of_memory"]) for row in rows)
    names = list(dict.fromkeys(name for own in entered for name in own))
    return table(["TFLOP/s", *names, "Ratio to fastest peer"], map(line, rows))


def tables(rows: Sequence[Row]) -> NamedTables:
    for title, works in (("plain", _PLAIN), ("fused", (*_FUSED_BARS, "Ragged")), ("other", ("Other",))):
        if own := [row for row in rows if row["workload"] in _names(*works)]:
            yield title, _rates(own)
