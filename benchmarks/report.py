"""A record as text: the machine, each suite's tables, and every target."""

from benchmarks import suites, targets
from benchmarks.markdown import bullet
from benchmarks.ratios import Ratio
from benchmarks.record import Record


def _with_targets(run: Record) -> dict[str, Ratio]:
    return {name: ratio for name, ratio in suites.ratios(run).items() if ratio.target}


def all_targets(run: Record) -> str:
    """For the terminal, where the suites' tables have scrolled away."""
    return targets.table("All targets", _with_targets(run).items())


def verdict(run: Record) -> str:
    """How many targets are met, and which are missed. It repeats no figure of a table."""
    ratios = _with_targets(run)
    judged = {name: ratio for name, ratio in ratios.items() if ratio.value is not None}
    missed = [bullet(name) for name, ratio in judged.items() if not ratio.is_met]
    count = f"This run meets {len(judged) - len(missed)} of the {len(judged)} targets that it measured"
    count += f", and leaves {len(ratios) - len(judged)} unmeasured." if len(judged) < len(ratios) else "."
    return f"{count} It **misses** these:\n\n" + "\n".join(missed) if missed else count


def text(run: Record) -> str:
    parts = [run.machine(), *(f"{title}\n\n{body}" for title, body in suites.tables(run).items())]
    failures = dict.fromkeys(
        f"- {who} refused {row.get('pass', row['workload'])}: {why}"
        for rows in run.suites.values()
        for row in rows
        for who, why in row.get("refusals", {}).items()
    )
    return "\n\n".join(filter(None, [*parts, "\n".join(failures), all_targets(run), verdict(run)]))
