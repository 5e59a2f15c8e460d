"""How the kernels are launched."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from triton import cdiv
from triton.language import constexpr

from jax_hopper.kernels.attention import (
    block_lists,
    block_mask,
    block_sparsity,
    distances,
    padding,
    pointers,
    results,
    score,
    splits,
    tiling,
)
from jax_hopper.kernels.attention.gradients import fixed_point, kernels, operand_kernels
from jax_hopper.kernels.attention.preprocess import Statistics
from jax_hopper.kernels.attention.summaries import Summary
from jax_hopper.spec.attention import delta_error
from jax_hopper.spec.attention.params import BackwardSpec, Derivative, Wanted, axes_of, has_remainder
from jax_hopper.spec.scalar.program import CONSTANT, Program, Step
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.target import Target

_ONE = Program((Step(CONSTANT, (), "float32", np.float32(1).tobytes()),))


@dataclass(frozen=True)
class GradientsConfig:
    dq: tiling.TileConfig
    dkdv: tiling.TileConfig
    dbias: tiling.TileConfig


def choose(spec: BackwardSpec, target: Target) -> GradientsConfig:
    return GradientsConfig(*(tiling.choose(kernel, spec, target) for kernel in ("dq", "dkdv", "dbias")))


class Gradients:
    def __init__(
        self, spec: BackwardSpec, target: Target, config: GradientsConfig, summary: Summary, statistics: Statistics
    ) -> None:
        self.spec, self.target, self.config, self.masking = spec, target, config, (summary, spec.options, spec.inputs)
        self.batch_heads = (*spec.batch, spec.inputs.query.shape[-2])
        queries, keys = padding.live_queries(*self.masking), padding.live_keys(*self.masking)
        operands = (
            *pointers.qkv(spec.options, spec.inputs, spec.batch, (queries, keys, keys)),
            pointers.operand_of(spec.cotangents.output_grad, spec.inputs.query, spec.batch, queries),
        )
        query, key, value, output_grad = (pointers.split(spec, x) for x in operands)
        self.logit_sizes: jax.Array | None = None  # A bound on each query's sum of absolute gradients, once known.
        self.params = kernels.BackwardParams(
            *(query, key, value, output_grad),
            statistics,
            block_mask.elementwise(*self.masking, spec.batch),
            score.function_of(spec.options, spec.inputs, spec.batch),
            constexpr(pointers.precision(spec)),
        )

    def in_parts(self, most_width: int) -> "Gradients":
        """As `pointers.in_parts`."""
        narrow = copy.copy(self)
        narrow.params = pointers.in_parts(self.params, most_width)
        return narrow

    def of_query(self) -> dict[str, jax.Array]:
        """With the sums for `delta_error`, where the call needs them."""
        parts, sums = pointers.parts(self.params.query), delta_error.types(self.spec.inputs, self.spec.batch, False)
        unwritten: dict[str, Any] = {} if sums else dict.fromkeys((delta_error.LOGIT_GRADS, delta_error.QUERY_SLOPES))
        outputs, ctas = {"query_grad": self.spec.wanted["query"], **sums}, math.prod(self.batch_heads) * parts
        written = self._launch(kernels.portable_attention_query_grad, False, ctas, outputs, PARTS=parts, **unwritten)
        return {"query": written.pop("query_grad"), **written}

    def of_keys(self) -> dict[str, jax.Array]:
        """And of values."""
        parts = max(pointers.parts(self.params.key), pointers.parts(self.params.value))
        ctas, tiles = math.prod(self.spec.batch) * parts, cdiv(self.params.key.length, self.config.dkdv.block_n)
        count = splits.head_splits(self.spec, self.target, ctas * tiles)
        heads = count * self.spec.wanted["key"].shape[-2]
        turns = splits.query_splits(self.spec, self.target, ctas * tiles * heads, self.config.dkdv.block_m)
        kernel, types = kernels.portable_attention_key_value_grads, splits.key_grad_types(self.spec, count * turns)
        written = self._launch(kernel, True, ctas * heads * turns, types, sizes=(heads, turns), PARTS=parts)
        return splits.summed(written, count * turns)

    def of_options(self) -> dict[str, jax.Array]:
        """Those of the bias, of a traced scale and of the operands of a `score_mod`, if they are wanted."""
        computed = {"bias": self._of_bias()} if "bias" in self.spec.wanted else {}
        if "scale" in self.spec.wanted:
            # dQ times Q would give it too, but would be mostly rounding under a sharp softmax.
            names = ("terms", delta_error.LOGIT_GRADS, delta_error.SCALE_SLOPES)
            computed |= self._row_sums(kernels.portable_attention_scale_grad, False, names)
            computed["scale"] = computed.pop("terms").sum((-2, -1))
        elif delta_error.LOGIT_GRADS in self.spec.wanted and has_remainder(self.spec.inputs):
            computed[delta_error.LOGIT_GRADS] = self._term_sums(False, _ONE)["terms"]
        derivatives = {name: x for name, x in self.spec.options.operand_derivatives.items() if name in self.spec.wanted}
        if not derivatives:
            return computed
        exact = self._without_delta_error()
        return computed | {name: exact._of_operand(name, x) for name, x in derivatives.items()}

    def _without_delta_error(self) -> "Gradients":
        """An entry that whole rows read has little gradient, but would gather every row's error.

        The caller of a part of a softmax takes that error out, and in float32 it is too small to matter.
        """
        if self.spec.options.is_part or not has_remainder(self.spec.inputs):
            return self
        sums, exact = self._term_sums(False, _ONE if self.spec.options.score_mod else None), copy.copy(self)
        statistics, errors = results.with_exact_deltas(self.spec, self.params.statistics, sums["terms"])
        exact.params, exact.logit_sizes = self.params._replace(statistics=statistics), sums["sizes"] + jnp.abs(errors)
        return exact

    def _launch(self, kernel: Any, by_key: bool, ctas: int, outputs: Wanted, **arguments: Any) -> dict[str, jax.Array]:
        """So many CTAs for each tile of queries, or of keys."""
        config = self.config.dkdv if by_key else self.config.dq
        mask = block_mask.for_tiles(self.target, *self.masking, self.spec.batch, config.tile, transposed=by_key)
        arguments |= {"params": self.params._replace(mask=mask), **config.launch_arguments()}
        ctas *= cdiv(mask.rows, config.tile[by_key])
        return launch.launch(kernel, self.target, ctas=ctas, outputs=outputs, **arguments)

    def _row_sums(self, kernel: Any, by_key: bool, names: tuple[str, ...], **arguments: Any) -> dict[str, jax.Array]:
        length = self.params.key.length if by_key else self.params.query.length
        outputs = dict.fromkeys(names, jax.ShapeDtypeStruct((*self.batch_heads, length), jnp.float32))
        return self._launch(kernel, by_key, math.prod(self.batch_heads), outputs, **arguments)

    def _term_sums(self, by_key: bool, slope: Program | None) -> dict[str, jax.Array]:
        return self._row_sums(operand_kernels.portable_attention_operand_sums, by_key, ("terms", "sizes"), SLOPE=slope)

    def _of_operand(self, name: str, derivative: Derivative) -> jax.Array:
        (slope, entry), mod = derivative, self.spec.options.score_mod
        if entry is None or mod is None:
            return self._term_sums("keys" in axes_of(name), slope)["terms"]
        if (sums := self.logit_sizes) is None or not slope.is_constant(1):
            sums = self._term_sums(False, slope)["sizes"]
        shape = self.spec.wanted[name].shape
        bounds = fixed_point.bounds_of(sums, shape)
        written = self._launch(
            operand_kernels.portable_attention_table_grad,
            False,
            math.prod(self.batch_heads),
            {},
            **fixed_point.table_arguments(bounds, shape, self.spec.batch),
            SLOPE=slope,
            ENTRY=entry,
            BY_DISTANCE=distances.is_by_distance(entry, mod, self.spec.inputs),
        )
        return fixed_point.as_floats(written["totals"], bounds)

    def _of_bias(self) -> jax.Array:
        wanted, config, batch_heads = self.spec.wanted["bias"], self.config.dbias, self.batch_heads
        if 1 in wanted.shape[-2:]:
            by_key = wanted.shape[-1] > 1
            sums = (self if by_key else self._without_delta_error())._term_sums(by_key, None)["terms"]
            return jnp.expand_dims(sums, -2 if by_key else -1)
        kinds = block_sparsity.classify(*self.masking, config.tile)
        grid, matrices = kinds.shape[-2:], math.prod(wanted.shape[:-2])
        summed = [axis for axis, size in enumerate(batch_heads) if wanted.shape[axis] != size]
        count = splits.fewest(self.target, matrices * math.prod(grid), math.prod(batch_heads) // matrices)

        def by_tile(array: jax.Array) -> jax.Array:
            """[split, matrix, query tile, key tile, place in the list]"""
            array = jnp.moveaxis(jnp.broadcast_to(array, batch_heads + grid), summed, range(-len(summed), 0))
            return jnp.moveaxis(array.reshape(matrices, *grid, count, -1), 3, 0)

        ids = jnp.arange(math.prod(batch_heads), dtype=jnp.int32).reshape(*batch_heads, 1, 1)
        ids = by_tile(ids).reshape(count * matrices * math.prod(grid), -1)
        entries, counts = block_lists.of(self.target, by_tile(kinds).reshape(ids.shape))
        entries = entries[: len(ids), : ids.shape[1]]
        lists = 2 * jnp.take_along_axis(ids, entries >> 1, 1, mode="promise_in_bounds") + (entries & 1)
        dtype = wanted.dtype if count == 1 and wanted.dtype in pointers.DTYPES else jnp.float32
        unpadded = {name: getattr(self.params, name)._replace(live=None) for name in kernels.OPERANDS}
        partial = launch.launch(
            kernels.portable_attention_bias_grad,
            self.target,
            ctas=len(lists),
            params=self.params._replace(**unpadded),
            lists=lists,
            counts=counts,
            list_length=lists.shape[-1],
            outputs={"bias_grad": jax.ShapeDtypeStruct((count, *wanted.shape), dtype)},
            **config.launch_arguments(),
        )["bias_grad"]
        return partial.sum(0) if count > 1 else partial[0]
