"""The suites: what each measures, and how its rows are read."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import (
    attention,
    corners,
    decode,
    derivatives,
    float8,
    latent,
    layers,
    matmul,
    mods,
    overrides,
    quantized,
    quantized_attention,
    record,
    scaling,
    serving,
    summaries,
    sweep,
    training,
)
from benchmarks.decode_workloads import WORKLOADS as DECODE_WORKLOADS
from benchmarks.layer_workloads import WORKLOADS as LAYER_WORKLOADS
from benchmarks.matmul_workloads import WORKLOADS as MATMUL_WORKLOADS
from benchmarks.ratios import Ratio
from benchmarks.record import Record, RecordError, Row


class Suite(NamedTuple):
    workloads: Sequence[Any]
    measure: Callable[[Sequence[Any]], Iterator[Row]]
    summary: Any  # A module in `summaries`.
    draw: Callable[[int], Sequence[Any]] | None = None  # Gives the workloads of a seed, if they are random.

    def seeded(self, seed: int | None) -> "Suite":
        return self._replace(workloads=self.draw(seed)) if self.draw and seed is not None else self

    def matching(self, pattern: str) -> list[Any]:
        return [workload for workload in self.workloads if re.search(pattern, workload.name)]

    def lacking(self, rows: Sequence[Row]) -> list[str]:
        return [x.name for x in self.seeded(seed_of(rows)).workloads if all(row["workload"] != x.name for row in rows)]


def seed_of(rows: Sequence[Row]) -> int | None:
    return rows[0].get("seed") if rows else None


SUITES = {
    "attention": Suite(attention.WORKLOADS, attention.measure, summaries.attention),
    "matmul": Suite(MATMUL_WORKLOADS, matmul.measure, summaries.matmul),
    "decode": Suite(DECODE_WORKLOADS, decode.measure, summaries.decode),
    "scaling": Suite(scaling.WORKLOADS, scaling.measure, summaries.scaling),
    "training": Suite(training.WORKLOADS, training.measure, summaries.training),
    "corners": Suite(corners.WORKLOADS, corners.measure, summaries.corners),
    "sweep": Suite(sweep.shapes(sweep.DEFAULT_SEED), sweep.measure, summaries.sweep, sweep.shapes),
    "mods": Suite(mods.WORKLOADS, mods.measure, summaries.mods),
    "derivatives": Suite(derivatives.WORKLOADS, derivatives.measure, summaries.derivatives),
    "layers": Suite(LAYER_WORKLOADS, layers.measure, summaries.layers),
    "quantized": Suite(quantized.WORKLOADS, quantized.measure, summaries.quantized),
    "float8": Suite(float8.WORKLOADS, float8.measure, summaries.float8),
    "quantized_attention": Suite(
        quantized_attention.WORKLOADS, quantized_attention.measure, summaries.quantized_attention
    ),
    "serving": Suite(serving.WORKLOADS, serving.measure, summaries.serving),
    "latent": Suite(latent.WORKLOADS, latent.measure, summaries.latent),
}


def measure(name: str, pattern: str, config: overrides.Config, seed: int | None = None) -> Iterator[Row]:
    """Runs in the suite's own process."""
    with overrides.applied(config):
        yield from SUITES[name].measure(SUITES[name].seeded(seed).matching(pattern))


def ratios(run: Record) -> dict[str, Ratio]:
    """Of every suite, so that what the run lacks shows."""
    return {
        f"{name}: {title}": ratio
        for name, suite in SUITES.items()
        for title, ratio in suite.summary.ratios(run.suites.get(name, []))
    }


def tables(run: Record) -> dict[str, str]:
    return {
        f"{name}: {title}": table
        for name, suite in SUITES.items()
        if run.suites.get(name)
        for title, table in suite.summary.tables(run.suites[name])
    }


def load(path: Path) -> Record:
    """A record whose rows are known to be readable."""
    run = record.load(path)
    try:
        ratios(run), tables(run)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise RecordError(f"{path} has rows that this benchmark cannot read: {error!r}.") from error
    return run
