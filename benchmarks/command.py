"""What the benchmarks' command lines share: choosing workloads, and saving a run with its GPU and versions."""

import argparse
import importlib.metadata
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import jax_hopper


def choose[Workload: Any](
    description: str, workloads: Sequence[Workload], output: str, example: str
) -> tuple[list[Workload], Path]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("filter", nargs="?", default="", help=f'a regular expression for names, such as "{example}"')
    parser.add_argument("--output", type=Path, default=Path(output), help="written with .json and with .md added")
    arguments = parser.parse_args()
    chosen = [workload for workload in workloads if re.search(arguments.filter, workload.name)]
    if not chosen:
        parser.error(f"no workload matches {arguments.filter!r}. They are: {', '.join(w.name for w in workloads)}")
    if jax.default_backend() != "gpu":
        sys.exit("The benchmark needs an NVIDIA GPU, and JAX sees none.")
    print(f"Compiling {len(chosen)} workloads.", file=sys.stderr)
    return chosen, arguments.output


def save(output: Path, tables: str, rows: list[dict[str, Any]], peers: str) -> None:
    """`peers` matches the names of the packages whose versions matter."""
    versions = {
        "jax_hopper": jax_hopper.__version__,
        "jax": jax.__version__,
        "triton": sys.modules["triton"].__version__,
    }
    for package in importlib.metadata.distributions():
        if re.match(peers, package.name):
            versions[package.name] = package.version
    gpu = jax.devices()[0].device_kind
    text = f"{gpu}; {', '.join(f'{name} {version}' for name, version in versions.items())}\n\n{tables}\n"
    print(text)
    Path(f"{output}.md").write_text(text)
    Path(f"{output}.json").write_text(json.dumps({"gpu": gpu, "versions": versions, "rows": rows}, indent=1))
