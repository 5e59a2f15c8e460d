"""Speedups and their targets as text, in one form for every table."""

import math
from collections.abc import Iterable

from benchmarks import markdown
from benchmarks.markdown import number
from benchmarks.ratios import Ratio

HEADER = ["Target", "Met"]


def speedup(value: float | None, marks_loss: bool = True) -> str:
    """Rounded down, so that no miss reads as its target, and no loss as a tie."""
    if value is None:
        return ""
    shown = math.floor(round(1000 * value, 6)) / 1000
    return f"**{shown:.3f}**" if marks_loss and shown < 1 else f"{shown:.3f}"


def _unmeasured(ratio: Ratio) -> str:
    count = sum(map(bool, ratio.cases.values()))
    return f"only {count} of {len(ratio.cases)} measured" if count else "not measured"


def columns(ratio: Ratio) -> list[str]:
    """Those of `HEADER`."""
    if ratio.target is None:
        return ["", ""]
    return [number(ratio.target, 3), _unmeasured(ratio) if ratio.value is None else "yes" if ratio.is_met else "**no**"]


def table(title: str, ratios: Iterable[tuple[str, Ratio]]) -> str:
    lines = ([name, "; ".join(x.baselines), speedup(x.value, marks_loss=False), *columns(x)] for name, x in ratios)
    return markdown.table([title, "Against the fastest of", "Speedup", *HEADER], lines)


def for_each_row(requirement: str, ratio: Ratio) -> str:
    """A worst case's figure already stands in its table, so this names the rows that miss."""
    if ratio.value is None:
        verdict = f"Not judged: {_unmeasured(ratio)}."
    elif ratio.is_met:
        verdict = "It is met."
    else:
        missed = (name for name, case in ratio.cases.items() if not Ratio({name: case}, ratio.target).is_met)
        verdict = f"It is **missed** at {'; '.join(missed)}."
    return markdown.bullet(f"Target: {requirement}. {verdict}")
