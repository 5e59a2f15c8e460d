"""Arrays with one 32-bit number for each position. They travel with a block, in the stages of its pipeline."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_hopper.kernels.attention import block_sparsity, distances
from jax_hopper.kernels.attention.block_mask import BlockMask
from jax_hopper.kernels.attention.score import ScoreFunction
from jax_hopper.kernels.attention.sm90 import mod_vectors
from jax_hopper.kernels.attention.sm90.config import BackwardConfig
from jax_hopper.kernels.attention.sm90.token_scales import TokenScales
from jax_hopper.kernels.sm90 import cluster, fragments
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.spec.attention.params import Inputs, Options, has_bias_rows
from jax_hopper.toolchain.launch import TensorDescriptor

_BY_QUERY = ("query_noise", "query_segments", "key_start", "key_stop")
_BY_KEY = ("bias", "key_noise", "key_segments")
_FOR_EACH_HEAD = ("offsets", "shifts", "deltas", "query_noise", "bias")
# The distances that a stage holds: all those of a step's queries and keys, of which there are at most 128 each.
DISTANCES = gl.constexpr(256)


class Vectors(NamedTuple):
    descriptors: tuple[TensorDescriptor, ...]
    names: gl.constexpr  # With spaces between them.
    block: gl.constexpr
    scales: tuple[TokenScales, ...] = ()  # They have the last names, and no descriptors.

    def with_scales(self, scales: dict[str, TokenScales]) -> "Vectors":
        names = " ".join([*self.names.value.split(), *scales])
        return self._replace(names=gl.constexpr(names), scales=tuple(scales.values()))


def statistics_names(inputs: Inputs, config: BackwardConfig) -> tuple[str, ...]:
    """Wide heads are short of room, and shifts are rare without a bias."""
    return ("offsets", "deltas", "shifts") if config.splits_keys or inputs.bias is not None else ("offsets", "deltas")


def _option_names(inputs: Inputs) -> tuple[list[str], list[str]]:
    given = {*inputs.given()} - ({"bias"} if has_bias_rows(inputs) else set())
    given |= {"key_stop"} if given & {"query_length", "key_length"} else set()
    return [name for name in _BY_QUERY if name in given], [name for name in _BY_KEY if name in given]


def names(options: Options, inputs: Inputs, transposed: bool) -> tuple[list[str], list[str]]:
    """Of the call's other vectors, by query and by key."""
    operands = mod_vectors.chosen(mod_vectors.by_distance(options, inputs), inputs, transposed)
    by_query, by_key = ([*own, *more.values()] for own, more in zip(_option_names(inputs), operands, strict=True))
    return by_query, by_key


def arrays(options: Options, inputs: Inputs, transposed: bool) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
    """Of a call that is `mod_vectors.tabulated`."""
    bias = None if inputs.bias is None or has_bias_rows(inputs) else inputs.bias[..., 0, :].astype(jnp.float32)
    given = inputs._replace(bias=bias, key_stop=block_sparsity.key_stops(options, inputs)).given()
    sides = zip(_option_names(inputs), mod_vectors.chosen(options, inputs, transposed), strict=True)
    by_query, by_key = ({name: given[name] for name in own} | mod_vectors.arrays(inputs, more) for own, more in sides)
    return by_query, by_key


def describe(arrays: dict[str, jax.Array], batch: tuple[int, ...], heads: int, length: int, block: int) -> Vectors:
    """Each of the `arrays` has that length, or more, or is broadcast to it."""

    def descriptor(name: str, array: jax.Array) -> TensorDescriptor:
        size = max(length, array.shape[-1])
        rows = jnp.broadcast_to(array, (*batch, *[heads] * _has_heads(name), size)).reshape(-1, size)
        aligned = jnp.pad(rows, [(0, 0), (0, -size % 4)])
        return TensorDescriptor.from_array(aligned, [1, words(name, block)], gl.NVMMASharedLayout(0, 32, rank=2))

    return Vectors(tuple(map(descriptor, arrays, arrays.values())), gl.constexpr(" ".join(arrays)), gl.constexpr(block))


def without_lookups(options: Options, inputs: Inputs, mask: BlockMask, fn: ScoreFunction) -> dict[str, Any]:
    """A kernel's `mask` and `score_fn`, less the arrays that come as vectors."""
    if fn.dropout is not None:
        fn = fn._replace(dropout=fn.dropout._replace(query_noise=None, key_noise=None))
    if fn.bias is not None and fn.bias.array.row_stride is None:
        fn = fn._replace(bias=fn.bias._replace(array=None))
    mask = mask._replace(key_start=None, key_stop=None, query_segments=None, key_segments=None)
    operands = mod_vectors.chosen(options, inputs, mask.transposed.value)
    return {
        "mask": mask._replace(mod=mod_vectors.without_lookups(mask.mod, options.mask_mod, operands)),
        "score_fn": fn._replace(mod=mod_vectors.without_lookups(fn.mod, options.score_mod, operands)),
    }


@gluon.constexpr_function
def _index(names: str, name: str) -> int:
    return names.split().index(name) if name in names.split() else -1


@gluon.constexpr_function
def is_by_distance(name: str) -> bool:
    return name.endswith(distances.AXIS)


@gluon.constexpr_function
def has_distances(names: str) -> bool:
    return any(is_by_distance(name) for name in names.split())


@gluon.constexpr_function
def _has_heads(names: str, index: int = 0) -> bool:
    name = names.split()[index]
    return name in _FOR_EACH_HEAD or name.endswith(".heads") or is_by_distance(name)


@gluon.constexpr_function
def count(names: str, prefix: str) -> int:
    return sum(name.startswith(prefix) for name in names.split())


@gluon.constexpr_function
def words(names: str, block: int) -> int:
    """In one stage."""
    return sum(DISTANCES.value if is_by_distance(name) else block for name in names.split())


@gluon.jit
def stage_bytes(vectors: Vectors) -> gl.constexpr:
    """That TMA loads."""
    return 4 * (words(vectors.names, vectors.block) - len(vectors.scales) * vectors.block)


@aggregate
class Staged:
    """Their buffers in shared memory."""

    buffers: gl.tuple
    names: gl.constexpr

    @gluon.jit
    def allocate(vectors: Vectors, STAGES: gl.constexpr) -> "Staged":
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(0, 32, rank=1)
        buffers = [gl.allocate_shared_memory(x.dtype, [STAGES, x.block_shape[1]], LAYOUT) for x in vectors.descriptors]
        for _ in gl.static_range(len(vectors.scales)):
            buffers += (gl.allocate_shared_memory(gl.float32, [STAGES, vectors.block], LAYOUT),)
        return Staged(buffers, vectors.names)

    @gluon.jit
    def at(self, stage: gl.tensor) -> "Staged":
        return Staged([x.index(stage) for x in self.buffers], self.names)

    @gluon.jit
    def rows(self, FIRST: gl.constexpr) -> "Staged":
        """A warpgroup's."""
        return Staged(
            [x if x.shape[0] == DISTANCES else x.slice(FIRST, fragments.ROWS) for x in self.buffers], self.names
        )

    @gluon.jit
    def load(self, vectors: Vectors, place: gl.tuple, barrier: gl.shared_memory_descriptor) -> None:
        """`place` is the batch, the batch-head index, the first position and any first entry by distance."""
        for index in gl.static_range(len(vectors.descriptors)):
            row = place[1] if _has_heads(self.names, index) else place[0]
            first = place[len(place) - 1 if self.buffers[index].shape[0] == DISTANCES else 2]
            tma.async_load(vectors.descriptors[index], (row, first), barrier, self.buffers[index])

    @gluon.jit
    def has(self, NAME: gl.constexpr) -> gl.constexpr:
        return _index(self.names, NAME) >= 0

    @gluon.jit
    def buffer(self, NAME: gl.constexpr) -> gl.shared_memory_descriptor:
        return self.buffers[_index(self.names, NAME)]

    @gluon.jit
    def along_columns(self, NAME: gl.constexpr) -> gl.tensor:
        vector = self.buffer(NAME)
        return vector.load(gl.SliceLayout(0, fragments.layout(vector.shape[0])))[None, :]

    @gluon.jit
    def per_row(self, NAME: gl.constexpr) -> gl.tensor:
        return self.buffer(NAME).load(fragments.PER_ROW)

    @gluon.jit
    def along_rows(self, NAME: gl.constexpr, like: gl.tensor) -> gl.tensor:
        return fragments.along_rows(self.per_row(NAME), like)

    @gluon.jit
    def along_diagonals(self, NAME: gl.constexpr, WINDOW: gl.constexpr, like: gl.tensor) -> gl.tensor:
        """`WINDOW` is the entry of the block's corner, the step from one column to the next, and the cluster's CTAs."""
        vector = self.buffer(NAME)
        address = cluster.own(vector, WINDOW[2]) if WINDOW[2] > 1 else vector
        return fragments.load_diagonals(address, WINDOW[0], WINDOW[1], like)
