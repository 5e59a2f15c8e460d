"""Checks attention's results, then times it beside every installed peer, and prints and saves the table."""

import argparse
import importlib.metadata
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

import jax_hopper
from benchmarks import report
from benchmarks.measure import Race
from benchmarks.workloads import GRID, LAYERS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help='a regular expression for names, such as "D=128|ViT"')
    parser.add_argument("--output", type=Path, default=Path("benchmark"), help="written with .json and with .md added")
    arguments = parser.parse_args()
    workloads = [workload for workload in GRID + LAYERS if re.search(arguments.filter, workload.name)]
    if not workloads:
        parser.error(f"no workload matches {arguments.filter!r}. They are: {', '.join(w.name for w in GRID + LAYERS)}")
    if jax.default_backend() != "gpu":
        sys.exit("The benchmark needs an NVIDIA GPU, and JAX sees none.")

    print(f"Compiling {len(workloads)} workloads.", file=sys.stderr)
    # All compiling ends before any timing, since XLA tunes its kernels on the GPU.
    with ThreadPoolExecutor() as pool:
        races = [Race(workload, pool.submit) for workload in workloads]
    rows = []
    for race in races:
        print(f"Timing {race.workload.name}.", file=sys.stderr)
        rows += race.run()

    versions = {
        "jax_hopper": jax_hopper.__version__,
        "jax": jax.__version__,
        "triton": sys.modules["triton"].__version__,
    }
    for package in importlib.metadata.distributions():
        if re.match(r"nvidia.cudnn.cu|flash.attn3", package.name):
            versions[package.name] = package.version
    gpu = jax.devices()[0].device_kind
    text = f"{gpu}; {', '.join(f'{name} {version}' for name, version in versions.items())}\n\n{report.tables(rows)}\n"
    print(text)
    Path(f"{arguments.output}.md").write_text(text)
    Path(f"{arguments.output}.json").write_text(json.dumps({"gpu": gpu, "versions": versions, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
