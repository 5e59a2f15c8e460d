"""The training steps' ratios, targets and tables."""

from collections.abc import Iterator, Sequence

from benchmarks import targets
from benchmarks.markdown import NamedTables, number, table
from benchmarks.ratios import NamedRatios, Ratio
from benchmarks.record import OURS, Row
from benchmarks.training import OUR_ATTENTION, WORKLOADS, Workload


def _row(workload: Workload, rows: Sequence[Row]) -> Row | None:
    return next((row for row in rows if row["workload"] == workload.name), None)


def _ratio(workload: Workload, row: Row | None, field: str, name: str, target: float | None) -> Ratio:
    """The baseline's cost over that of `name`."""
    case = {workload.baseline: row[field][workload.baseline] / row[field][name]} if row else {}
    return Ratio({workload.name: case}, target)


def _speed(workload: Workload, row: Row | None, name: str) -> Ratio:
    return _ratio(workload, row, "seconds", name, workload.speedup if name == OURS else None)


def _memory(workload: Workload, row: Row | None, saving: float) -> Ratio:
    return _ratio(workload, row, "peak_bytes", OURS, 1 / (1 - saving))


def ratios(rows: Sequence[Row]) -> NamedRatios:
    for workload in WORKLOADS:
        row = _row(workload, rows)
        for name, title in ((OURS, "our ops"), (OUR_ATTENTION, "our attention alone")):
            if name in workload.implementations:
                yield f"{workload.name}, {title}", _speed(workload, row, name)
        if workload.memory_saving:
            yield f"{workload.name}, peak memory", _memory(workload, row, workload.memory_saving)


def _lines(workload: Workload, row: Row) -> Iterator[list[str]]:
    for name, seconds in row["seconds"].items():
        figures = [
            f"{row['tokens'] / seconds:,.0f}",
            number(1e3 * seconds, 1),
            number(row["peak_bytes"][name] / 1e9, 1),
        ]
        ratio = _speed(workload, row, name)
        yield [name, *figures, targets.speedup(ratio.value), *targets.columns(ratio)]
    yield from ([name, "", "", "too large", "", "", ""] for name in row["out_of_memory"])


def _table(workload: Workload, row: Row) -> str:
    header = [workload.name, "Tokens/s", "ms per step", "Peak memory, GB", "Speedup", *targets.HEADER]
    text = table(header, _lines(workload, row))
    if not (saving := workload.memory_saving):
        return text
    requirement = f'{saving:.0%} less peak memory than "{workload.baseline}"'
    return f"{text}\n\n{targets.for_each_row(requirement, _memory(workload, row, saving))}"


def tables(rows: Sequence[Row]) -> NamedTables:
    for workload in WORKLOADS:
        row = _row(workload, rows)
        yield workload.name, _table(workload, row) if row else "This step is not measured in this record."
