"""The portable back end, and how its kernel is launched."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import triton.language as tl
from jax.lax import Precision

from jax_hopper.kernels.backend import Backend
from jax_hopper.kernels.common.strided import strided
from jax_hopper.kernels.matmul import epilogue, tile_scheduler
from jax_hopper.kernels.matmul.portable.kernel import Matrix, portable_matmul
from jax_hopper.spec.matmul import float8
from jax_hopper.spec.matmul.params import FLOAT8_TYPES, MatmulSpec
from jax_hopper.spec.matmul.unfused import unfused
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.target import Target

# XLA's default is TF32 too. The others are three products of split operands.
_PRECISIONS = {Precision.DEFAULT: "tf32", Precision.HIGH: "bf16x3", Precision.HIGHEST: "tf32x3"}
_FEWEST_STEPS_IN_A_SPLIT = 4


@dataclasses.dataclass(frozen=True)
class PortableConfig:
    block_m: int
    block_n: int
    block_k: int
    split_k: int
    warps: int
    stages: int


def _config(spec: MatmulSpec, target: Target) -> PortableConfig:
    """Three stages of the largest tiles fit the 99 KiB of the smallest GPU."""
    (rows, columns), is_float32 = spec.shape[-2:], spec.inputs.lhs.dtype == jnp.float32
    block_m = 32 if rows // spec.inputs.rhs.shape[-3] <= 32 else 128
    block_n = 64 if spec.is_gated or spec.precision != Precision.DEFAULT else 128
    block_k, stages = (32, 2) if is_float32 else (64, 3)
    tiles = math.prod(spec.batch) * math.ceil(rows / block_m) * math.ceil(columns / block_n)
    splits = min(2 * target.multiprocessors // tiles, spec.k // block_k // _FEWEST_STEPS_IN_A_SPLIT) * spec.can_split_k
    return PortableConfig(block_m, block_n, block_k, max(1, splits), 8 if block_m > 32 else 4, stages)


def _run(spec: MatmulSpec, target: Target, config: PortableConfig) -> dict[str, jax.Array]:
    spec = float8.quantized(spec).dequantized()
    if spec.inputs.lhs.dtype in FLOAT8_TYPES:
        # Not every GPU has these types, and bfloat16 holds both exactly.
        widened = jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.dtype in FLOAT8_TYPES else x, spec.inputs)
        spec = dataclasses.replace(spec, inputs=widened)
    compiled = dataclasses.replace(config, split_k=1)  # One kernel serves any number.
    run = functools.partial(_launch, target, config=compiled)
    return unfused(spec, lambda bare: epilogue.with_split_k(bare, config.split_k, run))


def _launch(target: Target, spec: MatmulSpec, config: PortableConfig) -> dict[str, jax.Array]:
    def operand(array: jax.Array, k_first: bool) -> Matrix:
        values = strided(array, spec.batch)
        return Matrix(values, array.shape[-1] // values.alignment.value, tl.constexpr(k_first))

    (lhs, rhs, up), alignment = spec.inputs[:3], math.gcd(spec.shape[-1], 8)
    schedule = tile_scheduler.make_schedule(spec, config.block_m, config.block_n, config.block_k)
    return launch.launch(
        portable_matmul,
        target,
        ctas=schedule.tiles,
        warps=config.warps,
        stages=config.stages,
        lhs=operand(lhs, spec.lhs_transposed),
        rhs=operand(rhs, not spec.rhs_transposed),
        up=operand(rhs if up is None else up, not spec.rhs_transposed) if spec.is_gated else None,
        schedule=schedule,
        epilogue_params=epilogue.make_epilogue(spec),
        width=spec.shape[-1] // alignment,
        up_start=spec.shape[-1] // alignment * spec.is_packed,
        **spec.unwritten,
        outputs=dict.fromkeys(spec.written, jax.ShapeDtypeStruct(spec.shape, spec.dtype)),
        CONFIG=config,
        ALIGNMENT=alignment,
        PRECISION=_PRECISIONS[spec.precision] if lhs.dtype == jnp.float32 else None,
    )


MATMUL = Backend("portable", Feature.MMA, lambda spec, _: tile_scheduler.why_too_large(spec), _config, _run)
