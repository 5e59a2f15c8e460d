"""What each suite's rows come to, with no GPU. A suite's module has `ratios(rows)` and `tables(rows)`."""

from benchmarks.summaries import (
    attention,
    corners,
    decode,
    derivatives,
    float8,
    latent,
    layers,
    matmul,
    mods,
    quantized,
    quantized_attention,
    scaling,
    serving,
    sweep,
    training,
)

__all__ = [
    "attention",
    "corners",
    "decode",
    "derivatives",
    "float8",
    "latent",
    "layers",
    "matmul",
    "mods",
    "quantized",
    "quantized_attention",
    "scaling",
    "serving",
    "sweep",
    "training",
]
