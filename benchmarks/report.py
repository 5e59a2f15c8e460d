"""A record as text: the machine, each suite's tables, and every bar."""

import math

from benchmarks import suites
from benchmarks.markdown import number, table
from benchmarks.ratios import Ratio
from benchmarks.record import Record


def _verdict(ratio: Ratio, bar: float) -> list[str]:
    if (figure := ratio.figure) is None:
        count = sum(map(bool, ratio.cells.values()))
        return ["", number(bar, 3), f"only {count} of {len(ratio.cells)} measured" if count else "not measured"]
    # Rounded down, so that no miss reads as the bar itself.
    shown = math.floor(round(1000 * figure, 6)) / 1000
    return [number(shown, 3), number(bar, 3), "yes" if round(figure, 9) >= round(bar, 9) else "**no**"]


def bars(run: Record) -> str:
    lines = ([name, "; ".join(x.peers), *_verdict(x, x.bar)] for name, x in suites.ratios(run).items() if x.bar)
    return table(["Speed", "Against the fastest of", "Figure", "Bar", "Met"], lines)


def text(run: Record) -> str:
    parts = [run.machine(), *(f"{title}\n\n{body}" for title, body in suites.tables(run).items())]
    refusals = dict.fromkeys(
        f"- {who} refused {row.get('pass', row['workload'])}: {why}"
        for rows in run.suites.values()
        for row in rows
        for who, why in row.get("refusals", {}).items()
    )
    return "\n\n".join(filter(None, [*parts, "\n".join(refusals), bars(run)]))
