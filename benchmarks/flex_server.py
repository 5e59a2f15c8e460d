"""Runs compiled FlexAttention for `flex.py`, in an environment that has PyTorch and need not have JAX.

It prints a line when it has compiled. Then it makes a call for each line "call", and answers any other line once the
GPU is idle.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import flex_attention

from benchmarks import mod_functions


def _both(name: str, batch: int, length: int, heads: int, size: int) -> Callable[[], Any]:
    mods = mod_functions.MODS[name]
    drawn = mod_functions.draw(mods.constants + mods.learned, batch, heads, length)
    arrays = {x: torch.tensor(drawn[x], device="cuda", requires_grad=x in mods.learned) for x in drawn}
    score_mod, mask_mod = (mods.bound(arrays, length).get(x) for x in ("score_mod", "mask_mod"))
    options = {}
    if score_mod:
        options["score_mod"] = lambda score, b, h, q, k: score_mod(score, b, h, q, k)
    if mask_mod:
        build, leading = flex_attention.create_block_mask, (None, None)
        if "chosen" in arrays:
            # Compiling can take minutes, so it is only for a mask that would not otherwise fit in memory.
            build, leading = torch.compile(build), (batch, heads)
        options["block_mask"] = build(lambda b, h, q, k: mask_mod(b, h, q, k), *leading, length, length, "cuda")
    shape = batch, heads, length, size
    *inputs, output_grad = (
        torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=x < 3) for x in range(4)
    )
    attend = torch.compile(flex_attention.flex_attention, dynamic=False, mode="max-autotune-no-cudagraphs")
    return lambda: torch.autograd.grad(
        attend(*inputs, **options), [*inputs, *map(arrays.get, mods.learned)], output_grad
    )


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    both = _both(sys.argv[1], *map(int, sys.argv[2:]))
    both()
    torch.cuda.empty_cache()
    print(torch.__version__, file=answers, flush=True)
    for line in sys.stdin:
        if line == "call\n":
            both()
        else:
            torch.cuda.synchronize()
            print(file=answers, flush=True)


if __name__ == "__main__":
    main()
