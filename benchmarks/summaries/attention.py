"""Attention's ratios, targets and tables."""

from collections.abc import Sequence

from benchmarks import targets
from benchmarks.attention_implementations import PACKED_FA3, PLAIN
from benchmarks.attention_workloads import GRID, LAYERS, OPTIONS, Workload
from benchmarks.markdown import NamedTables, number, table
from benchmarks.ratios import NamedRatios, Ratio, Speedups, each
from benchmarks.record import BACKWARD, BOTH, FORWARD, OURS, Row

SIZES = sorted({workload.size for workload in GRID})
_MEAN_TARGETS = {FORWARD: dict.fromkeys(SIZES, 1.05), BACKWARD: {64: 1.36, 128: 1.10, 256: 1.30}}
_CASE_TARGETS = {FORWARD: 0.95, BACKWARD: 1.0}
_PACKED_TARGET = 1.15
_PASSES = (FORWARD, BACKWARD, BOTH)
_SPEEDUPS = ("Over cuDNN", "Speedup")


def _speedups(row: Row, baselines: Sequence[str]) -> Speedups:
    return {name: row["tflops"][OURS] / row["tflops"][name] for name in baselines if name in row["tflops"]}


def _cases(
    rows: Sequence[Row], workloads: Sequence[Workload], direction: str, baselines: Sequence[str] = ()
) -> dict[str, Speedups]:
    """Against `baselines`, or else against those that count in each row."""
    measured = {row["workload"]: _speedups(row, baselines or row["peers"]) for row in rows if row["pass"] == direction}
    return {workload.name: measured.get(workload.name, {}) for workload in workloads}


def mean(rows: Sequence[Row], size: int, direction: str) -> Ratio:
    target = _MEAN_TARGETS.get(direction, {}).get(size)
    return Ratio(_cases(rows, [x for x in GRID if x.size == size], direction), target)


def _worst_case(rows: Sequence[Row], direction: str) -> Ratio:
    return Ratio(_cases(rows, GRID, direction), _CASE_TARGETS[direction], is_worst_case=True)


def _layer_ratios(rows: Sequence[Row], layer: Workload) -> NamedRatios:
    if layer.mean_document:
        yield f"{layer.name} against FA3", Ratio(_cases(rows, [layer], BOTH, [PACKED_FA3]), _PACKED_TARGET)
    against = " against a dense mask" if layer.mean_document else ""
    yield f"{layer.name}{against}", Ratio(_cases(rows, [layer], BOTH), layer.target)


def _share(rows: Sequence[Row], option: Workload) -> Ratio:
    return Ratio(_cases(rows, [option], BOTH, [PLAIN]), option.share)


def ratios(rows: Sequence[Row]) -> NamedRatios:
    for direction in _PASSES:
        yield from ((f"D={size} {direction}, mean", mean(rows, size, direction)) for size in SIZES)
        if direction in _MEAN_TARGETS:
            yield f"{direction}, worst case", _worst_case(rows, direction)
        yield from each(_cases(rows, GRID, direction), f" {direction}")
    for layer in LAYERS:
        yield from _layer_ratios(rows, layer)
    for option in OPTIONS:
        yield f"{option.name}, against the plain call", _share(rows, option)
        if option.dropout_rate:
            yield f"{option.name}, against cuDNN", Ratio(_cases(rows, [option], BOTH))


def _names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["tflops"]))


def _line(title: str, row: Row, names: Sequence[str], baselines: Sequence[str]) -> list[str]:
    speedups = _speedups(row, baselines)
    rates = (number(row["tflops"].get(name), 0) for name in names)
    return [title, *rates, *map(targets.speedup, (speedups.get("cuDNN"), min(speedups.values(), default=None)))]


def _grid(rows: Sequence[Row], direction: str) -> str:
    names = _names(rows)
    rates = table(["TFLOP/s", *names, *_SPEEDUPS], (_line(x["workload"], x, names, x["peers"]) for x in rows))
    if direction not in _MEAN_TARGETS:
        return rates
    requirement = f"every row has a speedup of at least {_CASE_TARGETS[direction]:.2f}"
    return f"{rates}\n\n{targets.for_each_row(requirement, _worst_case(rows, direction))}"


def _layers(rows: Sequence[Row]) -> str:
    names, layers = _names(rows), {layer.name: layer for layer in LAYERS}
    lines = []
    for row in rows:
        for title, ratio in _layer_ratios(rows, layers[row["workload"]]):
            # Packed documents have a line for each target, which shows only that target's baselines.
            shown = {"tflops": {name: row["tflops"][name] for name in (OURS, *ratio.baselines)}}
            lines.append([*_line(title, shown, names, ratio.baselines), *targets.columns(ratio)])
    return table(["TFLOP/s", *names, *_SPEEDUPS, *targets.HEADER], lines)


def _options(rows: Sequence[Row]) -> str:
    names, options = _names(rows), {option.name: option for option in OPTIONS}

    def line(row: Row) -> list[str]:
        share = _share(rows, options[row["workload"]])
        # The plain call is ours too, so a share below 1 is an overhead and not a loss to a baseline.
        own = targets.speedup(share.value, marks_loss=False)
        return [*_line(row["workload"], row, names, row["peers"])[:-1], own, *targets.columns(share)]

    return table(["TFLOP/s", *names, "Over cuDNN", "Share", *targets.HEADER], map(line, rows))


def _means(rows: Sequence[Row]) -> str:
    def line(size: int, direction: str) -> list[str]:
        grid, fastest = [x for x in GRID if x.size == size], mean(rows, size, direction)
        ratios = [*(Ratio(_cases(rows, grid, direction, [name])) for name in ("cuDNN", "FA3")), fastest]
        return [f"D={size} {direction}", *(targets.speedup(x.value) for x in ratios), *targets.columns(fastest)]

    lines = (line(size, direction) for size in SIZES for direction in _PASSES)
    return table(["Geometric mean", "Over cuDNN", "Over FA3", "Speedup", *targets.HEADER], lines)


def tables(rows: Sequence[Row]) -> NamedTables:
    def of(workloads: Sequence[Workload], direction: str) -> list[Row]:
        return [row for row in rows if row["pass"] == direction and row["workload"] in {x.name for x in workloads}]

    for direction in _PASSES:
        if own := of(GRID, direction):
            yield direction, _grid(own, direction)
    if own := of(LAYERS, BOTH):
        yield "layers", _layers(own)
    if own := of(OPTIONS, BOTH):
        yield "options", _options(own)
    if any(mean(rows, size, FORWARD).value for size in SIZES):
        yield "means", _means(rows)
