"""The ratios, targets and table of decoding from a latent cache."""

from collections.abc import Sequence

from benchmarks import latent, markdown, targets
from benchmarks.markdown import NamedTables
from benchmarks.ratios import NamedRatios, Ratio, each
from benchmarks.record import OURS, Row
from benchmarks.summaries import times

_TFLOPS = 560


def _rate(row: Row, amount: str) -> float:
    """In a second."""
    return 1e6 * row[amount] / row["microseconds"][OURS]


def _targets(rows: Sequence[Row]) -> NamedRatios:
    by_name = {row["workload"]: row for row in rows}
    few, many = (by_name.get(x.name) for x in (latent.FEW_HEADS, latent.MANY_HEADS))
    of_copy = {"A copy's bandwidth": _rate(few, "bytes") / few["copy_bytes_per_second"]} if few else {}
    of_rate = {f"{_TFLOPS} TFLOP/s": _rate(many, "flops") / 1e12 / _TFLOPS} if many else {}
    yield "16 heads", Ratio({latent.FEW_HEADS.name: of_copy}, 0.9)
    yield "128 heads", Ratio({latent.MANY_HEADS.name: of_rate}, 1.0)


def ratios(rows: Sequence[Row]) -> NamedRatios:
    yield from _targets(rows)
    yield from each(times.cases(rows, latent.WORKLOADS, [latent.XLA]), f" against {latent.XLA}")


def _line(row: Row) -> list[str]:
    microseconds = (markdown.number(row["microseconds"][name], 1) for name in (OURS, latent.XLA))
    rates = markdown.number(_rate(row, "bytes") / 1e9, 0), markdown.number(_rate(row, "flops") / 1e12, 0)
    return [row["workload"], *microseconds, targets.speedup(times.speedup(row)), *rates]


def tables(rows: Sequence[Row]) -> NamedTables:
    yield "times", markdown.table(["µs per call", OURS, latent.XLA, "Speedup", "GB/s", "TFLOP/s"], map(_line, rows))
    yield "targets", targets.table("Latent cache", _targets(rows))
