"""A record as text: the machine, each suite's tables, and every target."""

import math

from benchmarks import suites
from benchmarks.markdown import number, table
from benchmarks.ratios import Ratio
from benchmarks.record import Record


def _verdict(ratio: Ratio, target: float) -> list[str]:
    if (figure := ratio.value) is None:
        count = sum(map(bool, ratio.cases.values()))
        return ["", number(target, 3), f"only {count} of {len(ratio.cases)} measured" if count else "not measured"]
    # Rounded down, so that no miss reads as the target itself.
    shown = math.floor(round(1000 * figure, 6)) / 1000
    return [number(shown, 3), number(target, 3), "yes" if round(figure, 9) >= round(target, 9) else "**no**"]


def targets(run: Record) -> str:
    lines = (
        [name, "; ".join(x.baselines), *_verdict(x, x.target)] for name, x in suites.ratios(run).items() if x.target
    )
    return table(["Speed", "Against the fastest of", "Speedup", "Target", "Met"], lines)


def text(run: Record) -> str:
    parts = [run.machine(), *(f"{title}\n\n{body}" for title, body in suites.tables(run).items())]
    failures = dict.fromkeys(
        f"- {who} refused {row.get('pass', row['workload'])}: {why}"
        for rows in run.suites.values()
        for row in rows
        for who, why in row.get("refusals", {}).items()
    )
    return "\n\n".join(filter(None, [*parts, "\n".join(failures), targets(run)]))
