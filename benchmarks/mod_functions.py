"""The score and mask functions that are timed. They use only what JAX's arrays and PyTorch's have in common."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

CHOSEN_BLOCK, CHOSEN_SHARE = 128, 0.1
_TILES = (4, 6, 6)

type Arrays = Mapping[str, Any]


class Mods(NamedTuple):
    """Each function takes the arrays that it captures, and the sequence's length, before its usual arguments."""

    score_mod: Callable[..., Any] | None = None
    mask_mod: Callable[..., Any] | None = None
    constants: tuple[str, ...] = ()
    learned: tuple[str, ...] = ()

    def bound(self, arrays: Arrays, length: int) -> dict[str, Callable[..., Any]]:
        functions = {"score_mod": self.score_mod, "mask_mod": self.mask_mod}
        return {name: functools.partial(function, arrays, length) for name, function in functions.items() if function}


def draw(names: tuple[str, ...], batch: int, heads: int, length: int) -> dict[str, np.ndarray]:
    random, blocks = np.random.default_rng(0), -(-length // CHOSEN_BLOCK)

    def chosen() -> np.ndarray:
        count = batch * heads * blocks**2
        return random.permutation(count).reshape(batch, heads, blocks, blocks) < CHOSEN_SHARE * count

    makers = {
        "slopes": lambda: np.exp2(-8 * np.arange(1, heads + 1) / heads).astype(np.float32),
        "by_distance": lambda: random.standard_normal((heads, 2 * length - 1), np.float32),
        "chosen": chosen,
    }
    return {name: makers[name]() for name in names}


def causal(arrays: Arrays, length: int, b: Any, h: Any, q: Any, k: Any) -> Any:
    return q >= k


def window(arrays: Arrays, length: int, b: Any, h: Any, q: Any, k: Any) -> Any:
    """Of an eighth of the sequence."""
    return (q >= k) & (q - k < length // 8)


def alibi(arrays: Arrays, length: int, score: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return score - arrays["slopes"][h] * abs(q - k)


def relative_bias(arrays: Arrays, length: int, score: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return score + arrays["by_distance"][h, k - q + length - 1]


def _is_near(i: Any, j: Any, radius: int, size: int) -> Any:
    """At a border, the neighbourhood moves inwards."""
    return abs(i.clip(radius, size - 1 - radius) - j) <= radius


def neighbourhood(arrays: Arrays, length: int, b: Any, h: Any, q: Any, k: Any) -> Any:
    """Of 13 by 13 pixels in a square image."""
    width = round(length**0.5)
    return _is_near(q // width, k // width, 6, width) & _is_near(q % width, k % width, 6, width)


def block_diffusion(arrays: Arrays, length: int, b: Any, h: Any, q: Any, k: Any) -> Any:
    """Noisy tokens and then the clean ones, in blocks of 32."""
    half = length // 2
    q_block, k_block = q % half // 32, k % half // 32
    return ((q_block == k_block) & (q // half == k // half)) | ((k >= half) & (k_block < q_block))


def sliding_tile(arrays: Arrays, length: int, b: Any, h: Any, q: Any, k: Any) -> Any:
    """A video that is stored tile by tile. A tile sees the 3 by 3 by 3 around it."""
    stride, is_seen = length, True
    for count in _TILES:
        stride //= count
        is_seen = _is_near(q // stride % count, k // stride % count, 1, count) & is_seen
    return is_seen


def chosen_blocks(arrays: Arrays, length: int, b: Any, h: Any, q: Any, k: Any) -> Any:
    return arrays["chosen"][b, h, q // CHOSEN_BLOCK, k // CHOSEN_BLOCK]


MODS = {
    "Causal": Mods(mask_mod=causal),
    "Window": Mods(mask_mod=window),
    "Causal ALiBi": Mods(alibi, causal, constants=("slopes",)),
    "Chosen blocks": Mods(mask_mod=chosen_blocks, constants=("chosen",)),
    "ALiBi": Mods(alibi, constants=("slopes",)),
    "Relative bias": Mods(relative_bias, learned=("by_distance",)),
    "Neighbourhood": Mods(mask_mod=neighbourhood),
    "Block diffusion": Mods(mask_mod=block_diffusion),
    "Sliding tile": Mods(mask_mod=sliding_tile),
}
