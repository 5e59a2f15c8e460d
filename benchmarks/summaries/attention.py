"""Attention's ratios, targets and tables."""

from collections.abc import Sequence

from benchmarks.attention_implementations import PACKED_FA3
from benchmarks.attention_workloads import GRID, LAYERS, Workload
from benchmarks.markdown import NamedTables, number, table
from benchmarks.ratios import NamedRatios, Ratio, Speedups, each
from benchmarks.record import BACKWARD, BOTH, FORWARD, OURS, Row

SIZES = sorted({workload.size for workload in GRID})
_MEAN_TARGETS, _CASE_TARGET = {FORWARD: 1.05, BACKWARD: 1.02}, 0.95
_PACKED_TARGET = 1.0
_PASSES = (FORWARD, BACKWARD, BOTH)


def _speedups(row: Row, baselines: Sequence[str]) -> Speedups:
    return {
        baseline: row["tflops"][OURS] / row["tflops"][baseline] for baseline in baselines if baseline in row["tflops"]
    }


def _cases(
    rows: Sequence[Row], workloads: Sequence[Workload], direction: str, baselines: Sequence[str] = ()
) -> dict[str, Speedups]:
    """Against `baselines`, or else against those that count in each row."""
    measured = {row["workload"]: _speedups(row, baselines or row["peers"]) for row in rows if row["pass"] == direction}
    return {workload.name: measured.get(workload.name, {}) for workload in workloads}


def mean(rows: Sequence[Row], size: int, direction: str) -> Ratio:
    return Ratio(_cases(rows, [x for x in GRID if x.size == size], direction), _MEAN_TARGETS.get(direction))


def ratios(rows: Sequence[Row]) -> NamedRatios:
    for direction in _MEAN_TARGETS:
        yield from ((f"D={size} {direction}, mean", mean(rows, size, direction)) for size in SIZES)
        cases = _cases(rows, GRID, direction)
        yield f"{direction}, worst case", Ratio(cases, _CASE_TARGET, is_worst_case=True)
        yield from each(cases, f" {direction}")
    yield from ((f"D={size} {BOTH}, mean", mean(rows, size, BOTH)) for size in SIZES)
    yield from each(_cases(rows, GRID, BOTH), f" {BOTH}")
    for layer in LAYERS:
        if layer.mean_document:
            yield f"{layer.name} against FA3", Ratio(_cases(rows, [layer], BOTH, [PACKED_FA3]), _PACKED_TARGET)
        against = " against a dense mask" if layer.mean_document else ""
        yield f"{layer.name}{against}", Ratio(_cases(rows, [layer], BOTH), layer.target)


def _rates(rows: Sequence[Row]) -> str:
    def line(row: Row) -> list[str]:
        rates, speedups = (
            (number(row["tflops"].get(name), 0) for name in names),
            _speedups(row, [*row["peers"], PACKED_FA3]),
        )
        return [
            row["workload"],
            *rates,
            number(min(speedups.values(), default=None), 2),
            number(speedups.get("cuDNN"), 2),
        ]

    names = list(dict.fromkeys(name for row in rows for name in row["tflops"]))
    return table(["TFLOP/s", *names, "Ratio to fastest baseline", "Ratio to cuDNN"], map(line, rows))


def _means(rows: Sequence[Row]) -> str:
    def line(size: int, direction: str) -> list[str]:
        cases = mean(rows, size, direction).cases
        against = (
            Ratio(
                {
                    name: {baseline: x for baseline, x in case.items() if baseline == only}
                    for name, case in cases.items()
                }
            )
            for only in ("cuDNN", "FA3")
        )
        return [f"D={size} {direction}", *(number(x.value, 2) for x in (*against, Ratio(cases)))]

    lines = (line(size, direction) for size in SIZES for direction in _PASSES)
    return table(["Geometric mean", "To cuDNN", "To FA3", "To fastest baseline"], lines)


def tables(rows: Sequence[Row]) -> NamedTables:
    for title, workloads, direction in (*((x, GRID, x) for x in _PASSES), ("layers", LAYERS, BOTH)):
        if own := [row for row in rows if row["pass"] == direction and row["workload"] in {x.name for x in workloads}]:
            yield title, _rates(own)
    if any(mean(rows, size, FORWARD).value for size in SIZES):
        yield "means", _means(rows)
