"""The routes for short sequences, for wide heads and for float32."""

import functools

import jax
import numpy as np
import pytest

import jax_hopper
from tests import machine
from tests.attention import cases, judge, reference
from tests.attention.cases import CASES, F16, F32, alike, coin, dropout, everything, ints, normal, poisoned
from tests.attention.judge import random_call
from tests.attention.routes import on_hopper, quick_to_interpret
from tests.decode.calls import contiguous
from tests.mods import cases as mods
from tests.mods.judge import Case

SHORT = {
    "8": lambda: random_call((9,), 8, N=3),
    "24, causal": lambda: random_call((3,), 24, N=4, K=2, D=128, dtype=F16, is_causal=True, return_residual=True),
    "64": lambda: random_call((2,), 64, D=40, Dv=72),
    "128 keys": lambda: random_call((2,), 20, 128, D=40, mask=coin(2, 1, 20, 128)),
    "100 keys, float32": lambda: everything(30, 100, K=2, D=80, dtype=F32),
    "small masks": lambda: random_call((3,), 9, 40, mask=coin(3, 2, 9, 40)),
    "one key": CASES["lengths129_1"],
    "many queries": lambda: random_call((1,), 700, 50, N=2, K=1, D=32),
    "wide": lambda: random_call((2,), 20, 37, D=320, Dv=100),
    "everything": lambda: everything(50, 60, N=8, D=24),
    "everything, float32": lambda: everything(20, 30, D=24, dtype=F32),
    "bias by key": lambda: random_call((4,), 30, bias=normal(4, 2, 1, 30)),
    "padding": lambda: poisoned(batch=(4,), T=20, **cases.lengths(ints(20, 3, 0, 9), ints(1, 20, 7, 0))),
    "hidden row": CASES["hidden_row"],
    "huge logits": CASES["huge_logits"],
    "low logits": lambda: cases.shifted(-65536, T=60, is_causal=True),
    "alike": lambda: alike(0.05, T=64, is_causal=True),
    "alike, float32": lambda: alike(0.05, T=60, N=2, dtype=F32, precision="highest", sinks=normal(2, dtype=F32) - 9),
    "learned scale": CASES["learned_scale_sharp"],
}


@on_hopper
@pytest.mark.parametrize(
    "name", quick_to_interpret(SHORT, "many queries", "everything, float32", "padding", "small masks")
)
def test_short_sequences_meet_the_accuracy_rule(name, chosen):
    call = SHORT[name]()
    assert chosen(call) == {"short"}
    judge.check(call, "triton")


@on_hopper
def test_nan_in_a_short_sequence_reaches_no_other(chosen):
    call = random_call((4,), 8)
    sound = judge.run(call, "triton")
    for array in call.arrays.values():
        array[1] = np.nan
    for name, got in judge.run(call, "triton").items():
        assert np.isnan(got[1].astype(F32)).all()
        np.testing.assert_array_equal(np.delete(got, 1, 0), np.delete(sound[name], 1, 0))


@on_hopper
@pytest.mark.parametrize("sizes", [{"T": 40}, {"T": 40, "S": 140, "D": 264}])
def test_traced_mask_that_is_meant_as_a_bias_gives_nothing_finite(sizes, chosen):
    mask = np.where(coin(40, sizes.get("S", 40)), 0, -np.inf).astype(F32)
    got = judge.run(random_call((1,), N=1, **sizes, mask=mask), "triton")
    assert all(np.isnan(x.astype(F32)).all() for x in got.values())


WIDE = {
    "512, causal": lambda: random_call((1,), 300, N=4, K=2, D=512, is_causal=True, return_residual=True),
    "576 and 512": lambda: random_call((2,), 70, 270, N=2, K=1, D=576, Dv=512, dtype=F16),
    "window": lambda: random_call((1,), 400, 520, N=1, D=40, Dv=264, local_window_size=(60, 9), query_offset=-140),
    "everything": lambda: everything(D=264, Dv=24),
    "everything, float32": lambda: everything(140, 200, D=136, dtype=F32),
    "padding": lambda: poisoned(T=200, N=1, D=320, **cases.lengths(ints(129, 64), ints(70, 150))),
    "low logits": lambda: cases.shifted(-65536, batch=(1,), N=1, D=320, is_causal=True),
    "alike": lambda: alike(0.05, T=64, S=3000, N=1, D=512),
    "alike, float32": lambda: alike(0.05, T=140, N=1, D=160, dtype=F32, precision="highest"),
}


# Without gradients, these are packed or split.
INFERENCE = {
    "wide": (
        "materialized",
        lambda: random_call((2,), 20, 300, N=8, K=2, D=264, is_causal=True, query_offset=ints(280, 9)),
    ),
    "wide, float32": (
        "materialized",
        lambda: random_call((1,), 40, 300, N=4, K=1, D=136, dtype=F32, local_window_size=(90, 3), query_offset=200),
    ),
    "wide, mask by head": (
        "materialized",
        lambda: random_call((1,), 30, 140, N=4, K=2, D=264, mask=coin(4, 1, 140), return_residual=True, **dropout()),
    ),
    "wide, padding": (
        "materialized",
        lambda: poisoned(T=20, S=200, N=2, K=1, D=320, **cases.lengths(ints(20, 7), ints(0, 133))),
    ),
    "float32": (
        "decode",
        lambda: random_call((2,), 24, 1100, N=2, K=1, D=32, dtype=F32, is_causal=True, query_offset=ints(1076, 40)),
    ),
    "many rows, float32": ("decode", lambda: everything(12, 300, N=8, D=192, dtype=F32)),
    "64 rows, float32": ("decode", lambda: random_call((2,), 16, 300, N=4, K=1, D=80, dtype=F32)),
    "one query, 512": ("decode", lambda: random_call((2,), 1, 700, N=4, K=2, D=512)),
    "one query, 512, float32": ("decode", lambda: random_call((2,), 1, 300, D=512, dtype=F32, mask=coin(2, 1, 1, 300))),
    "576 and 512": ("decode", lambda: random_call((1,), 8, 3000, N=32, K=1, D=576, Dv=512, return_residual=True)),
    "odd size": ("decode", lambda: random_call((1,), 60, 1030, N=1, D=20, return_residual=True)),
    "everything, float32": ("decode", lambda: everything(30, 1030, N=2, D=24, dtype=F32)),
}


@on_hopper
@pytest.mark.parametrize("name", quick_to_interpret(INFERENCE, "wide, float32", "wide, mask by head", "odd size"))
def test_few_queries_without_gradients_meet_the_accuracy_rule(name, chosen):
    kernel, call = INFERENCE[name][0], contiguous(INFERENCE[name][1]())
    assert {x.kernel for x in jax_hopper.explain(call.function("triton"), call.arrays)} == {kernel}
    call.check("triton")


def with_small_chunks(monkeypatch, fewest_tiles):
    from jax_hopper.kernels.attention.materialized import chunks

    of = chunks.of
    monkeypatch.setattr(chunks, "of", lambda *sizes: of(*sizes[:3], 0, fewest_tiles))


@on_hopper
@pytest.mark.parametrize("name", quick_to_interpret(WIDE, "everything, float32", "padding"))
def test_wide_heads_meet_the_accuracy_rule(name, chosen):
    call = WIDE[name]()
    assert chosen(call) == {"materialized"}
    judge.check(call, "triton")


# Each head has three tiles. The last chunk is short of a tile, or of a GQA group.
CHUNKS = {
    "part of a group": (4, {"is_causal": True}),
    "part of a group, from lists": (4, {"segment_ids": cases.documents(130, 140)[None], "is_causal": True}),
    "whole groups": (12, {"local_window_size": 100}),
}


@on_hopper
@pytest.mark.parametrize("name", quick_to_interpret(CHUNKS, "part of a group, from lists"))
def test_wide_heads_in_several_chunks_meet_the_accuracy_rule(name, chosen, monkeypatch):
    tiles, options = CHUNKS[name]
    with_small_chunks(monkeypatch, tiles)
    judge.check(random_call((1,), 270, N=6, K=3, D=24, Dv=264, **options), "triton")


def test_wide_heads_take_memory_that_grows_linearly(launched):
    def stored_blocks(length):
        launched.clear()
        query = jax.ShapeDtypeStruct((1, length, 8, 512), F16)
        machine.lower_for_cuda(jax.grad(lambda x: jax_hopper.attention(x, x, x).astype(F32).sum()), query)
        return max(x.size for call in launched for x in call["out_type"])

    assert stored_blocks(2**17) <= 4 * stored_blocks(2**15)


@on_hopper
@pytest.mark.parametrize("sizes", [{"T": 40}, machine.thorough({"T": 150, "D": 264})])
def test_functions_meet_the_accuracy_rule(sizes, chosen):
    Case(mods.learned, mods.learned_arrays(length=sizes["T"]), sizes).check("triton")


FLOAT32 = {
    "causal": functools.partial(random_call, (2,), 700, N=4, K=2, D=128, is_causal=True, return_residual=True),
    "one query": functools.partial(random_call, (2,), 1, 200, D=40),
    "70 keys": functools.partial(random_call, (2,), 66, 70, N=4, K=2, D=128, is_causal=True),
    "odd sizes": functools.partial(random_call, (), 129, 600, N=3, K=1, D=75, Dv=7),
    "wide values": functools.partial(random_call, (1,), 520, 130, D=20, Dv=100, local_window_size=(200, 9)),
    "everything": functools.partial(everything, D=40),
    "everything, 128": functools.partial(everything, D=128),
    "bias by key": functools.partial(random_call, (2,), 150, 270, bias=normal(2, 2, 1, 270, dtype=F32), **dropout()),
    "low logits": functools.partial(cases.shifted, -65536, is_causal=True),
    "alike": functools.partial(alike, 0.05, T=128, S=20000, N=1, D=128),
    "alike, with sinks": functools.partial(alike, 0.05, T=200, softcap=9.0, sinks=normal(4, dtype=F32) - 9),
    **{
        f"NaN {name}": functools.partial(poisoned, **cases.PADDED[name])
        for name in ("past_lengths_long", "between_ranges", "at_negative_ids", "under_a_mask")
    },
}


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("name", FLOAT32)
def test_float32_meets_the_accuracy_rule(name, chosen):
    call = FLOAT32[name](dtype=F32)
    assert chosen(call) == {"float32"}
    judge.check(call, "triton")


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize(("queries", "keys", "size"), [(128, 16384, 128), (16384, 128, 128), (2048, 2048, 64)])
def test_long_float32_sums_are_nearly_as_accurate_as_the_portable_kernels(queries, keys, size):
    """Terms of one sign show what tensor cores lose as they truncate."""
    call = random_call((1,), queries, keys, N=1, D=size, dtype=F32)
    for name in ("value", "output_grad"):
        call.arrays[name] += 1
    want, got, portable = (
        reference.attention(call.arrays, {}, None),
        *(judge.run(call, x) for x in ("triton", "portable")),
    )
    for name in got:
        error, other = (np.linalg.norm(x[name] - want[name]) / np.linalg.norm(want[name]) for x in (got, portable))
        assert error <= max(1.5 * other, 1e-5), name
