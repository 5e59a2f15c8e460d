"""How the kernels are launched."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.attention import (
    block_mask,
    block_sparsity,
    padding,
    pointers,
    preprocess,
    results,
    score,
    splits,
    tiling,
)
from jax_hopper.kernels.attention.gradients import kernels as kernels
from jax_hopper.spec.attention import delta_error
from jax_hopper.spec.attention.params import Cotangents, Inputs, Options, Wanted
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.target import Target

_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)


class Passes:
    """The backward kernels of one call. The Hopper implementation borrows those that it has no counterpart of."""

    def __init__(
        self,
        target: Target,
        options: Options,
        inputs: Inputs,
        cotangents: Cotangents,
        preprocessed: preprocess.Statistics,
        wanted: Wanted,
    ) -> None:
        self.target, self.options, self.inputs, self.wanted = target, options, inputs, wanted
        self.batch = wanted["query"].shape[:-3]
        self.heads = inputs.query.shape[-2]
        queries, keys = padding.live_queries(*self.problem), padding.live_keys(*self.problem)
        self.params = kernels.BackwardParams(
            *pointers.qkv(options, inputs, self.batch, (queries, keys, keys)),
            pointers.operand_of(cotangents.output, inputs.query, self.batch, queries),
            preprocessed,
            block_mask.elementwise(target, options, inputs, self.batch),
            score.function_of(options, inputs, self.batch),
        )

    @property
    def problem(self) -> tuple[Target, Options, Inputs]:
        return self.target, self.options, self.inputs

    def query_grad(self) -> dict[str, jax.Array]:
        """With the sums for `delta_error`, where the call needs them."""
        parts, sums = pointers.parts(self.params.query), delta_error.types(self.inputs, self.batch, of_scale=False)
        unwritten: dict[str, Any] = {} if sums else dict.fromkeys((delta_error.LOGIT_GRADS, delta_error.QUERY_SLOPES))
        outputs = {"query_grad": results.query_grad_type(self.inputs, self.wanted), **sums}
        written = self._for_tiles(
            kernels.portable_attention_query_grad, outputs, False, parts, PARTS=parts, **unwritten
        )
        return {"query": written.pop("query_grad"), **written}

    def option_grads(self) -> dict[str, jax.Array]:
        """Those of the bias and of a traced scale, if they are wanted."""
        computed = {"bias": self.bias_grad()} if "bias" in self.wanted else {}
        if "scale" in self.wanted:
            per_query = jax.ShapeDtypeStruct((*self.batch, self.heads, self.params.query.length), jnp.float32)
            outputs = dict.fromkeys(("terms", delta_error.LOGIT_GRADS, delta_error.SCALE_SLOPES), per_query)
            computed |= self._for_tiles(kernels.portable_attention_scale_grad, outputs, False)
            computed["scale"] = computed.pop("terms").sum((-2, -1))
        return computed

    def _for_tiles(
        self, kernel: Any, outputs: Wanted, of_keys: bool, ctas_per_tile: int = 1, **arguments: Any
    ) -> dict[str, jax.Array]:
        """Launches CTAs for each query head's tiles of queries, or of keys."""
        tile, settings = tiling.settings("key_value" if of_keys else "query", *self.problem)
        mask = block_mask.for_tiles(*self.problem, self.batch, tile, transposed=of_keys)
        return launch.launch(
            kernel,
            self.target,
            ctas=math.prod(self.batch) * self.heads * cdiv(mask.rows, tile[of_keys]) * ctas_per_tile,
            params=self.params._replace(mask=mask),
            outputs=outputs,
            **arguments,
            **settings,
        )

    def key_value_grads(self) -> dict[str, jax.Array]:
        tile, settings = tiling.settings("key_value", *self.problem)
        parts = max(pointers.parts(self.params.key), pointers.parts(self.params.value))
        per_head = math.prod(self.batch) * cdiv(self.params.key.length, tile[1]) * parts
        partial = splits.KeyValueSplits(self.target, self.heads, per_head, self.wanted)
        grads = launch.launch(
            kernels.portable_attention_key_value_grads,
            self.target,
            ctas=per_head * partial.heads,
            params=self.params._replace(mask=block_mask.for_tiles(*self.problem, self.batch, tile, transposed=True)),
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
        length = self.params.key.length if keys > 1 else self.params.query.length
        outputs = {"logit_grads": jax.ShapeDtypeStruct((*self.batch, self.heads, length), jnp.float32)}
        sums = self._for_tiles(kernels.portable_attention_bias_sums, outputs, keys > 1)["logit_grads"]
        return jnp.expand_dims(sums, -2 if keys > 1 else -1)

    def _bias_grad_by_tile(self) -> jax.Array:
        tile, settings = tiling.settings("bias", *self.problem)
        wanted, problems = self.wanted["bias"], (*self.batch, self.heads)
        kinds = block_sparsity.classify(*self.problem, tile)
        grid = kinds.shape[-2:]
        summed = [axis for axis, size in enumerate(problems) if wanted.shape[axis] != size]
        matrices = math.prod(wanted.shape[:-2])
        parts = splits.splits(self.target, matrices * math.prod(grid), math.prod(problems) // matrices)

        def by_tile(array: jax.Array) -> jax.Array:
            """[part, matrix, query tile, key tile, place in the list]"""
            array = jnp.moveaxis(jnp.broadcast_to(array, problems + grid), summed, range(-len(summed), 0))
            return jnp.moveaxis(array.reshape(matrices, *grid, parts, -1), 3, 0)

        ids = jnp.arange(math.prod(problems), dtype=jnp.int32).reshape(*problems, 1, 1)
        lists, counts = block_sparsity.block_lists(by_tile(kinds), by_tile(ids))
        shape, is_final = (parts, *wanted.shape), parts == 1 and wanted.dtype in _DTYPES
        partial = launch.launch(
            kernels.portable_attention_bias_grad,
            self.target,
            ctas=counts.size,
            params=self.params._replace(
                **{name: getattr(self.params, name)._replace(live=None) for name in kernels.OPERANDS}
            ),
            lists=lists,
            counts=counts,
            list_length=lists.shape[-1],
            outputs={"bias_grad": jax.ShapeDtypeStruct(shape, wanted.dtype if is_final else jnp.float32)},
            **settings,
        )["bias_grad"]
        return partial.sum(0) if parts > 1 else partial[0]
