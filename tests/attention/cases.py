"""The calls that every implementation must get right. Each is built on demand."""

import functools
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from tests.attention import reference
from tests.attention.judge import random_call

CASES = {}
F16, F32 = np.float16, np.float32


def add(name, **arguments):
    CASES[name] = functools.partial(random_call, **arguments)


def case(build):
    CASES[build.__name__] = build
    return build


def normal(*shape, dtype=jnp.bfloat16):
    return np.random.default_rng(1).standard_normal(shape, F32).astype(dtype)


def coin(*shape):
    return np.random.default_rng(2).random(shape) < 0.7


def ints(*values):
    return np.array(values, np.int32)


def documents(*lengths):
    """Ids out of order. Negative lengths are padding."""
    return np.concatenate(
        [np.full(abs(n), -1 if n < 0 else index * 7 % 11, np.int32) for index, n in enumerate(lengths)]
    )


def dropout(rate=0.25, **more):
    return {"dropout_rate": rate, "dropout_rng": np.array([0, 7], np.uint32), **more}


for size in (64, 128, 256):
    add(f"size{size}", D=size, T=300)
    add(f"size{size}_causal", D=size, T=300, is_causal=True, return_residual=True)
    add(f"size{size}_float16_grouped", D=size, T=130, S=260, N=6, K=2, dtype=F16, is_causal=True)
for size, value_size in ((8, 8), (32, 32), (40, 40), (72, 72), (80, 80), (96, 96), (192, 192), (192, 128), (64, 256)):
    add(f"sizes{size}_{value_size}", D=size, Dv=value_size, T=140, is_causal=True)
add("sizes256_128_float16", D=256, Dv=128, N=4, K=1, dtype=F16, key_value_seq_lengths=ints(130, 200))
add("sizes136_24_reproducible", D=136, Dv=24, reproducible=True)
for size, value_size in ((1, 1), (7, 3), (100, 20), (320, 320), (512, 512)):
    add(f"sizes{size}_{value_size}", batch=(1,), D=size, Dv=value_size, T=70)
for queries, keys in ((1, 1), (1, 1000), (63, 65), (65, 63), (127, 129), (129, 1), (192, 127), (1000, 192)):
    add(f"lengths{queries}_{keys}", batch=(1,), T=queries, S=keys)
    add(f"lengths{queries}_{keys}_causal", batch=(1,), T=queries, S=keys, D=128, is_causal=True, query_offset=0)
add("long_narrow", batch=(1,), N=1, T=1100, S=1300)
# Their tiles of 192 queries have one and two warpgroups to spare.
add("long_narrow_causal", batch=(1,), N=1, T=2200, is_causal=True, sinks=normal(1))
add("long_narrow_window", batch=(1,), N=2, T=1200, S=1400, local_window_size=(1100, 40), query_offset=700)
# Several tiles for each CTA, and several for each block of queries.
add("many_tiles", batch=(5,), T=70, S=800, N=9, D=128)
add("many_tiles_grouped", batch=(3,), T=130, S=1100, N=30, K=15, D=72, dtype=F16, is_causal=True, query_offset=900)
add("many_tiles_narrow", batch=(5,), T=200, S=900, N=9, is_causal=True, query_offset=750)
add("many_tiles_traced_scale", batch=(6,), T=20, S=900, N=7, D=96, scale=np.array(0.2, F32))
add("many_tiles_192", batch=(5,), T=65, S=800, N=9, D=192, Dv=128)
add("many_tiles_wide", batch=(3,), T=65, S=1500, N=5, D=256, local_window_size=(0, 800), softcap=30.0)
add(
    "many_tiles_wide_documents",
    **{"batch": (20,), "T": 260, "N": 3, "D": 256, **dropout(broadcast_dropout=False)},
    segment_ids=np.stack([documents(10 + 12 * n, 250 - 12 * n) for n in range(20)]),
)
add("many_short_tiles", batch=(20,), T=260, N=7, D=128, Dv=64, is_causal=True)
# The Hopper backward kernel takes these with pairs of CTAs. In the long ones, the last pair's second has no keys.
add("pairs", batch=(3,), T=130, S=1250, N=20, K=10, D=128, dtype=F16)
add("pairs_causal", batch=(1,), T=700, S=2100, N=2, K=1, D=128, is_causal=True, query_offset=1300)
add("pairs_wide", batch=(3,), T=200, S=1050, N=6, K=3, D=256, is_causal=True, query_offset=800)
add("pairs_wide_lengths", T=200, S=380, D=256, query_seq_lengths=ints(60, 200), key_value_seq_lengths=ints(380, 70))
add("pairs_softcap", batch=(1,), T=200, S=1250, D=128, softcap=5.0, is_causal=True, query_offset=1050)
add("pairs_160_dropout", T=150, S=380, D=160, Dv=128, **dropout(), softcap=20.0)
add("multi_query", N=7, K=1, D=128, T=150)
add("no_batch_axis", batch=(), T=100, bias=normal(100, 100), key_value_seq_lengths=np.int32(70))
add("three_batch_axes", batch=(2, 3, 2), T=70, N=1, bias=normal(2, 1, 2, 1, 70, 70), mask=coin(3, 1, 1, 70, 70))

for scale in (0.3, 0.0, -0.2):
    add(f"scale{scale}", scale=scale, is_causal=True)
for scale in (0.2, 0.0, -0.1):
    add(f"traced_scale{scale}", scale=np.array(scale, F32), is_causal=True, D=128)
add("softcap", softcap=3.0, is_causal=True, scale=0.5)
add("softcap_wide", softcap=50.0, D=256, N=4, K=2, is_causal=True, local_window_size=(99, 0))
add("softcap_float16", softcap=30.0, D=128, dtype=F16)
add("sinks", sinks=normal(4, dtype=F32) * 3, N=4, K=2, is_causal=True, local_window_size=(31, 0), return_residual=True)
add(
    "sinks_alone",
    sinks=np.array([2.0, -np.inf, 300.0], F32),
    N=3,
    key_value_seq_lengths=ints(0, 5),
    return_residual=True,
)
add("reproducible", reproducible=True, D=128, N=4, K=2, is_causal=True)
add("reproducible_window", reproducible=True, T=700, N=4, K=2, local_window_size=(300, 20), query_offset=-100)
add("reproducible_pairs", reproducible=True, T=200, S=1100, D=256, key_value_seq_lengths=ints(1100, 500))
add(
    "reproducible_documents",
    **{"T": 700, "D": 128, "is_causal": True, "reproducible": True},
    segment_ids=np.stack([documents(400, 1, 250, -49), documents(-270, 430)]),
)
add("reproducible_wide", reproducible=True, D=256, bias=normal(1, 2, 200, 200))

for window in ((8, 0), (0, 8), 70, (None, 3), (200, None), (0, 0)):
    add(f"window{window}", T=400, local_window_size=window, D=128, N=1)
for offset in (150, -70, 10**12):
    add(f"offset{offset}", T=150, S=300, is_causal=True, query_offset=offset)
add("far_offset_and_window", query_offset=10**12, local_window_size=(10**12 - 50, 0))
add("traced_offset", T=150, S=300, is_causal=True, local_window_size=100, query_offset=ints(150, -30))
add("query_lengths", query_seq_lengths=ints(77, 200), D=128)
add("key_lengths", key_value_seq_lengths=ints(128, 1000), D=128)
add("length_zero", query_seq_lengths=ints(0, 200), key_value_seq_lengths=ints(200, 0), return_residual=True)
add(
    "documents", T=500, D=128, is_causal=True, segment_ids=np.stack([documents(300, 1, 150, -49), documents(-130, 370)])
)
add("scattered_segments", T=150, S=270, segment_ids=(normal(2, 150).astype(np.int32), normal(2, 270).astype(np.int32)))
add("prefix", T=300, key_ranges=(0, np.maximum(np.arange(300) + 1, ints(140, 10)[:, None])))
add("chunks", T=300, D=256, key_ranges=(np.arange(300) // 100 * 100, np.iinfo(np.int32).max), is_causal=True)
add("empty_ranges", key_ranges=(ints(*range(200)), ints(*range(200, 0, -1))))

for shape in ((2, 1, 1, 270), (1, 1, 150, 270), (270,), (2, 4, 150, 270), (4, 150, 1), (2, 1, 1, 1)):
    add(f"mask{shape}", T=150, S=270, N=4, K=2, mask=coin(*shape))
for size in (64, 128, 256):
    add(f"flax_causal_mask{size}", T=400, D=size, N=1, mask=np.tri(400, dtype=F32)[None, None].repeat(2, 0))
add("block_mask", T=512, D=128, K=1, mask=np.kron(coin(2, 4, 4), np.ones((128, 128))).astype(jnp.bfloat16))
add("integer_mask", mask=coin(200, 200).astype(np.int16) * 256)
add("hidden_row", batch=(1,), T=4, N=1, mask=np.array([[1, 0, 1, 1]], bool).T.repeat(4, 1), return_residual=True)

add("bias_summed_over_batch", batch=(8,), T=128, N=4, D=32, bias=normal(1, 4, 128, 128, dtype=F32))
for shape in ((2, 4, 150, 133), (2, 1, 150, 133), (4, 1, 133), (2, 1, 150, 1), (133,)):
    # With a residual, even a bias that is constant along the keys has a gradient.
    add(f"bias{shape}", T=150, S=133, N=4, K=2, bias=normal(*shape), is_causal=True, return_residual=True)
add("bias_and_key_mask", batch=(6,), T=96, D=32, bias=normal(1, 2, 96, 96), mask=coin(6, 1, 1, 96))
add("bias_of_minus_infinity", D=128, bias=np.where(coin(200, 200) & coin(200, 1), normal(200, 200, dtype=F32), -np.inf))

# Steep enough that the later rows of the first head have huge scores.
_ALIBI = np.array([4.0, 0.01], F32)[:, None, None] * np.arange(400, dtype=F32)
add("bias_by_key_steep", T=400, D=128, bias=_ALIBI, is_causal=True)
# Huge scores that rise slowly in the order of the kernel's steps, so that a row's shift keeps moving.
_SLOW_RISE = 1000 - np.array([0.03, 0.002], F32)[:, None, None] * np.arange(1300, dtype=F32)
add("bias_by_key_huge_long", batch=(1,), T=1100, S=1300, dtype=F16, bias=_SLOW_RISE)
add("bias_by_key_rich", T=150, S=270, D=128, bias=normal(2, 2, 1, 270), softcap=9.0, **dropout())

add("dropout", **dropout(), is_causal=True)
add("dropout_by_head", **dropout(0.5, broadcast_dropout=False), D=128, N=4, K=2, dtype=F16)

for precision in (None, "highest"):
    add(f"float32_{precision}", dtype=F32, precision=precision, T=300, mask=np.tri(300, dtype=F32))
    add(
        f"float32_{precision}_softcap",
        dtype=F32,
        precision=precision,
        T=100,
        D=128,
        softcap=20.0,
        bias=normal(100, dtype=F32),
    )
add("float32_split", dtype=F32, batch=(1,), T=140, S=270, N=2, K=1, D=72, is_causal=True, query_offset=100)
add("float32_widest", batch=(1,), N=1, dtype=F32, D=512, T=40, precision="highest")


def everything(T=260, S=330, N=2, **arguments):
    """Every option at once. The positions shrink with the lengths."""

    def along(length, whole, *positions):
        return ints(*positions) * length // whole

    query_ids, key_ids = (
        documents(100, 160)[along(260, T, *range(T))],
        documents(150, 175, -5)[along(330, S, *range(S))],
    )
    options = {
        **dropout(broadcast_dropout=False),
        **{"is_causal": True, "local_window_size": 220 * S // 330, "query_offset": along(S, 330, 70, 20)},
        **{"key_ranges": (ints(3), 320 * S // 330), "mask": coin(2, 1, T, S), "return_residual": True},
        **lengths(along(T, 260, 250, 260), along(S, 330, 330, 201)),
        "segment_ids": (np.stack([query_ids] * 2), np.stack([key_ids] * 2)),
        **{"bias": normal(N, T, S, dtype=F32), "sinks": normal(N, dtype=F32), "softcap": 8.0},
        "scale": np.array(0.11, F32),
    }
    return random_call(T=T, S=S, N=N, **{"K": 1} | options | arguments)


for size, dtype in ((64, jnp.bfloat16), (128, F16), (256, jnp.bfloat16), (48, F32)):
    CASES[f"everything{size}"] = functools.partial(everything, D=size, dtype=dtype)


def _lowest_bias(dtype, keys):
    bias = np.zeros((441, 441), F32)
    bias[:, keys] = np.finfo(F32).min
    return random_call(batch=(1,), T=441, dtype=dtype, bias=bias)


CASES["first_block_hidden_by_bias"] = functools.partial(_lowest_bias, jnp.bfloat16, slice(128))
CASES["last_block_hidden_by_bias"] = functools.partial(_lowest_bias, jnp.bfloat16, slice(300, None))
CASES["first_block_hidden_by_bias_float32"] = functools.partial(_lowest_bias, F32, slice(128))
CASES["all_keys_at_the_lowest_bias"] = functools.partial(_lowest_bias, jnp.bfloat16, slice(None))


def _huge(length):
    call = random_call(batch=(1,), T=length, N=1)
    call.arrays["query"][:] = call.arrays["key"][:] = 133120
    return call


CASES["huge_logits"] = functools.partial(_huge, 1)


@case
def huge_logits_one_hot():
    call = random_call(T=300, D=128, is_causal=True)
    call.arrays["query"] *= 2**15
    call.arrays["key"] *= 2**15
    return call


def shifted(shift, **arguments):
    """Small integers, so that every logit is exact, plus a constant."""
    call = random_call(scale=0.125, return_residual=True, **arguments)
    for name, constant in (("query", 8), ("key", shift)):
        call.arrays[name] = np.round(call.arrays[name].astype(F32)).astype(call.dtype)
        call.arrays[name][..., 0] = constant
    return call


CASES["logits_below_any_stand_in_for_infinity"] = functools.partial(shifted, -65536, is_causal=True)
CASES["low_logits_wide"] = functools.partial(shifted, -65536, D=256, S=380)
CASES["low_logits_in_a_ragged_last_block"] = functools.partial(shifted, -128, T=70, S=192, D=128)


def raised(call, **constants):
    for name, constant in constants.items():
        call.arrays[name] = (call.arrays[name].astype(F32) + constant).astype(call.dtype)
    return call


# In these, the rounding of the output would outweigh the scale's gradient if nothing took it out.
add("learned_scale_sharp", batch=(1,), T=130, S=5, scale=np.array(3.0, F32))


@case
def learned_scale_and_large_values():
    options = {"sinks": normal(8, dtype=F32) - 3, "softcap": 30.0, "return_residual": True, "is_causal": True}
    return raised(random_call(batch=(1,), T=100, N=8, K=2, scale=np.array(0.5, F32), **options), value=16)


def alike(noise, constant=None, **arguments):
    """Keys, and values, that are a constant or one token, plus noise. Each document has a token of its own."""
    call = random_call(**{"batch": (1,), "N": 4, **arguments})
    ids = np.asarray(call.options.get("segment_ids", np.zeros(call.arrays["key"].shape[:2], int)))
    for name in ("key", "value"):
        array = call.arrays[name].astype(F32)
        common = np.take_along_axis(array, ids[..., None, None], 1) if constant is None else constant
        call.arrays[name] = (common + noise * array).astype(call.dtype)
    return call


# The query's gradient multiplies any error in the backward pass's view of the output by what the keys have in common.
ALIKE = {
    "mean": {"noise": 1, "constant": 3, "T": 64, "S": 1024},
    "mean_long": {"noise": 1, "constant": 3, "T": 64, "S": 8192, "D": 128},
    "mean_long_narrow": {"noise": 1, "constant": 3, "T": 1100, "S": 3300, "N": 1},
    "mean_float16": {"noise": 1, "constant": -3, "T": 64, "S": 1024, "D": 256, "dtype": F16},
    "token": {"noise": 0.05, "T": 256, "is_causal": True},
    "token_long": {"noise": 0.05, "T": 64, "S": 20000, "N": 2, "D": 128},
    "token_long_wide": {"noise": 0.05, "T": 64, "S": 6300, "N": 1, "D": 256, "dtype": F16},
    "token_reproducible": {"noise": 0.05, "T": 256, "D": 128, "K": 2, "is_causal": True, "reproducible": True},
    "token_documents": {
        "noise": 0.05,
        "T": 300,
        "D": 128,
        "is_causal": True,
        "segment_ids": documents(90, 10, 200)[None],
    },
    "token_rich": {"noise": 0.05, "T": 200, "softcap": 5.0, "sinks": normal(4, dtype=F32) - 4, **dropout(0.002)},
    "token_float32": {"noise": 0.05, "T": 200, "dtype": F32, "softcap": 9.0, "sinks": normal(4, dtype=F32) - 9},
    "token_float32_highest": {"noise": 0.05, "T": 100, "N": 1, "dtype": F32, "precision": "highest"},
    "mean_float32_highest": {"noise": 1, "constant": 5, "T": 32, "S": 1024, "dtype": F32, "precision": "highest"},
}
CASES |= {f"alike_{name}": functools.partial(alike, **arguments) for name, arguments in ALIKE.items()}


@case
def subnormal_outputs(length=48):
    call = random_call((1,), length, N=1, dtype=F16)
    call.arrays["value"] = (call.arrays["value"].astype(F32) * 1e-5 + 3e-5).astype(F16)
    call.arrays["output_grad"] *= 2**10
    return call


@case
def sharp_softmax():
    """Each query all but ignores every key but its own, so its gradient is far smaller than the output's rounding."""
    call = random_call((1,), 256, N=4)
    key = call.arrays["key"].astype(F32)
    call.arrays["key"] = call.arrays["query"] = (10 * key / np.linalg.norm(key, axis=-1, keepdims=True)).astype(
        call.dtype
    )
    return call


@case
def logits_that_keep_rising():
    """In both directions, so that whichever way a kernel walks, its running maximum keeps moving."""
    call = random_call(batch=(1,), T=130, S=1000, D=128)
    call.arrays["query"][..., 0] = normal(130, 2) * 8
    call.arrays["key"][..., 0] = np.arange(1000)[:, None] / 8
    return call


@case
def logits_that_keep_rising_slowly():
    """Over so many keys that the Hopper kernel sets its sums aside, and must scale them when it takes them back."""
    call = random_call(batch=(1,), T=130, S=7000, N=1, D=128)
    call.arrays["query"][..., 0] = normal(130, 1) * 8
    call.arrays["key"][..., 0] = np.arange(7000)[:, None] / 512
    return call


def _recorded(model, dtype):
    with np.load(Path(__file__).with_name(f"{model}_heads.npz")) as recorded:
        call = random_call(batch=(1,), T=256, N=recorded["query"].shape[-2], dtype=dtype, is_causal=True)
        call.arrays |= {name: recorded[name].astype(dtype) for name in ("query", "key", "value")}
    return call


for dtype in (jnp.bfloat16, F16, F32):
    CASES[f"gpt2_{np.dtype(dtype)}"] = functools.partial(_recorded, "gpt2", dtype)
CASES["distilgpt2"] = functools.partial(_recorded, "distilgpt2", jnp.bfloat16)


def poisoned(**arguments):
    """With NaN in every query that sees no key, every key that no query sees, and their part of a whole bias."""
    call = random_call(**arguments)
    *batch, queries, heads, _ = call.arrays["query"].shape
    seen = reference.visible((*batch, heads, queries, call.arrays["key"].shape[-3]), call.options)
    for names, axis in ((("query", "output_grad"), -1), (("key", "value"), -2)):
        for name in names:
            call.arrays[name][~seen.any((-3, axis))] = np.nan
    if "bias" in call.arrays:
        call.arrays["bias"][~seen] = np.nan
    return call


def lengths(queries, keys):
    return {"query_seq_lengths": queries, "key_value_seq_lengths": keys}


_STARTS = np.arange(150) // 50 * 130 + 7
PADDED = {
    "past_lengths": {**lengths(ints(3, 3), ints(1, 3)), "T": 3, "N": 1, "dtype": F16},
    "past_lengths_long": {**lengths(ints(129, 64), ints(70, 256)), "T": 300, "D": 128},
    "past_lengths_long_pairs": {**lengths(ints(300, 70), ints(700, 1280)), "T": 330, "S": 1280, "D": 128},
    "past_lengths_long_192": {**lengths(ints(129, 64), ints(70, 290)), "T": 150, "S": 380, "D": 192, "Dv": 128},
    "past_lengths_with_rich_scores": {
        **lengths(ints(100, 0), ints(130, 7)),
        **{"D": 256, "bias": normal(2, 2, 200, 200), "scale": np.array(0.1, F32), "softcap": 5.0, "sinks": normal(2)},
    },
    "past_the_last_query": {"T": 17, "S": 300, "D": 128, "is_causal": True, "query_offset": ints(150, -9)},
    "outside_a_fixed_window": {"T": 100, "S": 400, "D": 32, "local_window_size": (20, 3), "query_offset": 170},
    "before_the_first_key": {"T": 200, "S": 100, "D": 72, "is_causal": True, "query_offset": -70},
    "outside_a_traced_window": {"T": 40, "S": 300, "local_window_size": (30, 0), "query_offset": ints(200, 45)},
    "between_ranges": {"T": 150, "S": 400, "N": 4, "K": 2, "key_ranges": (_STARTS, _STARTS + 60)},
    "at_negative_ids": {
        **{"T": 300, "D": 128, "is_causal": True},
        "segment_ids": np.stack([documents(-3, 100, -1, 150, -46), documents(20, -250, 30)]),
    },
    "seen_by_padding_alone": {
        **{"T": 200, "D": 192, "Dv": 128, "local_window_size": (5, 0)},
        "segment_ids": (np.stack([documents(60, -90, 50).clip(max=0)] * 2), np.zeros((2, 200), np.int32)),
    },
    "before_the_first_id": {
        **{"T": 100, "is_causal": True},
        "segment_ids": (np.zeros((2, 100), np.int32), np.stack([documents(-9, 91), documents(-70, 30)]).clip(max=0)),
    },
    "before_a_left_padding_mask": {
        "T": 100,
        "is_causal": True,
        "mask": np.arange(100) >= ints(9, 70)[:, None, None, None],
    },
    "seen_by_masked_queries_alone": {"T": 100, "local_window_size": (1, 0), "mask": coin(2, 1, 100, 1)},
    "under_a_mask": {"T": 140, "S": 270, "mask": coin(2, 1, 140, 1) & coin(2, 1, 1, 270)},
    "under_a_mask_float32": {"T": 70, "S": 140, "dtype": F32, "mask": coin(2, 1, 1, 140).astype(F32)},
}
CASES |= {f"nan_{name}": functools.partial(poisoned, **arguments) for name, arguments in PADDED.items()}
