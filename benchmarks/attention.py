"""Checks attention's results, then times it beside every installed peer, and prints and saves the table."""

import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks import command, report
from benchmarks.measure import Race
from benchmarks.workloads import GRID, LAYERS


def main() -> None:
    workloads, output = command.choose(__doc__, GRID + LAYERS, "benchmark-attention", "D=128|ViT")
    # All compiling ends before any timing, since XLA tunes its kernels on the GPU.
    with ThreadPoolExecutor() as pool:
        races = [Race(workload, pool.submit) for workload in workloads]
    rows = []
    for race in races:
        print(f"Timing {race.workload.name}.", file=sys.stderr)
        rows += race.run()
    command.save(output, report.tables(rows), rows, r"nvidia.cudnn.cu|flash.attn3")


if __name__ == "__main__":
    main()
