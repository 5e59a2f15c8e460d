"""The ratios, targets and tables of score and mask functions."""

from collections.abc import Sequence

from benchmarks import markdown, mods, targets
from benchmarks.attention_implementations import PLAIN
from benchmarks.flex import FLEX
from benchmarks.markdown import NamedTables
from benchmarks.mod_functions import CHOSEN_SHARE
from benchmarks.ratios import NamedRatios, Ratio, each
from benchmarks.record import OURS, Row
from benchmarks.summaries import times


def _targets(rows: Sequence[Row]) -> NamedRatios:
    # The ideal is the plain call's time for the chosen share of its blocks.
    chosen = times.cases(rows, mods.CHOSEN, [PLAIN])
    of_ideal = {name: case and {"The ideal": CHOSEN_SHARE * case[PLAIN]} for name, case in chosen.items()}
    for title, cases, target in (
        ("Causal", times.cases(rows, mods.CAUSAL, [PLAIN]), 0.93),
        ("Window", times.cases(rows, mods.WINDOW, [PLAIN]), 0.9),
        ("Causal ALiBi", times.cases(rows, mods.CAUSAL_ALIBI, [PLAIN]), 0.85),
        ("Chosen blocks", of_ideal, 0.7),
        ("Layers", times.cases(rows, mods.LAYERS, [FLEX]), 1.5),
    ):
        yield f"{title}, worst case", Ratio(cases, target, is_worst_case=True)


def ratios(rows: Sequence[Row]) -> NamedRatios:
    yield from _targets(rows)
    yield from each(times.cases(rows, mods.WORKLOADS, [PLAIN]), " against the plain call")
    yield from each(times.cases(rows, mods.LAYERS, [FLEX]), f" against {FLEX}")


def _line(row: Row) -> list[str]:
    microseconds, speedups = times.microseconds(row), times.speedups(row)
    own = (markdown.number(microseconds[x] / 1e3, 2) if x in microseconds else "" for x in (OURS, PLAIN, FLEX))
    return [row["workload"], *own, *(targets.speedup(speedups.get(x), marks_loss=x == FLEX) for x in (PLAIN, FLEX))]


def tables(rows: Sequence[Row]) -> NamedTables:
    header = ["ms per call", OURS, PLAIN, FLEX, "Over the plain call", f"Over {FLEX}"]
    yield "times", markdown.table(header, map(_line, rows))
    yield "targets", targets.table("Functions", _targets(rows))
