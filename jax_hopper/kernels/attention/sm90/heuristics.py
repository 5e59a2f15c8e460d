"""Each call's config, as a pure function of the call. Tuned offline on an H100."""

import math
from collections.abc import Iterable
from dataclasses import replace

from triton import cdiv

from jax_hopper.kernels.attention import block_sparsity, distances, pack_gqa, splits
from jax_hopper.kernels.attention.sm90 import mod_vectors, schedule, vectors
from jax_hopper.kernels.attention.sm90.config import (
    MOST_SHARED_MEMORY,
    SHARED_MEMORY,
    BackwardConfig,
    DiagonalsConfig,
    ForwardConfig,
    TangentConfig,
    key_tile_width,
    tile_width,
)
from jax_hopper.kernels.attention.sm90.operands import packed_members
from jax_hopper.spec.attention.dq_accum import columns
from jax_hopper.spec.attention.params import (
    BackwardSpec,
    ForwardSpec,
    Spec,
    TangentSpec,
    axes_of,
    has_bias_rows,
    lengths,
)
from jax_hopper.spec.scalar.program import LOAD, Program
from jax_hopper.toolchain.target import Target

# Shared memory for barriers and metadata, and for the arguments that Triton passes to the worker warps through it.
_BACKWARD_OVERHEAD, _BYTES_FOR_AN_ARRAY = 1280, 48
ROOM_FOR_VECTORS = 16 * 1024
_MOST_SPLITS, _MOST_PACKED_QUERIES = 32, 384
# In steps of the forward kernel: starting a tile, listing blocks, launching combine, and its pass over a tile.
_TILE_COST, _LISTS_COST, _COMBINE_COST, _PASS_COST = 2, 6, 5, 0.03
_STEP_OF_THREE = 1.4  # Consumers, in steps of two.


def _is_narrow(key_width: int, value_width: int) -> bool:
    """Enough to leave registers and shared memory to spare."""
    return key_width <= 192 and value_width <= 128


def _has_light_scores(spec: Spec) -> bool:
    """A softcap, dropout and terms for each pair each take registers in proportion to a block."""
    return spec.options.softcap is None and spec.inputs.key_noise is None and not _has_terms_by_pair(spec)


def _has_terms_by_pair(spec: Spec) -> bool:
    return has_bias_rows(spec.inputs) or spec.options.score_mod is not None


def _has_light_mod(spec: Spec) -> bool:
    """Any `score_mod` reads only vectors, and few of them along the keys."""
    options = mod_vectors.by_distance(spec.options, spec.inputs)
    by_query, by_key = mod_vectors.chosen(options, spec.inputs, transposed=False)
    others = set(options.score_mod.operands if options.score_mod else ()) - by_query.keys()
    return len(others) <= 1 and others <= by_key.keys()


def _only_adds_by_distance(spec: Spec) -> bool:
    """The `score_mod` adds one vector by distance, and nothing else is applied to each pair."""
    mod, inputs = mod_vectors.by_distance(spec.options, spec.inputs).score_mod, spec.inputs
    if mod is None or not mod.is_additive or inputs.bias is not None or inputs.key_noise is not None:
        return False
    return [axes_of(name)[-1] for name in mod.operands] == [distances.AXIS]


def _may_be_sparse(spec: Spec) -> bool:
    """A comparison cuts the scores in two, but an intersection, an equality or a table may leave little."""
    mod = spec.options.mask_mod
    is_narrowed = mod and isinstance(mod.value, Program) and {x.op for x in mod.value.steps} & {"and", "eq", LOAD}
    return bool(is_narrowed) or spec.inputs.key_segments is not None or spec.inputs.mask is not None


def forward(spec: ForwardSpec, target: Target) -> ForwardConfig:
    inputs, (length, keys) = spec.inputs, lengths(spec.options, spec.inputs)
    widths = key_tile_width(inputs.query.shape[-1]), tile_width(inputs.value.shape[-1])
    is_invariant = spec.options.request.batch_invariant
    # A quarter of two wide blocks would be empty.
    is_ragged = 128 < keys <= 192 and not is_invariant
    has_light_mod = spec.options.score_mod is None if is_invariant else _has_light_mod(spec)
    has_registers = _is_narrow(*widths) and not has_bias_rows(inputs) and has_light_mod
    is_8_bit = inputs.key.itemsize == 1
    # The stages of wider 8-bit keys would leave no room for vectors.
    block_n = 128 if has_registers and not is_ragged and not (is_8_bit and widths[0] > 128) else 64
    light = {"query", "key", "value", "sinks", "scale", "key_start", "key_stop", "bias"}
    # A third consumer hides more of the exponentials, but has few registers and wider partial blocks. A fourth loses.
    takes_three = max(widths) <= 64 and inputs.given().keys() <= light and not _has_terms_by_pair(spec)
    is_long = schedule.typical_span(spec) > 1024

    def with_buffers(consumers: int) -> ForwardConfig:
        # Three stages would take a division in every step.
        buffers = (2, 4, 128), (2, 2, 128), (1, 2, 128), (1, 2, 64)
        candidates = (
            ForwardConfig(consumers, rows, *widths, q, kv, output, narrow_stages=kv // 2 * is_8_bit)
            for rows in (block_n, block_n // 2)
            for q, kv, output in buffers
        )
        config = next(x for x in candidates if x.shared_memory <= SHARED_MEMORY)
        # A step of few keys is over before TMA has refilled a single narrow stage.
        deeper = replace(config, narrow_stages=2 * is_8_bit)
        return deeper if deeper.shared_memory + ROOM_FOR_VECTORS <= SHARED_MEMORY else config

    counts = (2,) if not (takes_three and is_long) else (3,) if length > 1024 else (2, 3)
    return with_packing_and_splits(spec, target, map(with_buffers, counts))


def with_packing_and_splits[Config: ForwardConfig](
    spec: ForwardSpec, target: Target, tilings: Iterable[Config]
) -> Config:
    inputs, is_invariant = spec.inputs, spec.options.request.batch_invariant
    length = inputs.query.shape[-3]
    packings = (False, True) if length < _MOST_PACKED_QUERIES and pack_gqa.can_pack(spec) else (False,)
    if is_invariant and pack_gqa.has_sinks_by_head(inputs):
        # Packed heads get their sinks from the combine kernel, which rounds once more.
        packings = (pack_gqa.can_pack(spec) and pack_gqa.group_size(inputs) > 1,)
    candidates = (
        replace(tiles, packs_gqa=packs, splits=count)
        for tiles in tilings
        for packs in packings
        for count in range(1, 2 if is_invariant else _MOST_SPLITS + 1)
    )
    best = min(candidates, key=lambda config: _forward_cost(spec, target, config))
    is_streamed = best.splits > 1 and _forward_tiles(spec, best) == math.prod(inputs.batch) * inputs.key.shape[-2]
    return replace(best, reads_once=is_streamed)


def _forward_tiles(spec: ForwardSpec, config: ForwardConfig) -> int:
    (length, heads), group = spec.inputs.query.shape[-3:-1], pack_gqa.group_size(spec.inputs) if config.packs_gqa else 1
    return math.prod(spec.inputs.batch) * heads // group * cdiv(length * packed_members(group), config.block_m)


def _forward_cost(spec: ForwardSpec, target: Target, config: ForwardConfig) -> float:
    """Packing helps where tiles would be mostly empty, and splitting where they are too few to fill the GPU."""
    tiles, steps = _forward_tiles(spec, config), cdiv(max(schedule.typical_span(spec), 1), config.block_n)
    if config.splits > 1 and tiles >= 2 * target.multiprocessors:
        return math.inf
    waves = cdiv(tiles * config.splits, target.multiprocessors)
    cost = waves * (cdiv(steps, config.splits) + _TILE_COST) * (_STEP_OF_THREE if config.consumers == 3 else 1)
    if config.is_combined(pack_gqa.has_sinks_by_head(spec.inputs)):
        cost += _COMBINE_COST + _PASS_COST * tiles * config.splits * (1 + spec.with_remainder)
    has_window = spec.options.window_left is not None or spec.options.window_right is not None
    return cost + _LISTS_COST * (config.packs_gqa and has_window)


def tangent(spec: TangentSpec, _: Target) -> TangentConfig:
    sizes = spec.inputs.query.shape[-1], spec.inputs.value.shape[-1]
    is_plain = _has_light_scores(spec) and "bias" not in spec.tangents
    block_n = 128 if max(sizes) <= 64 and is_plain else 64
    candidates = (TangentConfig(*sizes, consumers, block_n, stages) for consumers, stages in ((2, 2), (1, 2), (1, 1)))
    config = next(candidate for candidate in candidates if candidate.shared_memory < SHARED_MEMORY)
    registers = (config.key_width + config.value_width) // 2 + block_n * (1 if is_plain else 2)
    return replace(config, holds_queries=registers <= 192)


def diagonals(spec: BackwardSpec) -> DiagonalsConfig:
    is_light = _has_light_mod(spec) and spec.inputs.bias is None and spec.inputs.key_noise is None
    by_query, by_key = vectors.names(spec.options, spec.inputs, transposed=False)
    names = " ".join(["offsets", "shifts", "deltas", *by_query]), " ".join(by_key)

    def fits(config: DiagonalsConfig) -> bool:
        words = map(vectors.words, names, (config.block_m, config.block_n))
        return config.shared_memory(*words) <= _room(spec)

    stages = [(128, 2)] * is_light + [(64, 4), (64, 2)]
    return next(filter(fits, (DiagonalsConfig(spec.inputs.query.shape[-1], *x) for x in stages)))


def _room(spec: BackwardSpec) -> int:
    arguments = _BYTES_FOR_AN_ARRAY * len(spec.inputs.given()) * max(len(spec.batch), 1)
    return MOST_SHARED_MEMORY - _BACKWARD_OVERHEAD - arguments


def packs_backward(spec: BackwardSpec, target: Target) -> bool:
    """The queries of a packed group cannot be split among CTAs."""
    tiles = math.prod(spec.batch) * spec.wanted["key"].shape[-2] * cdiv(spec.inputs.key.shape[-3], 128)
    return pack_gqa.pays(spec, target) and 2 * tiles >= target.multiprocessors


def backward(spec: BackwardSpec, target: Target) -> BackwardConfig:
    tiles, inputs = _backward_tiles(spec), spec.inputs
    takes_pairs = _gains_by_pairs(spec, target, tiles)
    stages = [(2, 4, 2), (2, 3, 2), (2, 2, 1), (1, 3, 1), (1, 2, 1)]
    if not tiles.splits_keys:
        # P and dS both pass through a stage of dS.
        stages[2:2] = (1, 3, 2), (1, 2, 2)
    elif takes_pairs:
        # A stage of dS is held while it is copied to the partner.
        stages.insert(2, (1, 2, 2))
    elif block_sparsity.is_traced(spec.options, inputs):
        # The producer takes longer over a step.
        stages.insert(2, (1, 3, 2))
    candidates = (
        replace(tiles, ctas=ctas, kv_stages=kv, q_stages=q, ds_stages=ds)
        for ctas in ((2, 1) if takes_pairs else (1,))
        for kv, q, ds in stages
    )
    by_query, by_key = vectors.names(spec.options, inputs, transposed=True)
    words = vectors.words(" ".join([*vectors.statistics_names(inputs, tiles), *by_query]), tiles.block_m)
    words += vectors.words(" ".join(by_key), tiles.block_n)
    config = next(candidate for candidate in candidates if candidate.shared_memory(words) <= _room(spec))
    tiles_per_head = math.prod(spec.batch) * cdiv(inputs.key.shape[-3], config.block_n)
    head_splits = max(schedule.causal_head_splits(spec, config), splits.head_splits(spec, target, tiles_per_head))
    return replace(config, head_splits=head_splits)


def _backward_tiles(spec: BackwardSpec) -> BackwardConfig:
    query, _, value = spec.inputs[:3]
    config = BackwardConfig(query.shape[-1], value.shape[-1], orders_dq=spec.options.reproducible)
    widths, is_by_pair = config.key_width + config.value_width, _has_terms_by_pair(spec)
    if widths <= 128:
        return replace(
            config,
            early_dp=True,
            early_offsets=not is_by_pair,
            ping_pong=not is_by_pair,
            holds_keys=not is_by_pair,
            holds_values=_has_light_scores(spec) and spec.inputs.bias is None,
        )
    # A softcap leaves no registers for early offsets, and packed documents were timed slower with them.
    is_light = (not is_by_pair or _only_adds_by_distance(spec)) and spec.options.softcap is None
    config = replace(config, early_offsets=is_light and spec.inputs.key_segments is None)
    if config.key_width > 128:
        has_room = _is_narrow(config.key_width, config.value_width) and _has_light_scores(spec)
        return replace(config, splits_keys=False, holds_keys=has_room, holds_values=has_room)
    return replace(config, splits_keys=widths <= 256 and not has_bias_rows(spec.inputs))


def _gains_by_pairs(spec: BackwardSpec, target: Target, tiles: BackwardConfig) -> bool:
    """A pair halves the additions to dQ, but its partial blocks are twice as wide, and its CTAs wait for each other."""
    keys, span = spec.inputs.key.shape[-3], schedule.typical_span(spec)
    can_share = tiles.key_width >= 128 and columns(tiles.key_size) % 64 == 0 and target.multiprocessors > 1
    leaves_one_idle = -keys % (2 * tiles.block_n) >= tiles.block_n and keys < 16 * tiles.block_n
    if not can_share or leaves_one_idle:
        return False
    if not tiles.splits_keys:
        # Tiles of 64 keys are bound by those additions.
        return span >= 256
    return span >= 1024 and not _may_be_sparse(spec)
