"""Checks the matrix products' results, then times them beside XLA's, and prints and saves the table."""

import functools
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import command, products, report, timing
from benchmarks.contenders import OURS
from benchmarks.products import CUBLAS, DENSE, XLA, Workload

_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def _compile(workload: Workload, name: str) -> Any:
    """None if the program cannot fit in the GPU's memory."""
    lowered = jax.jit(workload.programs[name]).lower(*jax.eval_shape(workload.arguments))
    if name == XLA and workload.sizes is not None:
        # XLA may copy the rows once for each group, and would run that while it tunes.
        needs = lowered.compile(_UNTUNED).memory_analysis()
        if needs.temp_size_in_bytes + needs.argument_size_in_bytes > jax.devices()[0].memory_stats()["bytes_limit"]:
            return None
    return lowered.compile(products.COMPILER_OPTIONS.get(name))


def _compile_check(workload: Workload) -> Any:
    def error(arguments: Any, result: Any) -> jax.Array:
        pairs = workload.check(arguments, result)
        return jnp.max(jnp.stack([jnp.linalg.norm(got - want) / jnp.linalg.norm(want) for got, want in pairs]))

    arguments = jax.eval_shape(workload.arguments)
    return jax.jit(error).lower(arguments, jax.eval_shape(workload.programs[OURS], *arguments)).compile(_UNTUNED)


def _measure(workload: Workload, programs: dict[str, Any], check: Any) -> report.Row:
    arguments = workload.arguments()
    calls = {name: functools.partial(program, *arguments) for name, program in programs.items() if program}
    errors = {name: float(check(arguments, call())) for name, call in calls.items() if name != DENSE}
    if not errors[OURS] < 5e-3:
        raise RuntimeError(f"{workload.name}: wrong results. The relative error is {errors[OURS]}.")
    return {
        "work": workload.work,
        "shape": workload.shape,
        "tflops": {name: workload.flops / seconds / 1e12 for name, seconds in timing.race(calls).items()},
        "relative_errors": errors,
        "out_of_memory": [name for name in programs if name not in calls],
    }


def _ratio(row: report.Row, peers: tuple[str, ...] = (XLA, CUBLAS)) -> float | None:
    rates = [rate for name, rate in row["tflops"].items() if name in peers]
    return row["tflops"][OURS] / max(rates) if rates else None


def tables(rows: Sequence[report.Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row["tflops"]))
    cells = [
        [
            f"{row['work']}: {row['shape']}",
            *(
                "too large" if name in row["out_of_memory"] else report.number(row["tflops"].get(name), 0)
                for name in names
            ),
            report.number(_ratio(row), 2),
        ]
        for row in rows
    ]
    groups: dict[str, list[float]] = {}
    for row in rows:
        work = "Product and its gradients" if row["work"].startswith(("Product", "Gradient")) else row["work"]
        for name, ratio in ((work, _ratio(row)), (f"{work}, against dense", _ratio(row, (DENSE,)))):
            if ratio and work != "Other":
                groups.setdefault(name, []).append(ratio)
    means = [[name, report.number(statistics.geometric_mean(ratios), 3)] for name, ratios in groups.items()]
    rates = report.table(["TFLOP/s", *names, "Ratio to the faster XLA"], cells)
    return f"{rates}\n\n{report.table(['Work', 'Geometric mean of the ratios'], means)}"


def main() -> None:
    workloads, output = command.choose(__doc__, products.WORKLOADS, "benchmark-matmul", "Float8|GELU")
    # All compiling ends before any timing, since XLA tunes its kernels on the GPU.
    with ThreadPoolExecutor() as pool:
        programs = [{name: pool.submit(_compile, each, name) for name in each.programs} for each in workloads]
        checks = [pool.submit(_compile_check, each) for each in workloads]
    rows = []
    for workload, futures, check in zip(workloads, programs, checks, strict=True):
        print(f"Timing {workload.name}.", file=sys.stderr)
        rows.append(_measure(workload, {name: future.result() for name, future in futures.items()}, check.result()))
    command.save(output, tables(rows), rows, "nvidia.cublas")


if __name__ == "__main__":
    main()
