"""Trains the demo's model with scan and remat on a mesh of data by model. With no GPU, the CPU plays four devices."""

import argparse
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_hopper
from examples import train

# Each layer splits its heads and its hidden units, and so ends in a sum. The first axis is that of the layers.
_SPECS = {
    **{(name, "kernel"): P(None, None, "model") for name in ("query", "key", "value", "up")},
    **{(name, "bias"): P(None, "model") for name in ("query", "key", "value", "up")},
    **{(name, "kernel"): P(None, "model") for name in ("out", "down")},
}


def train_on(devices: Sequence[Any], steps: int, report: Callable[[str], None] = print) -> train.Run:
    policy = jax_hopper.checkpoint_policies.attention_saveable
    config = dataclasses.replace(train.configure(None, products=True), checkpoint_policy=policy)
    mesh = Mesh(np.reshape(devices, (-1, math.gcd(len(devices), 2))), ("data", "model"))
    report(f"Mesh: {dict(mesh.shape)}")

    def place(path: tuple[Any, ...], array: jax.Array) -> jax.Array:
        return jax.device_put(array, NamedSharding(mesh, _SPECS.get((path[-2].key, path[-1].key), P())))

    params = jax.tree.map_with_path(place, train.initial_params(config))
    return train.fit(config, params, steps, report, NamedSharding(mesh, P("data")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps must be at least 1, got {steps}")
    jax.config.update("jax_num_cpu_devices", 4)
    # A power of two, which divides the batch.
    devices = jax.devices()[: min(2 ** (jax.device_count().bit_length() - 1), 64)]
    train_on(devices, steps, lambda line: print(line, flush=True))


if __name__ == "__main__":
    main()
