"""Score and mask functions, beside the built-in arguments that they spell out, and beside FlexAttention."""

import dataclasses
import functools
from typing import Any

from benchmarks import attention, flex
from benchmarks.attention_implementations import PLAIN, Implementation, ours
from benchmarks.attention_workloads import TOKENS, Workload
from benchmarks.record import BOTH, OURS

_LENGTHS = (8192, TOKENS)


def _layer(mods: str, length: int, **built_in: Any) -> Workload:
    """`built_in` describes the plain call that it is compared with."""
    return Workload(f"{mods}: T={length}", length, 16, 16, 128, mods=mods, passes=(BOTH,), **built_in)


CAUSAL = [_layer("Causal", x, causal=True) for x in _LENGTHS]
WINDOW = [_layer("Window", x, causal=True, window=x // 8) for x in _LENGTHS]
CAUSAL_ALIBI = [_layer("Causal ALiBi", x, causal=True) for x in _LENGTHS]
CHOSEN = [_layer("Chosen blocks", x) for x in _LENGTHS]
LAYERS = [
    CHOSEN[0],
    _layer("ALiBi", 8192),
    _layer("Relative bias", 8192),
    _layer("Neighbourhood", 128 * 128),
    _layer("Block diffusion", 8192),
    _layer("Sliding tile", 144 * 128),
]
WORKLOADS = list(dict.fromkeys([*CAUSAL, *WINDOW, *CAUSAL_ALIBI, *CHOSEN, *LAYERS]))


def _implementations(workload: Workload) -> dict[str, Implementation]:
    own, plain = ours(workload, None), ours(dataclasses.replace(workload, mods=None), None)
    implementations = {OURS: own, PLAIN: plain._replace(counts=False)}
    if flex.is_available() and any(workload.name == x.name for x in LAYERS):
        implementations[flex.FLEX] = own._replace(foreign=flex.Program)
    return implementations


measure = functools.partial(attention.measure, implementations=_implementations)
