"""What the portable kernels take, and how they are launched."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.attention import (
    blocks,
    dense_mask,
    padding,
    pages,
    results,
    scoring,
    sharing,
    statistics,
    surplus,
    visibility,
)
from jax_hopper.kernels.attention.portable import backward as kernels
from jax_hopper.kernels.attention.portable import operands, tiles
from jax_hopper.kernels.attention.portable.forward import portable_attention_forward
from jax_hopper.kernels.attention.problem import Cotangents, Inputs, Options, Outputs, Saved, Wanted
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.target import Target

_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)


def why_not_for(target: Target, options: Options, types: Mapping[str, Any]) -> str | None:
    if (dtype := types["query"].dtype) not in _DTYPES:
        return f"takes bfloat16, float16 and float32, got {dtype}"
    if options.precision not in operands.PRECISIONS:
        return f"takes a precision of default, high or highest, got {options.precision}"
    if jnp.float8_e4m3fn in (types["key"].dtype, types["value"].dtype) and not target.has(Feature.FLOAT8):
        return f"cannot read float8_e4m3fn on {target.name}"
    return None


def _settings(
    kernel: tiles.Kernel, target: Target, options: Options, inputs: Inputs
) -> tuple[tuple[int, int], dict[str, Any]]:
    """The tile, as queries by keys, and the arguments of `launch` that follow from it."""
    precision, (_, key, value) = (
        operands.precision(options, inputs),
        operands.describe_all(options, inputs, inputs.batch),
    )
    shape = tiles.choose(kernel, target, (key.width.value, value.width.value), precision)
    queries, keys = (shape.visited, shape.own) if kernel == "key_value" else (shape.own, shape.visited)
    constants = {"QUERIES": queries, "KEYS": keys, "PRECISION": precision}
    return (queries, keys), {"warps": shape.warps, "stages": shape.stages, **constants}


def forward(target: Target, options: Options, inputs: Inputs, with_remainder: bool) -> Outputs:
    inputs = dense_mask.with_mask_checked(target, inputs)
    batch, (length, heads, _) = inputs.batch, inputs.query.shape[-3:]
    tile, settings = _settings("remainder" if with_remainder else "forward", target, options, inputs)
    if inputs.page_table is not None:
        inputs = inputs._replace(page_table=pages.live_table(options, inputs))
    # A NaN in a hidden query or key is masked with its score. Only values need their padding cleared.
    query, key, value = operands.describe_all(
        options, inputs, batch, (None, None, padding.live_keys(target, options, inputs))
    )
    per_query = jax.ShapeDtypeStruct((*batch, heads, length), jnp.float32)
    output = jax.ShapeDtypeStruct((*batch, length, heads, inputs.value.shape[-1]), inputs.query.dtype)
    types, unwritten = results.output_types(output, with_remainder)
    saved = launch.launch(
        portable_attention_forward,
        target,
        blocks=math.prod(batch) * heads * cdiv(length, tile[0]) * operands.parts(value),
        PARTS=operands.parts(value),
        query=query,
        key=key,
        value=value,
        view=visibility.describe(target, options, inputs, batch, tile, transposed=False),
        rule=scoring.describe(options, inputs, batch),
        outputs={"log_sums": per_query, "shifts": per_query, **types},
        **unwritten,
        **settings,
    )
    return results.outputs(options, inputs, Saved(**saved))


def backward(
    target: Target, options: Options, inputs: Inputs, saved: Saved, cotangents: Cotangents, wanted: Wanted
) -> dict[str, jax.Array]:
    prepared = statistics.prepare(target, saved, cotangents, wanted["query"].shape[:-3]).statistics
    passes = Passes(target, options, inputs, cotangents, prepared, wanted)
    computed = {**passes.query_grad(), **passes.key_value_grads(), **passes.option_grads()}
    return results.gradients(options, inputs, cotangents, prepared, wanted, computed)


class Passes:
    """The backward kernels of one call. The Hopper implementation borrows those that it has no counterpart of."""

    def __init__(
        self,
        target: Target,
        options: Options,
        inputs: Inputs,
        cotangents: Cotangents,
        prepared: statistics.Statistics,
        wanted: Wanted,
    ) -> None:
        self.target, self.options, self.inputs, self.wanted = target, options, inputs, wanted
        self.batch = wanted["query"].shape[:-3]
        self.heads = inputs.query.shape[-2]
        queries, keys = padding.live_queries(*self.problem), padding.live_keys(*self.problem)
        self.call = kernels.Call(
            *operands.describe_all(options, inputs, self.batch, (queries, keys, keys)),
            operands.describe(cotangents.output, inputs.query, self.batch, queries),
            prepared,
            visibility.restrictions(target, options, inputs, self.batch),
            scoring.describe(options, inputs, self.batch),
        )

    @property
    def problem(self) -> tuple[Target, Options, Inputs]:
        return self.target, self.options, self.inputs

    def query_grad(self) -> dict[str, jax.Array]:
        """With the sums for its surplus, where the call needs them."""
        parts, sums = operands.parts(self.call.query), surplus.types(self.inputs, self.batch, of_scale=False)
        unwritten: dict[str, Any] = {} if sums else dict.fromkeys((surplus.LOGIT_GRADS, surplus.QUERY_SLOPES))
        outputs = {"query_grad": results.query_grad_type(self.inputs, self.wanted), **sums}
        written = self._for_tiles(
            kernels.portable_attention_query_grad, outputs, False, parts, PARTS=parts, **unwritten
        )
        return {"query": written.pop("query_grad"), **written}

    def option_grads(self) -> dict[str, jax.Array]:
        """Those of the bias and of a traced scale, if they are wanted."""
        computed = {"bias": self.bias_grad()} if "bias" in self.wanted else {}
        if "scale" in self.wanted:
            per_query = jax.ShapeDtypeStruct((*self.batch, self.heads, self.call.query.length), jnp.float32)
            outputs = dict.fromkeys(("terms", surplus.LOGIT_GRADS, surplus.SCALE_SLOPES), per_query)
            computed |= self._for_tiles(kernels.portable_attention_scale_grad, outputs, False)
            computed["scale"] = computed.pop("terms").sum((-2, -1))
        return computed

    def _for_tiles(
        self, kernel: Any, outputs: Wanted, of_keys: bool, blocks_per_tile: int = 1, **arguments: Any
    ) -> dict[str, jax.Array]:
        """Launches blocks for each query head's tiles of queries, or of keys."""
        tile, settings = _settings("key_value" if of_keys else "query", *self.problem)
        view = visibility.describe(*self.problem, self.batch, tile, transposed=of_keys)
        return launch.launch(
            kernel,
            self.target,
            blocks=math.prod(self.batch) * self.heads * cdiv(view.rows, tile[of_keys]) * blocks_per_tile,
            call=self.call._replace(view=view),
            outputs=outputs,
            **arguments,
            **settings,
        )

    def key_value_grads(self) -> dict[str, jax.Array]:
        tile, settings = _settings("key_value", *self.problem)
        parts = max(operands.parts(self.call.key), operands.parts(self.call.value))
        per_head = math.prod(self.batch) * cdiv(self.call.key.length, tile[1]) * parts
        partial = sharing.KeyGradients(self.target, self.heads, per_head, self.wanted)
        grads = launch.launch(
            kernels.portable_attention_key_value_grads,
            self.target,
            blocks=per_head * partial.heads,
            call=self.call._replace(view=visibility.describe(*self.problem, self.batch, tile, transposed=True)),
            heads=partial.heads,
            PARTS=parts,
            outputs=partial.types(),
            **settings,
        )
        return partial.summed(grads)

    def bias_grad(self) -> jax.Array:
        queries, keys = self.wanted["bias"].shape[-2:]
        if queries > 1 and keys > 1:
            return self._bias_grad_by_tile()
        length = self.call.key.length if keys > 1 else self.call.query.length
        outputs = {"logit_grads": jax.ShapeDtypeStruct((*self.batch, self.heads, length), jnp.float32)}
        sums = self._for_tiles(kernels.portable_attention_bias_sums, outputs, keys > 1)["logit_grads"]
        return jnp.expand_dims(sums, -2 if keys > 1 else -1)

    def _bias_grad_by_tile(self) -> jax.Array:
        tile, settings = _settings("bias", *self.problem)
        wanted, problems = self.wanted["bias"], (*self.batch, self.heads)
        summaries = blocks.classify(*self.problem, tile)
        grid = summaries.shape[-2:]
        summed = [axis for axis, size in enumerate(problems) if wanted.shape[axis] != size]
        matrices = math.prod(wanted.shape[:-2])
        parts = sharing.parts(self.target, matrices * math.prod(grid), math.prod(problems) // matrices)

        def by_tile(array: jax.Array) -> jax.Array:
            """[part, matrix, query tile, key tile, place in the list]"""
            array = jnp.moveaxis(jnp.broadcast_to(array, problems + grid), summed, range(-len(summed), 0))
            return jnp.moveaxis(array.reshape(matrices, *grid, parts, -1), 3, 0)

        ids = jnp.arange(math.prod(problems), dtype=jnp.int32).reshape(*problems, 1, 1)
        lists, counts = blocks.visiting_lists(by_tile(summaries), by_tile(ids))
        shape, is_final = (parts, *wanted.shape), parts == 1 and wanted.dtype in _DTYPES
        partial = launch.launch(
            kernels.portable_attention_bias_grad,
            self.target,
            blocks=counts.size,
            call=self.call._replace(
                **{name: getattr(self.call, name)._replace(live=None) for name in kernels.OPERANDS}
            ),
            lists=lists,
            counts=counts,
            list_length=lists.shape[-1],
            outputs={"bias_grad": jax.ShapeDtypeStruct(shape, wanted.dtype if is_final else jnp.float32)},
            **settings,
        )["bias_grad"]
        return partial.sum(0) if parts > 1 else partial[0]
