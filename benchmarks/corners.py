"""Kinds of work that lie off the other suites' grids, each in several sizes, through the default implementation."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from benchmarks import attention, decode, decode_workloads, failures, matmul, matmul_workloads
from benchmarks.attention_implementations import beside_jax_nn
from benchmarks.attention_workloads import Workload
from benchmarks.decode_workloads import FA3_DEFAULT, FA3_SPLIT
from benchmarks.matmul_workloads import CUBLAS, XLA, by_default
from benchmarks.record import BOTH, Row


class Corner(NamedTuple):
    title: str
    workloads: Sequence[Any]
    baselines: tuple[str, ...]  # The fastest counts.
    target: float  # For the mean.


def _layer(kind: str, batch: int, length: int, *heads: int, causal: bool = False, **options: Any) -> Workload:
    name = f"{kind}: B={batch} T={length}{' causal' * causal}"
    return Workload(name, length, *heads, batch=batch, causal=causal, passes=(BOTH,), **options)


_WIDE = [_layer("D=512", *x, 8, 2, 512, causal=True) for x in ((1, 3072), (1, 4096), (4, 4096), (1, 8192))]
_SHORT = [_layer("Short", *x, 16, 16, 64) for x in ((8192, 8), (4096, 24), (2048, 36), (2048, 64))]
_FLOAT32 = [
    _layer("Float32", 4, length, 16, 16, 128, causal=causal, dtype=jnp.float32)
    for length, causal in ((1536, False), (2048, False), (2048, True), (3072, True))
]
_FEW_QUERIES = [
    decode_workloads.Workload(batch, 32768, queries) for batch, queries in ((1, 17), (4, 32), (2, 128), (1, 256))
]
# In tiles of 128 by 256, each fills at most an eighth of an H100's 132 SMs in its last wave.
_LAST_WAVE = [
    by_default("Last wave", *x)
    for x in ((5120, 13824, 5120, 1), (2560, 13824, 5120, 1), (4352, 4096, 4096, 4), (2176, 8192, 2048, 8))
]
_FEW_ROWS = [by_default("Few rows", rows, 4096, 4096, 32) for rows in (1, 8, 16, 32)]
_LOOPED = [by_default("Few rows in a loop", rows, 4096, 4096, 32, steps=32) for rows in (1, 8, 16, 32)]

CORNERS = [
    Corner("Head size 512", _WIDE, (XLA,), 1.5),
    Corner("Short sequences", _SHORT, (XLA, "cuDNN"), 1.5),
    Corner("Float32", _FLOAT32, (XLA,), 1.5),
    Corner("Few queries against FA3's default", _FEW_QUERIES, (FA3_DEFAULT,), 2.0),
    Corner("Few queries against FA3's best", _FEW_QUERIES, (FA3_DEFAULT, FA3_SPLIT), 1.1),
    Corner("A nearly empty last wave", _LAST_WAVE, (XLA, CUBLAS), 1.0),
    Corner("Few rows", _FEW_ROWS, (XLA, CUBLAS), 1.0),
    Corner("Few rows in a loop", _LOOPED, (XLA, CUBLAS), 1.0),
]
WORKLOADS = [*_WIDE, *_SHORT, *_FLOAT32, *_FEW_QUERIES, *_LAST_WAVE, *_FEW_ROWS, *_LOOPED]

_MEASURES = {
    Workload: functools.partial(attention.measure, implementations=beside_jax_nn),
    decode_workloads.Workload: functools.partial(decode.measure, implementations=decode_workloads.beside_flash3),
    matmul_workloads.Workload: matmul.measure,
}


def measure(workloads: Sequence[Any]) -> Iterator[Row]:
    parts = {kind: [x for x in workloads if isinstance(x, kind)] for kind in _MEASURES}
    return failures.deferred(functools.partial(_MEASURES[kind], own) for kind, own in parts.items() if own)
