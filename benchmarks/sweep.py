"""Random shapes of attention, drawn from a seed, through the default implementation and through `jax.nn`."""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from benchmarks import attention
from benchmarks.attention_implementations import Implementation, beside_jax_nn
from benchmarks.attention_workloads import Workload
from benchmarks.matmul_workloads import COMPILER_OPTIONS, CUBLAS, XLA
from benchmarks.record import BOTH, FORWARD, Row

COUNT, DEFAULT_SEED = 60, 20
# The upper bound keeps XLA to a few gigabytes and milliseconds. The lower one leaves few that time only a launch.
MIN_WORK, MAX_WORK = 2**25, 2**28
_MAX_TUNED_KEYS = 128


@dataclasses.dataclass(frozen=True)
class Shape(Workload):
    seed: int = DEFAULT_SEED


def work(shape: Workload) -> int:
    """The number of scores, or four times the size of the query or the key if that is more."""
    rows = max(shape.length * shape.heads, shape.keys * shape.key_heads)
    return shape.batch * max(shape.heads * shape.length * shape.keys, 4 * rows * shape.size)


def _length(rng: random.Random, low: int, high: int) -> int:
    """Log-uniform, and then often rounded down, since most real lengths are round."""
    length, multiple = round(low * (high / low) ** rng.random()), rng.choice((1, 2, 8, 128, 128))
    return length - length % multiple or length


def _draw(rng: random.Random) -> Shape:
    kind = rng.choice(("self", "self", "self", "cross", "cache"))
    length = _length(rng, 1, 256) if kind == "cache" else _length(rng, 8, 8192)
    keys = {"self": length, "cross": _length(rng, 16, 8192), "cache": _length(rng, 512, 32768)}[kind]
    window, document = (max(8, length // rng.choice((2, 4, 16))) for _ in range(2))
    masks: dict[str, dict[str, Any]] = {"": {}, "padded": {"padded": True}}
    if kind != "cross" and length > 1:
        masks["causal"] = {"causal": True}
    if kind == "self":
        masks[f"window {window}"] = {"causal": True, "window": window}
        masks["documents"] = {"causal": True, "mean_document": document}
        masks["mask array"] = {"causal": True, "causal_as_mask": True}
    [mask] = rng.choices(list(masks), [2 if name in ("", "causal") else 1 for name in masks])
    heads = rng.choice((1, 4, 8, 12, 16, 24, 32, 64))
    key_heads = heads // rng.choice([group for group in (1, 1, 1, 2, 4, 8, heads) if heads % group == 0])
    size = rng.choice((32, 40, 64, 64, 64, 72, 80, 96, 128, 128, 128, 192, 256, 512))
    dtype = rng.choice((jnp.bfloat16, jnp.bfloat16, jnp.bfloat16, jnp.float16, jnp.float32))
    direction = FORWARD if kind == "cache" else rng.choice((FORWARD, BOTH, BOTH))
    batch = round(4096 ** rng.random())
    name = f"B={batch} T={length} S={keys} {heads}/{key_heads} heads D={size} {dtype.__name__} {mask}".strip()
    fields = {"batch": batch, "key_length": keys, "dtype": dtype, "passes": (direction,), **masks[mask]}
    return Shape(f"{name}, {direction}", length, heads, key_heads, size, **fields)


def shapes(seed: int) -> list[Shape]:
    rng = random.Random(seed)
    fitting = (x for x in map(_draw, itertools.repeat(rng)) if MIN_WORK <= work(x) <= MAX_WORK)
    return [
        dataclasses.replace(x, name=f"{seed}.{index}: {x.name}", seed=seed, calls=min(64, 8 * MAX_WORK // work(x)))
        for index, x in enumerate(itertools.islice(fitting, COUNT))
    ]


def _implementations(shape: Workload) -> dict[str, Implementation]:
    own = beside_jax_nn(shape)
    # Tuning XLA's Triton kernels for every shape would take most of the run, so it is kept for where XLA rivals cuDNN.
    if shape.keys > _MAX_TUNED_KEYS or shape.dtype == jnp.float32:
        own[CUBLAS] = own.pop(XLA)._replace(compiler_options=COMPILER_OPTIONS[CUBLAS])
    return own


def measure(workloads: Sequence[Shape]) -> Iterator[Row]:
    return (row | {"seed": workloads[0].seed} for row in attention.measure(workloads, _implementations))
