"""`attention` with few queries and no gradient, which takes the decode kernel."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests import machine
from tests.accuracy import assert_close, gradients
from tests.attention import cases, judge
from tests.attention.cases import F16, F32, coin, ints, normal
from tests.decode.calls import contiguous
from tests.machine import KERNELS, thorough


def step(T=1, S=300, N=4, K=1, **arguments):
    return judge.random_call(T=T, S=S, N=N, K=K, return_residual=True, **arguments)


def uneven(queries, lengths):
    return cases.poisoned(key_value_seq_lengths=lengths, batch=lengths.shape, T=queries, S=700, N=4, K=2)


CASES = {
    "one long sequence": lambda: step(batch=(1,), S=1500, N=8, K=2, D=128),
    "no batch axis, ungrouped": lambda: step(batch=(), N=3, K=3, D=40, Dv=72, dtype=F16),
    "uneven lengths with NaN past them": lambda: uneven(2, ints(700, 0, 1, 64, 65, 9999, 333)),
    "NaN at negative ids": lambda: cases.poisoned(
        T=2, S=300, segment_ids=(ints([0, 0], [7, -1]), np.stack([cases.documents(100, 50, -30, 120).clip(max=0)] * 2))
    ),
    "NaN between ranges": lambda: cases.poisoned(T=2, S=300, key_ranges=(ints(3, 200), ints(40, 290))),
    "NaN under a mask": lambda: cases.poisoned(T=1, S=300, D=128, mask=coin(2, 1, 1, 300)),
    "more sequences than one look covers": lambda: step(
        batch=(3, 50), S=20, N=1, D=16, key_value_seq_lengths=np.arange(150).reshape(3, 50) % 23
    ),
    "speculative": lambda: step(T=5, N=6, K=2, is_causal=True, query_offset=ints(295, -2)),
    "several tiles of rows": lambda: step(batch=(1,), T=16, S=130, N=7, is_causal=True, query_offset=114),
    "window, softcap and sinks": lambda: step(
        T=3, K=2, local_window_size=(70, 0), query_offset=ints(200, 7), softcap=4.0, sinks=normal(4, dtype=F32) * 3
    ),
    "sinks alone": lambda: step(sinks=np.array([2, -np.inf, 300, 0], F32), key_value_seq_lengths=ints(0, 5)),
    "Flax's mask": lambda: step(mask=(np.arange(300) <= ints(190, 0)[:, None, None, None]).astype(F32), dtype=F32),
    "everything": lambda: step(
        **{"T": 4, "mask": coin(2, 4, 4, 300), "bias": normal(4, 4, 300), "scale": np.array(-0.1, F32)},
        **{"key_ranges": (ints(3, 70, 0, 299), 290), "query_seq_lengths": ints(3, 4)},
        segment_ids=(ints([7, 7, 0, -1], [0, 3, 3, 3]), np.stack([cases.documents(100, 150, -10, 40)] * 2)),
        **cases.dropout(broadcast_dropout=False),
    ),
    "bias and mask for every score": lambda: step(
        batch=(1,), T=16, S=70, bias=normal(4, 16, 70, dtype=F32), mask=coin(16, 70).astype(F32)
    ),
    "mask over queries alone": lambda: step(T=2, mask=np.array([[True], [False]])),
    "low logits": lambda: cases.shifted(-(2**20), T=2, S=400),
    "widest": lambda: step(batch=(1,), D=256, S=200),
    "latent heads in parts": lambda: step(batch=(1,), D=576, Dv=512, S=100, N=20),
    "float32 at highest": lambda: step(batch=(1,), D=128, S=100, dtype=F32, precision="highest"),
}


@pytest.mark.parametrize("implementation", [thorough(None), *KERNELS])
@pytest.mark.parametrize("name", CASES)
def test_results_meet_the_accuracy_rule(name, implementation):
    contiguous(CASES[name]()).check(implementation)


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize(
    "options",
    [
        {"mask": ((np.arange(400) >= 70) & (np.arange(400) < 201)).astype(F32)},
        {"local_window_size": (129, 0), "query_offset": ints(199)},
        {"segment_ids": (ints([7, -1]), cases.documents(70, 131, -199)[None])},
    ],
    ids=lambda options: next(iter(options)),
)
def test_only_the_keys_that_are_seen_are_read(options, implementation):
    """A weight of zero times a NaN would show."""
    case = contiguous(step(batch=(1,), T=2, S=400, **options))
    function, arrays = case.function(implementation), case.arrays
    clean = np.asarray(function(arrays)[0])
    hidden = ((np.arange(400) < 70) | (np.arange(400) > 200))[:, None, None]
    np.testing.assert_array_equal(
        function({**arrays, "value": np.where(hidden, np.nan, arrays["value"]).astype(clean.dtype)})[0], clean
    )


@pytest.mark.parametrize("implementation", KERNELS)
def test_vmap_with_a_shared_cache(implementation):
    def mapped(implementation, query, key, lengths):
        one = functools.partial(jax_hopper.attention, key=key, value=key, implementation=implementation)
        return jax.vmap(lambda query, length: one(query, key_value_seq_lengths=length))(query, lengths)

    arrays = normal(3, 2, 1, 2, 16), normal(2, 150, 1, 16), ints([9, 150], [70, 33], [0, 5])
    assert_close(*(jax.jit(functools.partial(mapped, name))(*arrays) for name in (implementation, "xla")))


def _beside_a_narrow_cache(implementation):
    """The function, its arguments, and the same in float32."""
    arrays = normal(2, 2, 4, 64, dtype=F32), normal(2, 300, 2, 64), normal(2, 300, 2, 64, dtype=jnp.float16)
    function = functools.partial(
        jax_hopper.attention, key_value_seq_lengths=ints(300, 77), implementation=implementation
    )
    return function, arrays, [x.astype(F32) for x in arrays]


@pytest.mark.parametrize("implementation", [None, *KERNELS])
def test_a_16_bit_cache_beside_a_float32_query_gives_float32s_results(implementation):
    function, narrow, wide = _beside_a_narrow_cache(implementation)
    assert_close(jax.jit(function)(*narrow), jax.jit(_beside_a_narrow_cache("xla")[0])(*wide))


def test_its_gradients_are_float32s_rounded_once():
    function, narrow, wide = _beside_a_narrow_cache(None)
    got, want = (jax.jit(jax.grad(lambda *x: (function(*x) ** 2).sum(), (0, 1, 2)))(*x) for x in (narrow, wide))
    for array, gradient, exact in zip(narrow, got, want, strict=True):
        np.testing.assert_array_equal(gradient, exact.astype(array.dtype), strict=True)


def test_it_is_read_in_place(unbuilt):
    function, narrow, _ = _beside_a_narrow_cache(None)
    text = machine.lower_for_cuda(function, *narrow).as_text()
    assert "attention_decode" in text and "2x300x2x64xf32" not in text


@pytest.mark.parametrize("implementation", machine.KERNELS_ON_GPU)
def test_large_uneven_batch_is_as_through_xla(implementation):
    lengths = np.random.default_rng(0).integers(3000, size=40)
    case = contiguous(step(batch=(40,), S=3000, N=8, K=2, D=128, key_value_seq_lengths=lengths))
    assert_close(*(case.function(name)(case.arrays)[0] for name in (implementation, "xla")))


@pytest.mark.parametrize(
    ("queries", "keys", "transform", "kernel"),
    [
        (1, 300, None, "attention_decode"),
        (16, 129, None, "attention_decode"),
        (17, 300, None, "hopper_attention_forward"),
        (16, 128, None, "attention_short_forward"),
        (1, 300, gradients, "hopper_attention_forward"),
    ],
)
def test_few_queries_take_the_decode_kernel_unless_differentiated(queries, keys, transform, kernel, unbuilt):
    function = transform(jax_hopper.attention) if transform else jax_hopper.attention
    text = machine.lower_for_cuda(function, normal(2, queries, 2, 64), *[normal(2, keys, 2, 64)] * 2).as_text()
    assert set(re.findall(r"triton_kernel_call\.(\w+_forward|attention_decode)\(", text)) == {kernel}


@pytest.mark.parametrize(
    ("architecture", "size"), [("sm_90a", 64), ("sm_86", 32), thorough("sm_80", 64), thorough("sm_86", 128)]
)
def test_bias_and_mask_for_every_score_fit_shared_memory(architecture, size, offline, built_by):
    offline(architecture)
    shapes = [(8, 16, 8, size), *[(8, 4096, 2, size)] * 2, *[(8, 8, 16, 4096)] * 2]
    types = [jax.ShapeDtypeStruct(shape, F32 if shape[-1] == 4096 else jnp.bfloat16) for shape in shapes]
    assert (
        built_by(functools.partial(jax_hopper.attention, implementation="triton"), types)[0].shared_memory <= 99 * 1024
    )
