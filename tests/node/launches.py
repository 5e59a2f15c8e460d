"""Small calls of every kernel, for compute-sanitizer to watch: `python -m tests.node.launches FAMILY_OR_CALL...`.

Each is just large enough to wrap its pipelines, overhang its arrays and give a CTA several tiles. Racecheck
needs `--every-lane` and synccheck `--wait-for-copies`, for the reasons in `arrivals.py`.
"""

import dataclasses
import re
import sys
import time
import traceback

import numpy as np

from jax_hopper.toolchain import target
from tests import machine
from tests.attention import cases as attention
from tests.attention.cases import F16, F32, coin, documents, ints, normal
from tests.attention.judge import random_call, random_tangent
from tests.decode.calls import contiguous, latent, paged, ragged
from tests.layers import cases as layers
from tests.matmul import cases as products
from tests.matmul.cases import E4M3, E5M2
from tests.mods.cases import CASES, learned, learned_arrays, relative
from tests.mods.judge import Case
from tests.node.trial import Trial
from tests.quantization import attention as narrow
from tests.quantization import cases as quantized

MULTIPROCESSORS = 2


def _hopper(build, *arguments, **options):
    return lambda: Trial("hopper", build(*arguments, **options))


def _portable(build, *arguments, **options):
    return lambda: Trial("portable", build(*arguments, **options))


def _fastest(build, *arguments, **options):
    return lambda: Trial("triton", build(*arguments, **options))


def _forward(*arguments, **options):
    return contiguous(random_call(*arguments, **options))


_RESTRICTED = {
    "mask": coin(2, 1, 140, 270),
    "segment_ids": (np.stack([documents(70, 70)] * 2), np.stack([documents(130, 135, -5)] * 2)),
    "query_seq_lengths": ints(140, 77),
    "key_value_seq_lengths": ints(201, 270),
}
_RICH = {"bias": normal(1, 2, 140, 270), "softcap": 8.0, **attention.dropout()}
_EPILOGUE = {"bias": (264,), "activation": "gelu"}

FAMILIES = {
    "hopper_attention": {
        "two_warpgroups": _hopper(random_call, (1,), 270, N=2, K=1, D=128, is_causal=True),
        "wide_heads": _hopper(random_call, (1,), 140, N=2, D=256, dtype=F16),
        "pairs_wide": _hopper(random_call, (1,), 140, 330, N=2, D=192, Dv=128),
        "masks_from_lists": _hopper(random_call, (2,), 140, 270, K=1, D=40, **_RESTRICTED),
        "pairs": _hopper(random_call, (1,), 130, 1160, N=1, D=120),
        "promotion": _hopper(random_call, (1,), 60, 3300, N=2, D=32),
        "packed_and_split": _hopper(random_call, (1,), 20, 4000, N=2, K=1, D=32, key_value_seq_lengths=ints(100)),
        "three_warpgroups": _hopper(_forward, (1,), 1030, N=1),
        "tangent": _hopper(random_tangent, (2,), 140, 270, K=1, D=72, **_RESTRICTED),
    },
    "hopper_functions": {
        "vectors": _hopper(lambda: Case(learned, learned_arrays(1, length=140), {"batch": (1,), "T": 140, "K": 1})),
        "diagonals": _hopper(Case, relative, {"table": normal(2, 300)}, {"batch": (1,), "T": 140, "K": 1}),
    },
    "portable_attention": {
        "masks_and_bias": _portable(random_call, (2,), 140, 270, K=1, D=40, **_RESTRICTED, **_RICH),
        "float32_window": _portable(random_call, (1,), 140, D=20, Dv=7, dtype=F32, local_window_size=(70, 3)),
        "beside_hopper": _hopper(random_call, (1,), 140, 270, reproducible=True, **_RICH),
        "portable_tangent": _portable(random_tangent, (2,), 140, 270, K=1, D=40, **_RESTRICTED, **_RICH),
        "bias_by_key": _portable(random_call, (1,), 140, N=1, D=24, bias=normal(140)),
        "functions": _portable(CASES["learned"]),
        "learned_scale": _portable(random_call, (1,), 140, N=1, D=24, scale=np.array(0.2, F32)),
    },
    "corners": {
        "short": _fastest(random_call, (3,), 20, N=2, D=40, is_causal=True),
        "few_keys": _fastest(random_call, (1,), 600, 50, N=2, K=1, D=72),
        "float32": _fastest(random_call, (1,), 140, 530, N=1, D=72, Dv=20, dtype=F32, key_value_seq_lengths=ints(520)),
        "materialized": _fastest(random_call, (1,), 140, 270, N=2, K=1, D=264, Dv=72, is_causal=True, query_offset=100),
    },
    "decoding": {
        "contiguous": _hopper(_forward, (3,), 2, 700, N=4, K=2, D=72, key_value_seq_lengths=ints(700, 0, 333)),
        "one_masked_sequence": _hopper(_forward, (1,), 3, 1100, K=1, mask=coin(3, 1100), bias=normal(2, 3, 1100)),
        "paged": _hopper(paged, 16, (700, 0, 333), D=128),
        "paged_float8": _hopper(paged, 48, (900, 70), T=2, stored=(E4M3, E5M2), scales=(0.7, 0.3)),
        "latent": _hopper(latent, 16, (400, 0, 133), T=2, N=40, local_window_size=(300, 0)),
        "prefill": _hopper(paged, 48, (400, 70), T=140, N=2, K=1, D=128),
        "ragged_batch": _hopper(ragged, 16, (200, 70, 40), (130, 1, 9), N=2, K=1, D=128),
        "widened": _hopper(paged, 16, (400, 70), T=140, N=2, K=1, D=128, stored=(E4M3, E5M2), scales=(0.7, 0.3)),
        "prefill_float8": _portable(paged, 20, (270,), T=70, N=2, stored=(E4M3, E4M3)),
    },
    "quantized_attention": {
        "float8_pages": _hopper(lambda: narrow.float8(paged(48, (700, 70), T=140, N=2, K=1, D=128))),
        "float8_by_token": _hopper(lambda: narrow.float8(_forward((1,), 140, 600, D=144), *[narrow.TOKEN] * 3)),
        "float8_plain": _hopper(lambda: narrow.float8(_forward((1,), 140, 900, N=2, K=1, D=128))),
        "int8_decoding": _hopper(lambda: narrow.cache(paged(16, (700, 0, 333), D=128))),
        "int8_prefill": _hopper(lambda: narrow.cache(paged(16, (900, 70), T=140, N=2, K=1, D=128))),
    },
    "matmul": {
        "portable": _portable(products.matmul, (130, 263), (263, 264), **_EPILOGUE),
        "portable_ragged": _portable(products.ragged, 260, [0, 1, 129, 0, 70], 263, 135),
        "single_cta": _hopper(products.matmul, (70, 200), (200, 1288), F16, bias=(1288,)),
        "split_k": _hopper(products.matmul, (72, 4104), (4104, 72)),
        "cluster_k": _hopper(products.matmul, (12, 2056), (2056, 56)),
        "stream_k": _hopper(products.gated, (120, 4104), (4104, 376)),
        "cluster_of_two": _hopper(products.matmul, (500, 200), (200, 488)),
        "float8": _hopper(products.matmul, (500, 400), (488, 400), E4M3, transpose_b=True, a_scale=(500, 1)),
        "gated": _hopper(products.gated, (200, 136), (136, 264)),
        "ragged": _hopper(products.ragged, 260, [0, 1, 129, 0, 70], 136, 264),
    },
    "quantized": {
        "four_consumers": _hopper(quantized.matmul, (5, 1664), (1664, 736), quantized.U4, (64, 32), F32, quantized.U4),
        "float8_blocks": _hopper(
            quantized.in_float8, quantized.matmul((500, 768), (488, 768), E4M3, (1, 128), transpose_b=True), (1, 128)
        ),
        "float8_experts": _hopper(quantized.ExpertsInFloat8.of, (130,), 2, 3, 136, 72, gated=False),
        "narrow_ragged": _hopper(quantized.ragged, (300, 352), [0, 1, 290], (352, 160), quantized.I8, (32, 32)),
    },
    "layers": {
        "moe": _hopper(layers.moe, (130,), 2, 2, 136, 264, biases=layers.BIASES),
        "loss": _hopper(layers.cross_entropy, (200,), 72, 601, reduction="mean"),
    },
}
CALLS = {name: build for family in FAMILIES.values() for name, build in family.items()}


def with_few_multiprocessors(resolve):
    """Then small arrays have many tiles for each CTA."""
    return lambda *arguments: dataclasses.replace(resolve(*arguments), multiprocessors=MULTIPROCESSORS)


def _announcing(build):
    def announce(*arguments):
        binary = build(*arguments)
        print(f"kernel {binary.name}", flush=True)
        if binary.name.startswith("hopper"):
            # Triton tells each worker warp its role in one byte. No other shared load of these calls is so narrow.
            for offset in re.findall(r"/\*0*(\w+)\*/ +LDS\.U8 ", machine.disassemble(binary)):
                print(f"role {binary.name}+0x{offset}", flush=True)
        return binary

    return announce


def _is_right(name):
    print(f"call {name}", flush=True)
    start = time.monotonic()
    try:
        CALLS[name]().check()
    except AssertionError:
        traceback.print_exc()
        return False
    print(f"right after {time.monotonic() - start:.0f} s", flush=True)
    return True


def main(names):
    from jax_hopper.toolchain import compiler
    from tests.node import arrivals

    if names and names[0] in arrivals.FLAGS:
        arrivals.FLAGS[names[0]]()
        names = names[1:]
    if not names or not set(names) <= {*FAMILIES, *CALLS}:
        sys.exit(f"Name families among {', '.join(FAMILIES)}, or calls among {', '.join(CALLS)}.")
    target.resolve, compiler.build = with_few_multiprocessors(target.resolve), _announcing(compiler.build)
    if wrong := [call for name in names for call in FAMILIES.get(name, [name]) if not _is_right(call)]:
        sys.exit(f"Wrong results from {', '.join(wrong)}.")
    print("all right")


if __name__ == "__main__":
    main(sys.argv[1:])
