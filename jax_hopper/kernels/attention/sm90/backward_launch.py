"""The launches that give the gradients of query, key and value."""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.attention import block_mask, padding, preprocess, results, score, splits
from jax_hopper.kernels.attention.sm90 import dq_accum, heuristics, operands, schedule
from jax_hopper.kernels.attention.sm90.backward import hopper_attention_backward
from jax_hopper.kernels.sm90.fragments import ROWS
from jax_hopper.spec.attention.params import DQ_ACCUM, Cotangents, Inputs, Options, Saved, Wanted
from jax_hopper.toolchain import assembler
from jax_hopper.toolchain.launch import TensorDescriptor, launch
from jax_hopper.toolchain.target import Target

# As many as a multiprocessor holds at once.
_POSTPROCESS_WARPS = 32


class Passes:
    def __init__(
        self, target: Target, options: Options, inputs: Inputs, wanted: Wanted, earlier: jax.Array | None
    ) -> None:
        self.target, self.options, self.inputs, self.wanted = target, options, inputs, wanted
        self.earlier, self.batch = earlier, wanted["query"].shape[:-3]
        (self.length, self.heads, self.size), (keys, _, value_size) = inputs.query.shape[-3:], inputs.value.shape[-3:]
        self.score_fn = score.function_of(options, inputs, self.batch)
        is_rich = any(part is not None for part in (self.score_fn.softcap, self.score_fn.bias, self.score_fn.dropout))
        first, *others = heuristics.backward((self.size, value_size), is_rich, not options.reproducible)
        self.mask = block_mask.for_tiles(target, options, inputs, self.batch, (first.block_m, first.block_n), True)
        self.count = cdiv(keys, first.block_n)
        head_bytes = self.length * first.bytes_per_query
        parts = schedule.backward_head_splits(self.mask, self.heads // wanted["key"].shape[-2], head_bytes)
        self.partial = splits.KeyValueSplits(target, self.heads, math.prod(self.batch) * self.count, wanted, parts)
        self.batch_heads = math.prod(self.batch) * self.partial.heads
        self.swizzles = schedule.backward_swizzles(target, self.count, self.heads // self.partial.heads, head_bytes)
        # The length of a list's tiles is not known, and a ring's accumulator is neither zeroed nor converted here.
        may_fuse_dq = self.mask.lists is None and earlier is None and DQ_ACCUM not in wanted
        # The self-test of a suspect assembler's work is too small to fuse dQ, and so would miss that cubin.
        may_fuse_dq &= not assembler.suited_to(target).is_suspect
        waves = self.batch_heads * self.count / target.multiprocessors
        fuses_dq = may_fuse_dq and first.gains_by_fusing_dq(schedule.typical_span(options, inputs), waves)
        self.configs = (replace(first, fuses_dq=fuses_dq), *others)

    def run_preprocess(self, saved: Saved, cotangents: Cotangents) -> preprocess.Preprocessed:
        first, columns = self.configs[0], dq_accum.columns(self.size)
        needs_zeros = first.computes_dq and not first.fuses_dq and self.earlier is None
        words = dq_accum.control_words(self.batch_heads * first.fuses_dq)
        preprocessed = preprocess.preprocess(self.target, saved, cotangents, self.batch, columns * needs_zeros, words)
        return preprocessed if self.earlier is None else preprocessed._replace(zeros=self.earlier.reshape(-1, columns))

    def gradients(self, preprocessed: preprocess.Preprocessed, output_grad: jax.Array) -> dict[str, jax.Array]:
        layout = self._layout(preprocessed.statistics.padded_length)
        run = functools.partial(
            launch, hopper_attention_backward, self.target, **self._reads(preprocessed, output_grad)
        )
        written: dict[str, jax.Array] = {}
        for config in self.configs:
            control = written["schedule"].at[0].set(0) if written else preprocessed.control
            outputs = self._outputs(config, layout)
            updated = {"accum": preprocessed.zeros} if config.computes_dq and not config.fuses_dq else {}
            passed: dict[str, Any] = {name: updated.get(name) for name, like in outputs.items() if like is None}
            written |= run(
                ctas=min(self.batch_heads * self.count, self.target.multiprocessors),
                schedule=schedule.schedule(control, self.batch_heads, self.count, *self.swizzles, self.mask),
                layout=layout,
                **passed,
                outputs={name: like for name, like in outputs.items() if like is not None},
                updates=("schedule", *updated),
                is_self_tested=True,
                CONFIG=config,
            )
        computed = self.partial.summed(written)
        if DQ_ACCUM in self.wanted:
            computed[DQ_ACCUM] = written["accum"].reshape(self.wanted[DQ_ACCUM].shape)
        elif self.configs[0].computes_dq:
            computed["query"] = self._postprocess(written, layout)
        return computed

    def _layout(self, padded_length: int) -> dq_accum.DqLayout:
        per_head = padded_length // ROWS.value
        per_batch_head = per_head * self.heads // self.partial.heads
        scale = 1.0 if self.options.fixed_scale is None else self.options.fixed_scale
        blocks = self.batch_heads * per_batch_head
        return dq_accum.DqLayout(
            self.length, self.heads, blocks, per_head, per_batch_head, scale, gl.constexpr(self.size)
        )

    def _reads(self, preprocessed: preprocess.Preprocessed, output_grad: jax.Array) -> dict[str, Any]:
        config, inputs, flat = self.configs[0], self.inputs, gl.NVMMASharedLayout(0, 32, rank=1)
        described = {
            name: TensorDescriptor.from_array(getattr(preprocessed.statistics, name), [config.block_m], flat)
            for name in ("offsets", "shifts", "deltas")
        }

        def by_query(array: jax.Array, width: int, live: jax.Array | None = None) -> operands.TmaOperand:
            return operands.tma_operand(array, self.batch, self.heads, (config.block_m, width), live)

        def by_key(array: jax.Array, width: int, live: jax.Array | None = None) -> operands.TmaOperand:
            return operands.tma_operand(array, self.batch, self.partial.heads, (config.block_n, width), live)

        return {
            "query": by_query(inputs.query, config.key_width, padding.live_queries(self.target, self.options, inputs)),
            "key": by_key(inputs.key, config.key_width, padding.live_keys(self.target, self.options, inputs)),
            "value": by_key(inputs.value, config.value_width),
            "output_grad": by_query(output_grad, config.value_width),
            "statistics": preprocessed.statistics._replace(**described),
            "mask": self.mask,
            "score_fn": self.score_fn,
            "heads": self.partial.heads,
        }

    def _outputs(self, config: heuristics.BackwardConfig, layout: dq_accum.DqLayout) -> dict[str, Any]:
        """None for each that this pass does not allocate."""
        by_key = self.partial.types()
        accum = jax.ShapeDtypeStruct((layout.blocks * ROWS.value, dq_accum.columns(self.size)), jnp.float32)
        return {
            "accum": accum if config.fuses_dq else None,
            "query_grad": results.query_grad_type(self.inputs, self.wanted) if config.fuses_dq else None,
            "key_grad": by_key["key_grad"] if config.computes_dk else None,
            "value_grad": by_key["value_grad"] if config.computes_dv else None,
        }

    def _postprocess(self, written: dict[str, jax.Array], layout: dq_accum.DqLayout) -> jax.Array:
        begun: dict[str, Any] = {"query_grad": written["query_grad"]} if "query_grad" in written else {}
        return launch(
            dq_accum.hopper_attention_backward_postprocess,
            self.target,
            ctas=min(dq_accum.STRIPS.value * layout.blocks, _POSTPROCESS_WARPS * self.target.multiprocessors),
            accum=written["accum"],
            control=written["schedule"],
            layout=layout,
            **begun,
            outputs={} if begun else {"query_grad": results.query_grad_type(self.inputs, self.wanted)},
            updates=tuple(begun),
            warps=1,
        )["query_grad"]
