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
# Split tiles of wide heads leave room for only one CTA on an SM, which then needs two warpgroups.
_FOR_TWO_WARPGROUPS = ((128, 64, 2), (128, 32, 2))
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

    # Other float32 tiles are split in registers. More CTAs at once then hide loads better than more stages.
    is_split = pointers.is_split(spec) and kernel != "tangent"
    passes_registers = precision is not None and not is_split

    def fits(own: int, visited: int, stages: int) -> bool:
        copies = stages + passes_registers
        rows = own * (copies if kernel == "dbias" else 1) + visited * copies
        registers = own * (columns + 2 * visited) // (32 * _warps(own))
        # A bias; and a table's gradient, whose 64-bit terms change layout.
        scores = own * visited * ((4 + by_pair) * stages + 8 * bool(by_pair)) + visited * by_position * stages
        return row_bytes * rows + scores <= target.shared_memory and registers <= 160

    candidates = [(own, visited, 1 if passes_registers else stages) for own, visited, stages in _LARGEST_FIRST]
    if is_split and kernel != "dbias" and key + value > 128:
        candidates[:0] = _FOR_TWO_WARPGROUPS
    own, visited, stages = next((x for x in candidates if fits(*x)), _SMALLEST)
    return TileConfig(*((visited, own) if kernel == "dkdv" else (own, visited)), stages, _warps(own))


def _warps(rows: int) -> int:
    return max(_WARPS, rows // 16)


@triton.jit
def query_tile(query: PointerOperand, BLOCK_M: tl.constexpr, PARTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This CTA's batch, head, tile and part. Late tiles go first, which is LPT order under a causal mask."""
    tiles = tl.cdiv(query.length, BLOCK_M)
    batch_head, rank = divide(tl.program_id(0) // PARTS, tiles)
    batch, head = divide(batch_head, query.heads)
    return batch, head, tiles - 1 - rank, tl.program_id(0) % PARTS
