"""The tiles of the portable kernels and of the gradients' kernels, from the head sizes and shared memory."""

from dataclasses import dataclass
from typing import Any, Literal

import triton
import triton.language as tl

from jax_hopper.kernels.attention import mods, pointers
from jax_hopper.kernels.attention.pointers import PointerOperand
from jax_hopper.kernels.common.strided import divide
from jax_hopper.spec.attention.params import Spec
from jax_hopper.toolchain.target import Target

# The rows that a CTA keeps, those that it visits in a step, and the stages. A step has at most a packed mask's 64.
_LARGEST_FIRST = ((64, 64, 3), (64, 64, 2), (64, 32, 2), (32, 32, 2), (32, 16, 2))
_SMALLEST = (16, 16, 1)
_WARPS = 4


@dataclass(frozen=True)
class TileConfig:
    block_m: int
    block_n: int
    stages: int
    warps: int = _WARPS

    @property
    def tile(self) -> tuple[int, int]:
        return self.block_m, self.block_n

    def launch_arguments(self) -> dict[str, Any]:
        return {"warps": self.warps, "stages": self.stages, "BLOCK_M": self.block_m, "BLOCK_N": self.block_n}


def choose(
    kernel: Literal["forward", "remainder", "tangent", "dq", "dkdv", "dbias"], spec: Spec, target: Target
) -> TileConfig:
    precision, (key, value) = pointers.precision(spec), (pointers.width(x, spec.inputs.query) for x in spec.inputs[1:3])
    row_bytes = (key + value) * {None: 2, "bf16x3": 4, "tf32x3": 8}[precision]
    row_bytes *= 2 if kernel == "tangent" else 1
    columns = {"remainder": 2 * value, "dq": key, "dkdv": key + value, "dbias": 64}.get(kernel, value)
    by_pair, by_position = (
        x * (1 + (kernel == "tangent")) for x in mods.loaded_bytes(spec.options.score_mod, spec.inputs)
    )

    def fits(own: int, visited: int, stages: int) -> bool:
        copies = stages + (precision is not None)
        rows = own * (copies if kernel == "dbias" else 1) + visited * copies
        registers = own * (columns + 2 * visited) // (32 * _WARPS)
        # A bias; and a table's gradient, whose 64-bit terms change layout.
        scores = own * visited * ((4 + by_pair) * stages + 8 * bool(by_pair)) + visited * by_position * stages
        return row_bytes * rows + scores <= target.shared_memory and registers <= 160

    # Float32 tiles pass through registers, to be split. More CTAs at once then hide loads better than more stages.
    candidates = ((own, visited, stages if precision is None else 1) for own, visited, stages in _LARGEST_FIRST)
    own, visited, stages = next((x for x in candidates if fits(*x)), _SMALLEST)
    return TileConfig(visited, own, stages) if kernel == "dkdv" else TileConfig(own, visited, stages)


@triton.jit
def query_tile(query: PointerOperand, BLOCK_M: tl.constexpr, PARTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This CTA's batch, head, tile and part. Late tiles go first, which is LPT order under a causal mask."""
    tiles = tl.cdiv(query.length, BLOCK_M)
    batch_head, rank = divide(tl.program_id(0) // PARTS, tiles)
    batch, head = divide(batch_head, query.heads)
    return batch, head, tiles - 1 - rank, tl.program_id(0) % PARTS
