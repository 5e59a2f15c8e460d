"""Redraws the tables of docs/benchmarks.md, and the README's chart, from the committed record."""

import re
import sys
import textwrap
from pathlib import Path

from benchmarks import chart, report, suites
from benchmarks.record import RecordError

ROOT = Path(__file__).parent.parent
RECORD, PAGE, CHART = "benchmarks/h100.json", "docs/benchmarks.md", "docs/speed.svg"
_MARKED = re.compile(r"<!-- (?!end)([^\n]+) -->\n.*?<!-- end -->", re.DOTALL)


def files(root: Path) -> dict[Path, str]:
    """What each published file should hold."""
    run = suites.load(root / RECORD)
    measured = {name: rows for name in suites.SUITES if (rows := run.suites.get(name))}
    if lacking := [x for x, rows in measured.items() if suites.SUITES[x].lacking(rows)]:
        raise RecordError(f"{RECORD} lacks workloads of {', '.join(lacking)}. Only whole suites are published.")
    machine = textwrap.fill(f"{run.machine()}.", 120, break_on_hyphens=False)
    blocks = {"machine": machine, "targets": report.verdict(run), **suites.tables(run)}
    page = (root / PAGE).read_text("utf-8")
    for marker in _MARKED.findall(page):
        if (suite := marker.partition(":")[0]) in suites.SUITES.keys() - measured.keys():
            blocks[marker] = f"The `{suite}` suite is not measured in this record."
    if unmatched := blocks.keys() ^ set(_MARKED.findall(page)):
        raise RecordError(f"The markers in {PAGE} and the record's tables differ in {sorted(unmatched)}.")
    page = _MARKED.sub(lambda found: f"<!-- {found[1]} -->\n\n{blocks[found[1]]}\n\n<!-- end -->", page)
    return {root / PAGE: page, root / CHART: chart.draw(run)}


def main() -> None:
    try:
        for path, text in files(ROOT).items():
            path.write_text(text, "utf-8")
    except RecordError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
