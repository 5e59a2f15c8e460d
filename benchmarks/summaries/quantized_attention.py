"""The ratios, targets and tables of float8 attention and of quantised caches."""

from collections.abc import Sequence

from benchmarks import targets
from benchmarks.markdown import NamedTables, number, table
from benchmarks.quantized_attention import BY_TOKEN, CACHE_WORKLOADS, CACHES, CUDNN, FLOAT8_WORKLOADS, WIDE
from benchmarks.ratios import NamedRatios, Ratio
from benchmarks.record import OURS, Row

_OVER_CUDNN = 1.1


def ratios(rows: Sequence[Row]) -> NamedRatios:
    seconds = {row["workload"]: row["seconds"] for row in rows}

    def speedups(workload: str, name: str, baselines: Sequence[str]) -> dict[str, float]:
        own = seconds.get(workload, {})
        return {baseline: own[baseline] / own[name] for baseline in baselines if baseline in own}

    for kind in dict.fromkeys(x.kind for x in FLOAT8_WORKLOADS):
        cases = {x.name: speedups(x.name, OURS, CUDNN) for x in FLOAT8_WORKLOADS if x.kind == kind}
        yield f"Float8, {kind}", Ratio(cases, _OVER_CUDNN)
    for x in CACHE_WORKLOADS:
        yield from ((f"{x.name}, {name}", Ratio({x.name: speedups(x.name, name, [WIDE])})) for name in CACHES)


def tables(rows: Sequence[Row]) -> NamedTables:
    seconds, names = {row["workload"]: row["seconds"] for row in rows}, [OURS, *CUDNN, BY_TOKEN, WIDE]
    rates = (
        [x.name, *(number(x.flops / seconds[x.name][name] / 1e12, 0) for name in names)]
        for x in FLOAT8_WORKLOADS
        if x.name in seconds
    )
    yield "float8", table(["TFLOP/s", *names], rates)
    times = (
        [x.name, *(number(1e6 * seconds[x.name][name], 0) for name in (WIDE, *CACHES))]
        for x in CACHE_WORKLOADS
        if x.name in seconds
    )
    yield "caches", table(["µs", WIDE, *CACHES], times)
    yield "targets", targets.table("Attention in 8 bits", [(name, x) for name, x in ratios(rows) if x.value])
