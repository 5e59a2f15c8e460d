"""The random calls of the long check. Each follows from its name and from SWEEP_SEED."""

import os
import zlib

import numpy as np

from tests.attention import draws as attention
from tests.decode import draws as decoding
from tests.layers import draws as layers
from tests.matmul import draws as products
from tests.node.trial import Trial
from tests.quantization import draws as quantized

SEED = int(os.environ.get("SWEEP_SEED", "0"))

# How each kind is drawn, and how many times for each implementation.
_KINDS = {
    "attention": (attention.training, {"hopper": 220, "portable": 44}),
    "short": (attention.short_sequences, {"triton": 24}),
    "wide": (attention.wide_heads, {"triton": 16}),
    "float32": (attention.float32, {"triton": 24}),
    "matmul": (products.matmul, {"hopper": 52, "portable": 16}),
    "gated": (products.gated, {"hopper": 20, "portable": 6}),
    "ragged": (products.ragged, {"hopper": 22, "portable": 6}),
    "general": (products.general, {"hopper": 14, "portable": 6}),
    "contiguous": (decoding.contiguous, {"hopper": 32, "portable": 10}),
    "few": (decoding.few_queries, {"hopper": 12, "triton": 20}),
    "paged": (decoding.paged, {"hopper": 46, "portable": 16}),
    "latent": (decoding.latent, {"hopper": 12}),
    "quantized": (quantized.product, {"hopper": 30}),
    "blocks": (quantized.block_scaled, {"hopper": 14}),
    "cache": (quantized.cache, {"hopper": 16, "portable": 4}),
    "float8": (quantized.float8_attention, {"hopper": 24}),
    "moe": (layers.moe, {"hopper": 14, "portable": 3}),
    "loss": (layers.loss, {"hopper": 14, "portable": 3}),
}
NAMES = [
    f"{kind}-{implementation}-{number:03}"
    for kind, (_, counts) in _KINDS.items()
    for implementation, count in counts.items()
    for number in range(count)
]


def draw(name):
    kind, implementation, _ = name.split("-")
    rng = np.random.default_rng([SEED, zlib.crc32(name.encode())])
    return Trial(implementation, _KINDS[kind][0](rng, implementation))
