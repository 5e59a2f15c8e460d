"""Each library's implementation of an attention workload."""

import dataclasses
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_hopper
from benchmarks.attention_workloads import Workload
from benchmarks.record import OURS

PACKED_FA3 = "FA3 variable-length"
PLAIN = "Plain call"

# XLA holds every score in memory, so it is timed on a part that has no more than this, and its time scaled up.
_MAX_XLA_SCORES = 2**30


class Implementation(NamedTuple):
    workload: Workload
    attend: Callable[..., Any]  # Takes the primals and the extras, by name.
    extras: Callable[[], dict[str, Any]] = dict  # Arrays with no gradient.
    query_factor: float = 1.0  # For a baseline that has no scale. It is applied before the clock starts.
    counts: bool = True  # False for a baseline that has a separate target.
    compiler_options: dict[str, Any] | None = None
    foreign: Callable[[Workload], Any] | None = None  # Compiles both passes outside JAX, in place of `attend`.

    def types(self) -> tuple[Any, ...]:
        """Of the arguments of `both`."""
        return tuple(map(jax.eval_shape, (self.workload.primals, self.extras, self.workload.output_grad)))

    def forward(self, primals: Any, extras: Any) -> Any:
        return self.attend(**primals, **extras)

    def with_pullback(self, primals: Any, extras: Any) -> Any:
        return jax.vjp(lambda primals: self.forward(primals, extras), primals)

    def both(self, primals: Any, extras: Any, output_grad: jax.Array) -> Any:
        output, pullback = self.with_pullback(primals, extras)
        return output, pullback(output_grad)[0]


def ours(workload: Workload, implementation: str | None = "triton") -> Implementation:
    if workload.mods:
        return _with_mods(workload, implementation)
    options: dict[str, Any] = {
        "is_causal": workload.causal and not workload.causal_as_mask,
        "local_window_size": _window(workload),
        "softcap": workload.softcap,
        "dropout_rate": workload.dropout_rate,
        "reproducible": workload.reproducible,
        "implementation": implementation,
    }
    if offset := _query_offset(workload):
        options["query_offset"] = offset

    def extras() -> dict[str, Any]:
        arrays = {"segment_ids": workload.segment_ids()} if workload.mean_document else _masks(workload)
        arrays |= {"bias": workload.alibi_bias()} if workload.alibi else {}
        arrays |= {"scale": np.float32(workload.size**-0.5)} if workload.array_scale else {}
        return arrays | ({"dropout_rng": jax.random.key(0)} if workload.dropout_rate else {})

    plain = Implementation(workload, lambda **arrays: jax_hopper.attention(**arrays, **options), extras)
    return workload.derivative(plain) if workload.derivative else plain


def _with_mods(workload: Workload, implementation: str | None) -> Implementation:
    def attend(query: jax.Array, key: jax.Array, value: jax.Array, precision: Any = None, **arrays: Any) -> jax.Array:
        functions = workload.functions.bound(arrays, workload.length)
        return jax_hopper.attention(query, key, value, **functions, precision=precision, implementation=implementation)

    return Implementation(workload, attend, lambda: workload.captured(workload.functions.constants))


def beside_jax_nn(workload: Workload) -> dict[str, Implementation]:
    """Our default call, and the two that it replaces, all on the very same shape."""
    return {OURS: ours(workload, None), "XLA": _xla(workload), "cuDNN": _cudnn(workload)}


def baselines(workload: Workload) -> Iterator[tuple[str, Implementation]]:
    return _peers(workload) if workload.share is None else _for_an_option(workload)


def _for_an_option(workload: Workload) -> Iterator[tuple[str, Implementation]]:
    shape = workload.length, workload.heads, workload.key_heads, workload.size
    yield (
        PLAIN,
        ours(Workload(workload.name, *shape, batch=workload.batch, causal=workload.causal))._replace(counts=False),
    )
    if workload.dropout_rate:
        yield "cuDNN", _cudnn(workload)


def _peers(workload: Workload) -> Iterator[tuple[str, Implementation]]:
    plain = dataclasses.replace(workload, softcap=None, sinks=False)
    has_mask = workload.causal_as_mask or workload.mean_document or workload.pair_bias
    if workload.dtype != jnp.float32:
        # JAX's binding refuses odd lengths, so cuDNN gets the next even one, with no mask to pay for.
        yield "cuDNN", _cudnn(dataclasses.replace(plain, length=plain.length + plain.length % 2))
    if importlib.util.find_spec("flash_attn3_jax") and 64 < workload.size == workload.value_size <= 128:
        if workload.mean_document:
            yield PACKED_FA3, _flash3_packed(workload)
        elif not has_mask and workload == plain:
            yield "FA3", _flash3(workload)
    if workload.is_in_grid:
        yield "Pallas (float16)", _pallas(dataclasses.replace(workload, dtype=jnp.float16))
    else:
        yield "XLA", _xla(_part_that_fits(workload))


def _window(workload: Workload) -> tuple[int, int] | None:
    return (workload.window - 1, 0) if workload.window else None


def _query_offset(workload: Workload) -> int:
    return workload.keys - workload.length if workload.causal else 0


def _masks(workload: Workload) -> dict[str, Any]:
    if workload.padded:
        return {"key_value_seq_lengths": workload.key_lengths()}
    if workload.pair_bias:
        return {"mask": workload.key_mask()}
    if workload.mean_document:
        ids = jnp.asarray(workload.segment_ids())
        return {"mask": ids[:, None, :, None] == ids[:, None, None, :]}
    if workload.causal_as_mask:
        return {"mask": jnp.tile(jnp.tri(workload.length, dtype=jnp.float32), (workload.batch, 1, 1, 1))}
    return {}


def _jax_nn(workload: Workload, implementation: Any) -> Implementation:
    def attend(mask: jax.Array | None = None, **arrays: jax.Array) -> jax.Array:
        # `jax.nn` has no offset, so its `is_causal` would put the first query at the first key.
        if offset := _query_offset(workload):
            mask = jnp.tri(workload.length, workload.keys, offset, dtype=bool)
        return jax.nn.dot_product_attention(
            **arrays,
            mask=None if mask is None else mask.astype(bool),
            is_causal=workload.causal and not workload.causal_as_mask and not offset,
            local_window_size=_window(workload),
            implementation=implementation,
        )

    return Implementation(workload, attend, lambda: _masks(workload))


def _cudnn(workload: Workload) -> Implementation:
    if workload.size == workload.value_size and not workload.dropout_rate:
        return _jax_nn(workload, "cudnn")

    def attend(**arrays: jax.Array) -> jax.Array:
        # `jax.nn` has no dropout, and refuses a value size unlike the key size, though cuDNN takes both.
        from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

        mask_type = MaskType.CAUSAL if workload.causal else MaskType.NO_MASK
        scale, rate = workload.size**-0.5, workload.dropout_rate
        return dot_product_attention(**arrays, scale=scale, mask_type=mask_type, dropout_rate=rate)

    return Implementation(workload, attend)


def _xla(workload: Workload) -> Implementation:
    if not workload.softcap and not workload.sinks and workload.size == workload.value_size:
        return _jax_nn(workload, "xla")

    # `jax.nn` cannot express these. Our own XLA form can, but it computes long inputs' scores twice to save memory.
    def attend(query: jax.Array, key: jax.Array, value: jax.Array, sinks: jax.Array | None = None) -> jax.Array:
        grouped = query.reshape(*query.shape[:2], key.shape[2], -1, workload.size)
        scores = jnp.einsum("btkgd,bskd->bkgts", grouped, key, preferred_element_type=jnp.float32) * workload.size**-0.5
        if workload.softcap:
            scores = workload.softcap * jnp.tanh(scores / workload.softcap)
        if workload.causal:
            distance = jnp.arange(workload.length)[:, None] - jnp.arange(workload.length)
            scores = jnp.where((distance >= 0) & (distance < (workload.window or workload.length)), scores, -jnp.inf)
        sink = -jnp.inf if sinks is None else sinks.reshape(key.shape[2], -1, 1, 1).astype(jnp.float32)
        shift = jax.lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), sink))
        weights = jnp.exp(scores - shift)
        weights /= weights.sum(-1, keepdims=True) + jnp.exp(sink - shift)
        return jnp.einsum("bkgts,bskd->btkgd", weights.astype(value.dtype), value).reshape(*query.shape[:3], -1)

    return Implementation(workload, attend)


def _part_that_fits(workload: Workload) -> Workload:
    while workload.batch * workload.heads * workload.length**2 > _MAX_XLA_SCORES:
        if workload.batch > 1:
            workload = dataclasses.replace(workload, batch=workload.batch // 2)
        else:
            workload = dataclasses.replace(workload, heads=workload.heads // 2, key_heads=workload.key_heads // 2)
    return workload


def _flash3(workload: Workload) -> Implementation:
    def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        from flash_attn3_jax import flash_mha

        return flash_mha(query, key, value, is_causal=workload.causal, window_size=_window(workload) or (-1, -1))

    return Implementation(workload, attend)


def _flash3_packed(workload: Workload) -> Implementation:
    """It needs the documents' bounds, which the others are not given, so it has a target of its own."""
    ids = workload.segment_ids()
    starts = np.append(np.flatnonzero(np.diff(ids, prepend=-1)), ids.size).astype(np.int32)
    longest = int(np.diff(starts).max())

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, starts: jax.Array) -> jax.Array:
        from flash_attn3_jax import flash_mha_varlen

        flat = (x.reshape(-1, *x.shape[2:]) for x in (query, key, value))
        output = flash_mha_varlen(*flat, starts, max_seqlen_q=longest, max_seqlen_k=longest, is_causal=True)
        return output.reshape(query.shape)

    return Implementation(workload, attend, lambda: {"starts": starts}, counts=False)


def _pallas(workload: Workload) -> Implementation:
    """The Mosaic GPU kernel that ships with JAX, with one fixed choice of tiles. It takes no bfloat16."""

    def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        from jax.experimental.pallas.ops.gpu import attention_mgpu

        backward = dict.fromkeys(("block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"), 64)
        keys = 64 if workload.size > 128 else 128
        config = attention_mgpu.TuningConfig(64, keys, 2, causal=workload.causal, compute_wgs_bwd=2, **backward)
        return attention_mgpu.attention(query, key, value, config)

    return Implementation(workload, attend, query_factor=workload.size**-0.5)
