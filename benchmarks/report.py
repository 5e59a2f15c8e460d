"""Markdown tables of a run's rows."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.contenders import OURS

type Row = dict[str, Any]


def tables(rows: Sequence[Row]) -> str:
    passes = dict.fromkeys(row["pass"] for row in rows)
    parts = [
        f"{name.capitalize()}, TFLOP/s:\n\n{_rates([row for row in rows if row['pass'] == name])}" for name in passes
    ]
    if grid := [row for row in rows if row["bar"] is None]:
        parts.append(f"Geometric means of the ratios:\n\n{_means(grid)}")
    refusals = dict.fromkeys(f"- {who}, {row['pass']}: {why}" for row in rows for who, why in row["refusals"].items())
    return "\n\n".join([*parts, "\n".join(refusals)]).strip()


def _ratio(row: Row, peer: str | None) -> float | None:
    return row["tflops"][OURS] / row["tflops"][peer] if peer in row["tflops"] else None


def _rates(rows: Sequence[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row["tflops"]))
    last = "Bar" if rows[0]["bar"] else "Ratio to cuDNN"
    lines = [
        [
            row["workload"],
            *(number(row["tflops"].get(name), 0) for name in names),
            number(_ratio(row, row["fastest_peer"]), 2),
            number(row["bar"] or _ratio(row, "cuDNN"), 2),
        ]
        for row in rows
    ]
    return table(["Workload", *names, "Ratio to fastest peer", last], lines)


def _means(rows: Sequence[Row]) -> str:
    lines = []
    for size, name in sorted(
        {(row["size"], row["pass"]) for row in rows}, key=lambda key: (key[0], key[1] != "forward")
    ):
        cells = [row for row in rows if (row["size"], row["pass"]) == (size, name)]
        ratios = ([_ratio(row, "cuDNN") for row in cells], [_ratio(row, row["fastest_peer"]) for row in cells])
        means = (None if None in column else statistics.geometric_mean(filter(None, column)) for column in ratios)
        lines.append([f"D={size} {name}", *(number(mean, 2) for mean in means)])
    return table(["Head size", "To cuDNN", "To fastest peer"], lines)


def number(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def table(header: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---", *["---:"] * (len(header) - 1)], *lines))
