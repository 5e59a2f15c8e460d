"""Made-up benchmark runs, and ways to read and change them."""

from benchmarks import (
    corners,
    decode_workloads,
    derivatives,
    float8,
    latent,
    layer_workloads,
    matmul_workloads,
    mods,
    quantized,
    quantized_attention,
    report,
    scaling,
    serving,
    sweep,
    training,
)
from benchmarks.attention_implementations import PLAIN
from benchmarks.attention_workloads import GRID, LAYERS, OPTIONS
from benchmarks.flex import FLEX
from benchmarks.llama import Shape
from benchmarks.record import OURS, Record

TINY = training.Workload("tiny", Shape(2, 32, 4, 2, 8, 64, 50), 32, {}, training.CUDNN)


def _timed(workload, baselines, **more):
    """We take 100 µs."""
    return {
        "workload": workload.name,
        "milliseconds": 0.1,
        "tflops": {OURS: 110, **dict.fromkeys(baselines, 100)},
        **more,
    }


def made_up(seed=0):
    """A whole run, in which we are 1.1 times as fast as each baseline."""
    rates = {"tflops": {OURS: 110, "cuDNN": 100, "FA3": 100}, "refusals": {}}
    passes = [(x, y) for x in GRID for y in ("forward", "backward")] + [
        (x, "forward and backward") for x in GRID + LAYERS
    ]
    times = {OURS: 10, "cuDNN": 11, "Float8": 6, **{f"Pages of {size}": 11 for size in decode_workloads.PAGE_SIZES}}
    rows = {
        "attention": [
            {"workload": x.name, "pass": y, **rates, "tflops": dict(rates["tflops"]), "peers": ["cuDNN", "FA3"]}
            for x, y in passes
        ]
        + [
            {"workload": x.name, "pass": "forward and backward", "tflops": own, "peers": peers, "refusals": {}}
            for x in OPTIONS
            for peers in [["cuDNN"] * bool(x.dropout_rate)]
            for own in [{OURS: 110, PLAIN: 125, **dict.fromkeys(peers, 100)}]
        ],
        "matmul": [
            {**x.row_key, "tflops": dict.fromkeys([*x.programs, *baseline], 100) | {OURS: 110}, "out_of_memory": []}
            for x in matmul_workloads.WORKLOADS
            for baseline in [[matmul_workloads.PALLAS] * bool(x.candidates)]
        ],
        "decode": [
            {"workload": x.name, "bytes": 2e7, "microseconds": dict(times), "copy_bytes_per_second": 4e12}
            for x in decode_workloads.WORKLOADS
        ],
        "scaling": [
            {"workload": x.name, "pass": y, "tflops": {"ours": 110, "plain": 100}}
            for x in scaling.WORKLOADS
            for y in ("forward", "backward")
        ],
        "training": [
            {"workload": x.name, "tokens": x.length, "seconds": seconds, "out_of_memory": too_large}
            | {"peak_bytes": dict.fromkeys(seconds, 4e10) | {OURS: 3e10}}
            for x in training.WORKLOADS
            for too_large in [[name for name in x.implementations if name == training.FLAX]]
            for seconds in [{name: 0.2 for name in x.implementations if name not in too_large} | {x.baseline: 0.22}]
        ],
        "corners": list(
            {x.name: _timed(x, corner.baselines) for corner in corners.CORNERS for x in corner.workloads}.values()
        ),
        "sweep": [_timed(x, ["XLA", "cuDNN"], seed=seed) for x in sweep.shapes(seed)],
        "mods": [_timed(x, [PLAIN, *[FLEX] * (x in mods.LAYERS)]) for x in mods.WORKLOADS],
        "derivatives": [_timed(x, [PLAIN], peak_bytes=2e9) for x in derivatives.WORKLOADS],
        "layers": [
            {"workload": x.name, "seconds": own, "kept_bytes": sizes, "temporary_bytes": sizes}
            for x in layer_workloads.WORKLOADS
            for own in [dict.fromkeys(x.programs, 0.011) | {OURS: 0.01}]
            for sizes in [dict.fromkeys(x.programs, 4e9) | {OURS: 1e9}]
        ],
        "quantized": [
            {"workload": x.name, "seconds": {f"{name}, {y}": own for name in quantized.PRODUCTS for y, own in each}}
            for x in quantized.WORKLOADS
            for each in [(("bfloat16", 4e-5), ("int8", 2e-5), ("int4", 1e-5))]
        ],
        "float8": [{"workload": x.name, "seconds": {OURS: 1e-3, float8.CUBLAS: 1.7e-3}} for x in float8.WORKLOADS],
        "quantized_attention": [
            {"workload": x.name, "seconds": dict.fromkeys(x.forms(), 1.2e-3) | {OURS: 1e-3}}
            for x in quantized_attention.WORKLOADS
        ],
        "serving": [
            {
                "workload": x.name,
                "microseconds": {OURS: 100, serving.TWO_CALLS: 110, serving.SMALL_POOL: 110, serving.DEFAULT: 90}
                | {serving.WIDE_PAGES: 95},
            }
            for x in serving.WORKLOADS
        ],
        "latent": [
            {"workload": x.name, "microseconds": {OURS: 100, latent.XLA: 110}, "flops": 6e10}
            | {"bytes": 3e8, "copy_bytes_per_second": 3e12}
            for x in latent.WORKLOADS
        ],
    }
    return Record("H100", {"jax": "1"}, rows)


def rates_of(run, suite, start):
    return [row["tflops"] for row in run.suites[suite] if row["workload"].startswith(start)]


def slowed(suite, start, factor):
    run = made_up()
    for rates in rates_of(run, suite, start):
        rates[OURS] *= factor
    return run


def target(run, name):
    [line] = [line for line in report.all_targets(run).splitlines() if line.startswith(f"| {name} |")]
    return line.removesuffix(" |").split(" | ")[2:]
