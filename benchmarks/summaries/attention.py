"""Attention's ratios, bars and tables."""

from collections.abc import Sequence

from benchmarks.contenders import OURS, PACKED_FA3
from benchmarks.markdown import NamedTables, number, table
from benchmarks.measure import BACKWARD, BOTH, FORWARD
from benchmarks.ratios import Leads, NamedRatios, Ratio, each
from benchmarks.record import Row
from benchmarks.workloads import GRID, LAYERS, Workload

SIZES = sorted({workload.size for workload in GRID})
_MEAN_BARS, _CELL_BAR = {FORWARD: 1.05, BACKWARD: 1.02}, 0.95
_PACKED_BAR = 1.0
_PASSES = (FORWARD, BACKWARD, BOTH)


def _leads(row: Row, peers: Sequence[str]) -> Leads:
    return {peer: row["tflops"][OURS] / row["tflops"][peer] for peer in peers if peer in row["tflops"]}


def _cells(
    rows: Sequence[Row], workloads: Sequence[Workload], direction: str, peers: Sequence[str] = ()
) -> dict[str, Leads]:
    """Against `peers`, or else against those that count in each row."""
    measured = {row["workload"]: _leads(row, peers or row["peers"]) for row in rows if row["pass"] == direction}
    return {workload.name: measured.get(workload.name, {}) for workload in workloads}


def mean(rows: Sequence[Row], size: int, direction: str) -> Ratio:
    return Ratio(_cells(rows, [x for x in GRID if x.size == size], direction), _MEAN_BARS.get(direction))


def ratios(rows: Sequence[Row]) -> NamedRatios:
    for direction in _MEAN_BARS:
        yield from ((f"D={size} {direction}, mean", mean(rows, size, direction)) for size in SIZES)
        cells = _cells(rows, GRID, direction)
        yield f"{direction}, lowest cell", Ratio(cells, _CELL_BAR, takes_lowest=True)
        yield from each(cells, f" {direction}")
    yield from ((f"D={size} {BOTH}, mean", mean(rows, size, BOTH)) for size in SIZES)
    yield from each(_cells(rows, GRID, BOTH), f" {BOTH}")
    for layer in LAYERS:
        if layer.mean_document:
            yield f"{layer.name} against FA3", Ratio(_cells(rows, [layer], BOTH, [PACKED_FA3]), _PACKED_BAR)
        against = " against a dense mask" if layer.mean_document else ""
        yield f"{layer.name}{against}", Ratio(_cells(rows, [layer], BOTH), layer.bar)


def _rates(rows: Sequence[Row]) -> str:
    def line(row: Row) -> list[str]:
        rates, leads = (number(row["tflops"].get(name), 0) for name in names), _leads(row, [*row["peers"], PACKED_FA3])
        return [row["workload"], *rates, number(min(leads.values(), default=None), 2), number(leads.get("cuDNN"), 2)]

    names = list(dict.fromkeys(name for row in rows for name in row["tflops"]))
    return table(["TFLOP/s", *names, "Ratio to fastest peer", "Ratio to cuDNN"], map(line, rows))


def _means(rows: Sequence[Row]) -> str:
    def line(size: int, direction: str) -> list[str]:
        cells = mean(rows, size, direction).cells
        against = (
            Ratio({name: {peer: x for peer, x in cell.items() if peer == only} for name, cell in cells.items()})
            for only in ("cuDNN", "FA3")
        )
        return [f"D={size} {direction}", *(number(x.figure, 2) for x in (*against, Ratio(cells)))]

    lines = (line(size, direction) for size in SIZES for direction in _PASSES)
    return table(["Geometric mean", "To cuDNN", "To FA3", "To fastest peer"], lines)


def tables(rows: Sequence[Row]) -> NamedTables:
    for title, workloads, direction in (*((x, GRID, x) for x in _PASSES), ("layers", LAYERS, BOTH)):
        if own := [row for row in rows if row["pass"] == direction and row["workload"] in {x.name for x in workloads}]:
            yield title, _rates(own)
    if any(mean(rows, size, FORWARD).figure for size in SIZES):
        yield "means", _means(rows)
