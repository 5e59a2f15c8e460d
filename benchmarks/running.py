"""Runs suites one after another, and saves each row as it comes."""

import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import child, machine, suites
from benchmarks.record import Record, RecordError


def _resume(output: Path, names: Sequence[str]) -> Record:
    """What `output` holds, if this run may add to it."""
    earlier = suites.load(output) if output.exists() else None
    try:
        [fresh] = child.results(machine.empty_record)
    except ChildProcessError as error:
        raise RecordError("Nothing was measured.") from error
    if earlier is None:
        return fresh
    if not (differences := earlier.differences(fresh)):
        return earlier
    if earlier.suites.keys() - set(names):
        raise RecordError(
            f"{output} holds other suites, from another machine or other versions ({'; '.join(differences)}). "
            "Choose another --output, or run those suites too."
        )
    return fresh


def run(names: Sequence[str], pattern: str, output: Path) -> tuple[list[str], list[str]]:
    """Returns the suites that gave rows, and those that failed. Earlier rows stay until a suite gives its first."""
    record, measured, failed = _resume(output, names), [], []
    if not output.exists():
        record.save(output)  # A bad path shows before any time is spent.
    for name in names:
        print(f"{name}: compiling.", file=sys.stderr)
        rows = []
        try:
            for row in child.results(suites.measure, name, pattern):
                rows.append(row)
                record.suites[name] = rows
                record.save(output)
                print(f"{name}: timed {row['workload']} {row.get('pass', '')}".strip(), file=sys.stderr)
        except ChildProcessError as error:
            print(f"{name}: failed, since {error}.", file=sys.stderr)
            failed.append(name)
        if rows:
            measured.append(name)
    return measured, failed
