"""The launches that give the gradients of query, key and value."""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.attention import padding, results, scoring, sharing, statistics, visibility
from jax_hopper.kernels.attention.hopper import operands, order, query_sums, tiles
from jax_hopper.kernels.attention.hopper.backward import hopper_attention_backward
from jax_hopper.kernels.attention.problem import RUNNING_SUMS, Cotangents, Inputs, Options, Saved, Wanted
from jax_hopper.kernels.hopper.fragments import ROWS
from jax_hopper.toolchain import assembler
from jax_hopper.toolchain.launch import TensorDescriptor, launch
from jax_hopper.toolchain.target import Target

# As many as a multiprocessor holds at once.
_FINISHING_WARPS = 32


class Passes:
    def __init__(
        self, target: Target, options: Options, inputs: Inputs, wanted: Wanted, running_sums: jax.Array | None
    ) -> None:
        self.target, self.options, self.inputs, self.wanted = target, options, inputs, wanted
        self.running_sums, self.batch = running_sums, wanted["query"].shape[:-3]
        (self.length, self.heads, self.size), (keys, _, value_size) = inputs.query.shape[-3:], inputs.value.shape[-3:]
        self.rule = scoring.describe(options, inputs, self.batch)
        is_rich = any(part is not None for part in (self.rule.softcap, self.rule.bias, self.rule.dropout))
        first, *others = tiles.backward((self.size, value_size), is_rich, not options.reproducible)
        self.view = visibility.describe(target, options, inputs, self.batch, (first.queries, first.keys), True)
        self.count = cdiv(keys, first.keys)
        head_bytes = self.length * first.bytes_per_query
        parts = order.backward_parts(self.view, self.heads // wanted["key"].shape[-2], head_bytes)
        self.partial = sharing.KeyGradients(target, self.heads, math.prod(self.batch) * self.count, wanted, parts)
        self.problems = math.prod(self.batch) * self.partial.heads
        self.cohorts = order.backward_cohorts(target, self.count, self.heads // self.partial.heads, head_bytes)
        # The length of a list's tiles is not known, and running sums are neither cleared nor rounded here.
        may_have_chores = self.view.lists is None and running_sums is None and RUNNING_SUMS not in wanted
        # The self-test of a suspect assembler's work is too small to have chores, and so would miss that cubin.
        may_have_chores &= not assembler.suited_to(target).is_suspect
        waves = self.problems * self.count / target.multiprocessors
        has_chores = may_have_chores and first.gains_by_chores(order.typical_span(options, inputs), waves)
        self.shapes = (replace(first, has_chores=has_chores), *others)

    def prepare(self, saved: Saved, cotangents: Cotangents) -> statistics.Prepared:
        first, columns = self.shapes[0], query_sums.columns(self.size)
        needs_zeros = first.makes_query and not first.has_chores and self.running_sums is None
        words = query_sums.control_words(self.problems * first.has_chores)
        prepared = statistics.prepare(self.target, saved, cotangents, self.batch, columns * needs_zeros, words)
        return (
            prepared if self.running_sums is None else prepared._replace(zeros=self.running_sums.reshape(-1, columns))
        )

    def gradients(self, prepared: statistics.Prepared, output_grad: jax.Array) -> dict[str, jax.Array]:
        queries = self._queries(prepared.statistics.padded_length)
        run = functools.partial(launch, hopper_attention_backward, self.target, **self._reads(prepared, output_grad))
        written: dict[str, jax.Array] = {}
        for shape in self.shapes:
            control = written["schedule"].at[0].set(0) if written else prepared.control
            outputs = self._outputs(shape, queries)
            updated = {"sums": prepared.zeros} if shape.makes_query and not shape.has_chores else {}
            passed: dict[str, Any] = {name: updated.get(name) for name, like in outputs.items() if like is None}
            written |= run(
                blocks=min(self.problems * self.count, self.target.multiprocessors),
                schedule=order.schedule(control, self.problems, self.count, *self.cohorts, self.view),
                queries=queries,
                **passed,
                outputs={name: like for name, like in outputs.items() if like is not None},
                updates=("schedule", *updated),
                is_self_tested=True,
                TILES=shape,
            )
        computed = self.partial.summed(written)
        if RUNNING_SUMS in self.wanted:
            computed[RUNNING_SUMS] = written["sums"].reshape(self.wanted[RUNNING_SUMS].shape)
        elif self.shapes[0].makes_query:
            computed["query"] = self._finish(written, queries)
        return computed

    def _queries(self, padded_length: int) -> query_sums.Queries:
        per_head = padded_length // ROWS.value
        per_problem = per_head * self.heads // self.partial.heads
        scale = 1.0 if self.options.fixed_scale is None else self.options.fixed_scale
        blocks = self.problems * per_problem
        return query_sums.Queries(
            self.length, self.heads, blocks, per_head, per_problem, scale, gl.constexpr(self.size)
        )

    def _reads(self, prepared: statistics.Prepared, output_grad: jax.Array) -> dict[str, Any]:
        shape, inputs, flat = self.shapes[0], self.inputs, gl.NVMMASharedLayout(0, 32, rank=1)
        described = {
            name: TensorDescriptor.from_array(getattr(prepared.statistics, name), [shape.queries], flat)
            for name in ("offsets", "shifts", "deltas")
        }

        def by_query(array: jax.Array, width: int, live: jax.Array | None = None) -> operands.Operand:
            return operands.describe(array, self.batch, self.heads, (shape.queries, width), live)

        def by_key(array: jax.Array, width: int, live: jax.Array | None = None) -> operands.Operand:
            return operands.describe(array, self.batch, self.partial.heads, (shape.keys, width), live)

        return {
            "query": by_query(inputs.query, shape.key_width, padding.live_queries(self.target, self.options, inputs)),
            "key": by_key(inputs.key, shape.key_width, padding.live_keys(self.target, self.options, inputs)),
            "value": by_key(inputs.value, shape.value_width),
            "output_grad": by_query(output_grad, shape.value_width),
            "statistics": prepared.statistics._replace(**described),
            "view": self.view,
            "rule": self.rule,
            "heads": self.partial.heads,
        }

    def _outputs(self, shape: tiles.Backward, queries: query_sums.Queries) -> dict[str, Any]:
        """None for each that this pass does not allocate."""
        by_key = self.partial.types()
        sums = jax.ShapeDtypeStruct((queries.blocks * ROWS.value, query_sums.columns(self.size)), jnp.float32)
        return {
            "sums": sums if shape.has_chores else None,
            "query_grad": results.query_grad_type(self.inputs, self.wanted) if shape.has_chores else None,
            "key_grad": by_key["key_grad"] if shape.makes_key else None,
            "value_grad": by_key["value_grad"] if shape.makes_value else None,
        }

    def _finish(self, written: dict[str, jax.Array], queries: query_sums.Queries) -> jax.Array:
        begun: dict[str, Any] = {"query_grad": written["query_grad"]} if "query_grad" in written else {}
        return launch(
            query_sums.hopper_attention_backward_finish,
            self.target,
            blocks=min(query_sums.STRIPS.value * queries.blocks, _FINISHING_WARPS * self.target.multiprocessors),
            sums=written["sums"],
            control=written["schedule"],
            queries=queries,
            **begun,
            outputs={} if begun else {"query_grad": results.query_grad_type(self.inputs, self.wanted)},
            updates=tuple(begun),
            warps=1,
        )["query_grad"]
