"""The random calls of the long check. Each follows from its name and from SWEEP_SEED."""

import os
import zlib

import numpy as np

from tests.attention import draws as attention
from tests.decode import draws as decoding
from tests.matmul import draws as products
from tests.node.trial import Trial

SEED = int(os.environ.get("SWEEP_SEED", "0"))

# How each kind is drawn, and how many times for the Hopper and for the portable kernels.
_KINDS = {
    "attention": (attention.training, 220, 44),
    "matmul": (products.matmul, 52, 16),
    "gated": (products.gated, 20, 6),
    "ragged": (products.ragged, 22, 6),
    "general": (products.general, 14, 6),
    "contiguous": (decoding.contiguous, 32, 10),
    "paged": (decoding.paged, 46, 16),
}
NAMES = [
    f"{kind}-{implementation}-{number:03}"
    for kind, (_, *counts) in _KINDS.items()
    for implementation, count in zip(("hopper", "portable"), counts, strict=True)
    for number in range(count)
]


def draw(name):
    kind, implementation, _ = name.split("-")
    rng = np.random.default_rng([SEED, zlib.crc32(name.encode())])
    return Trial(implementation, _KINDS[kind][0](rng, implementation))
