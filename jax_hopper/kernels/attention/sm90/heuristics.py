"""Each call's config, as a pure function of the call. Tuned offline on an H100."""

import math
from dataclasses import replace

from triton import cdiv

from jax_hopper.kernels.attention import block_sparsity, splits
from jax_hopper.kernels.attention.sm90 import schedule
from jax_hopper.kernels.attention.sm90.config import SHARED_MEMORY, BackwardConfig, ForwardConfig, tile_width
from jax_hopper.spec.attention.params import BackwardSpec, ForwardSpec, reads_positions
from jax_hopper.toolchain.target import Target


def forward(spec: ForwardSpec, _: Target) -> ForwardConfig:
    inputs = spec.inputs
    widths = tile_width(inputs.query.shape[-1]), tile_width(inputs.value.shape[-1])
    block_n = 64 if max(widths) > 128 or reads_positions(spec.inputs) else 128
    is_plain = inputs.given().keys() <= {"query", "key", "value", "sinks", "key_start", "key_stop"}
    is_long = min(inputs.query.shape[-3], schedule.typical_span(spec)) > 1024
    # A third consumer hides more of the exponentials, but has few registers and wider partial blocks. A fourth loses.
    consumers = 3 if max(widths) <= 64 and is_long and is_plain and spec.options.softcap is None else 2
    # Three stages would take a division in every step.
    candidates = (ForwardConfig(consumers, block_n, *widths, *stages) for stages in ((2, 4), (2, 2), (1, 2)))
    return next(config for config in candidates if config.shared_memory <= SHARED_MEMORY)


def backward(spec: BackwardSpec, target: Target) -> BackwardConfig:
    tiles = _backward_tiles(spec)
    stages = ((2, 4, 2), (2, 3, 2), (2, 2, 1), (1, 2, 1))
    candidates = (replace(tiles, kv_stages=kv, q_stages=q, ds_stages=ds) for kv, q, ds in stages)
    config = next(candidate for candidate in candidates if candidate.shared_memory <= SHARED_MEMORY)
    tiles_per_head = math.prod(spec.batch) * cdiv(spec.inputs.key.shape[-3], config.block_n)
    head_splits = max(schedule.causal_head_splits(spec, config), splits.head_splits(spec, target, tiles_per_head))
    waves = tiles_per_head * spec.wanted["key"].shape[-2] * head_splits / target.multiprocessors
    # A ring's accumulator is neither zeroed nor converted here, and the length of a list's tiles is not known.
    may_fuse = config.computes_dq and not spec.accumulates and not block_sparsity.is_traced(spec.inputs)
    # With short tiles the additions leave L2 no time. Without ping-pong, it puts narrow heads' consumers in step.
    gains = schedule.typical_span(spec) >= 768 and waves > 2 and (config.ping_pong or config.ds_stages == 1)
    return replace(config, head_splits=head_splits, fuses_dq=may_fuse and gains)


def _backward_tiles(spec: BackwardSpec) -> BackwardConfig:
    sizes = spec.inputs.query.shape[-1], spec.inputs.value.shape[-1]
    key_width, value_width = map(tile_width, sizes)
    # Atomic additions come in no fixed order, so a `reproducible` dQ takes a kernel of its own.
    whole = BackwardConfig(*sizes, key_width, value_width, computes_dq=not spec.options.reproducible)
    takes_registers = reads_positions(spec.inputs) or spec.options.softcap is not None
    if key_width + value_width <= 128:
        # Wider heads gain nothing by ping-pong.
        return replace(whole, early_dp=True, ping_pong=not takes_registers)
    if key_width + value_width > 384 or takes_registers:
        key_width, value_width = max(key_width, 128), max(value_width, 128)
        return replace(whole, splits_keys=False, early_dp=True, key_width=key_width, value_width=value_width)
    # Tiles of 64 keys are bound by their additions to dQ. Scoring twice, at 128 keys, costs less.
    return whole if key_width + value_width <= 256 else replace(whole, computes_dv=False, early_dp=sizes[0] <= 192)
