"""The attention workloads: a grid of plain attention, layers of real models, and one option at a time."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import mod_functions

TOKENS = 32768


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    length: int
    heads: int
    key_heads: int
    size: int
    value_size: int = 0
    batch: int = 0
    dtype: Any = jnp.bfloat16
    key_length: int | None = None  # By default `length`.
    padded: bool = False  # Each sequence has its own number of keys.
    causal: bool = False  # The last query stands at the last key.
    window: int | None = None  # In keys, the query's own included.
    softcap: float | None = None
    sinks: bool = False
    causal_as_mask: bool = False  # A float array of [B, 1, T, T], as Flax passes it.
    mean_document: int | None = None
    pair_bias: bool = False  # Shared by the batch, with a gradient, and with a mask over keys.
    alibi: bool = False  # As a bias of [N, 1, S], with no gradient.
    dropout_rate: float = 0.0
    reproducible: bool = False
    array_scale: bool = False  # With no gradient.
    mods: str | None = None  # A key of `MODS`, whose functions stand in for `causal` and `window`.
    passes: tuple[str, ...] = ()  # By default all three in the grid, and elsewhere forward and backward together.
    calls: int = 1  # In one timed program, for a call that may be shorter than its dispatch.
    derivative: Callable[[Any], Any] | None = None  # Turns an `Implementation` into that of a derivative.
    # Layers only: the speedup to reach. cuDNN leaves out a softcap or sinks.
    target: float | None = None
    # Options only: the share of the plain call's speed to reach.
    share: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "value_size", self.value_size or self.size)
        object.__setattr__(self, "batch", self.batch or TOKENS // self.length)

    @property
    def is_in_grid(self) -> bool:
        return self.target is None and self.share is None

    @property
    def keys(self) -> int:
        return self.key_length or self.length

    def primals(self, first_seed: int = 0) -> dict[str, jax.Array]:
        shapes = {
            "query": (self.batch, self.length, self.heads, self.size),
            "key": (self.batch, self.keys, self.key_heads, self.size),
            "value": (self.batch, self.keys, self.key_heads, self.value_size),
        }
        if self.pair_bias:
            shapes["bias"] = (1, self.heads, self.length, self.length)
        if self.sinks:
            shapes["sinks"] = (self.heads,)
        drawn = {name: normal(seed, shape, self.dtype) for seed, (name, shape) in enumerate(shapes.items(), first_seed)}
        return drawn | jax.device_put(self.captured(self.functions.learned))

    @property
    def functions(self) -> mod_functions.Mods:
        return mod_functions.MODS[self.mods] if self.mods else mod_functions.Mods()

    def captured(self, names: tuple[str, ...]) -> dict[str, np.ndarray]:
        return mod_functions.draw(names, self.batch, self.heads, self.length)

    def output_grad(self) -> jax.Array:
        return normal(9, (self.batch, self.length, self.heads, self.value_size), self.dtype)

    def segment_ids(self) -> np.ndarray:
        assert self.mean_document
        starts = np.random.default_rng(0).random((self.batch, self.length)) < 1 / self.mean_document
        return np.cumsum(starts, axis=1, dtype=np.int32)

    def alibi_bias(self) -> np.ndarray:
        slopes = 2.0 ** (-8 * np.arange(1, self.heads + 1) / self.heads)
        return (slopes[:, None, None] * np.arange(self.length)).astype(np.float32)

    def key_mask(self) -> np.ndarray:
        return np.random.default_rng(0).random((self.batch, 1, 1, self.length)) < 0.9

    def key_lengths(self) -> np.ndarray:
        fewest = self.keys // 2 if self.padded else self.keys
        return np.random.default_rng(0).integers(fewest, self.keys, self.batch, np.int32, endpoint=True)

    def forward_flops(self) -> float:
        """Of the unmasked pairs of a query and a key. The backward pass counts as two and a half times this."""
        positions = np.broadcast_to(np.arange(self.keys - self.length, self.keys), (self.batch, self.length))
        if self.mean_document:
            positions = positions - np.stack([np.searchsorted(ids, ids) for ids in self.segment_ids()])
        seen = np.minimum(
            positions + 1 if self.causal else np.full_like(positions, self.keys), self.window or self.keys
        )
        return 2.0 * self.heads * (self.size + self.value_size) * np.minimum(seen, self.key_lengths()[:, None]).sum()


def normal(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    # Drawn flat and in a power of two, so that many shapes share a compiled generator.
    size = int(np.prod(shape))
    return jax.random.normal(jax.random.key(seed), (1 << (size - 1).bit_length(),), dtype)[:size].reshape(shape)


GRID = [
    Workload(f"D={size} T={length}{' causal' * causal}", length, 2048 // size, 2048 // size, size, causal=causal)
    for size, length, causal in itertools.product((64, 128, 256), (1024, 4096, 16384), (False, True))
]
GRID.insert(12, Workload("D=128 T=8192 causal 32/8 heads", 8192, 32, 8, 128, causal=True))

LAYERS = [
    Workload("Flax causal mask", 8192, 32, 32, 128, causal=True, causal_as_mask=True, target=2.0),
    Workload("Packed documents", 8192, 32, 8, 128, causal=True, mean_document=1024, target=2.0),
    Workload("Mistral", 16384, 32, 8, 128, causal=True, window=4096, target=1.0),
    Workload("Gemma 2", 8192, 16, 8, 256, causal=True, window=4096, softcap=50.0, target=0.8),
    Workload("gpt-oss", 8192, 64, 8, 64, causal=True, window=128, sinks=True, target=1.0),
    Workload("DeepSeek", 4096, 128, 128, 192, value_size=128, causal=True, target=1.15),
    Workload("AlphaFold 3", 768, 4, 4, 32, batch=768, pair_bias=True, target=1.0),
    Workload("ViT", 729, 16, 16, 72, batch=64, target=0.9),
    Workload("Flax default", 2048, 12, 12, 64, dtype=jnp.float32, causal=True, causal_as_mask=True, target=1.5),
]

OPTIONS = [
    workload
    for size in (64, 128)
    for workload in (
        Workload(f"Softcap, D={size}", 5120, 24, 8, size, causal=True, softcap=30.0, share=0.85),
        Workload(f"Reproducible, D={size}", 5120, 24, 8, size, causal=True, reproducible=True, share=0.85),
        Workload(f"ALiBi, D={size}", 8192, 16, 16, size, causal=True, alibi=True, share=0.85),
        Workload(f"Dropout, D={size}", 5120, 24, 8, size, causal=True, dropout_rate=0.1, share=0.75),
        Workload(f"Array scale, D={size}", 5120, 24, 8, size, causal=True, array_scale=True, share=0.98),
    )
]
