"""The functions in the Hopper kernels, whose ways through a block differ with the head size and the slope."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from jax_hopper.ops import tuning
from tests.accuracy import assert_close, gradients
from tests.attention.cases import dropout
from tests.machine import HOPPER, lower_for_cuda, thorough
from tests.mods import draws, test_decoding
from tests.mods.cases import CASES, causal, learned, learned_arrays, normal, relative
from tests.mods.judge import Case, dense
from tests.scaling import rings

BF16 = {"dtype": jnp.bfloat16, "precision": None}
on_hopper = pytest.mark.parametrize("implementation", [HOPPER])


def alibi(score, b, h, q, k):
    return score + (k - q) / (16.0 * (1 + h))


def steep(score, b, h, q, k):
    """Its slope has either sign and is far above 1. The divisor reads as 0 for a query past the end."""
    return jnp.where(k % 2 == 0, 6.0, -5.0) * score / jnp.sqrt(q / 999 + 1)


def _in_bfloat16(case):
    return dataclasses.replace(case, call=case.call | BF16) if case.dtype == np.float32 else case


@on_hopper
@pytest.mark.parametrize("name", [name for name in CASES if name != "learned, float32"])
def test_every_case_obeys_the_accuracy_rule(name, implementation):
    _in_bfloat16(CASES[name]()).check(implementation)


LONG = {
    "mask, pairs of CTAs": ({"mask_mod": causal}, {"T": 1100, "D": 128}),
    "mask, 256": ({"mask_mod": lambda b, h, q, k: (k <= q) & (q - k < 90 + 200 * h)}, {"T": 500, "D": 256}),
    "term, float16": ({"score_mod": alibi, "mask_mod": causal}, {"T": 300, "D": 128, "dtype": np.float16}),
    "term, 192": ({"score_mod": alibi}, {"T": 300, "D": 192, "Dv": 128, "is_causal": True}),
    "slope, 64": ({"score_mod": steep, "mask_mod": causal}, {"T": 300, "D": 64}),
    "slope, 128": ({"score_mod": steep, "mask_mod": causal}, {"T": 300, "D": 128, "softcap": 5.0}),
    "slope, 256": ({"score_mod": steep}, {"T": 300, "D": 256}),
}


@on_hopper
@pytest.mark.parametrize("name", LONG)
def test_long_sequences_obey_the_accuracy_rule(name, implementation):
    mods, call = LONG[name]
    Case(lambda: mods, call={"batch": (1,), "K": 1, **call}).check(implementation)


def narrow_and_many(flags, levels, gains):
    """More operands than come as vectors, and some of under 32 bits."""

    def score_mod(s, b, h, q, k):
        terms = (levels[h, k] * gains[b, q], jnp.where(flags[k], s, -s), *(q % x * (k % x) / x**2 for x in (3, 5, 7)))
        return sum(terms) + jnp.exp(-jnp.abs(q - k) / 9) * s + (q - k) % 4 / (1 + h)

    return {"score_mod": score_mod, "mask_mod": lambda b, h, q, k: (flags[k] | ~flags[q]) & (q % 9 != k % 9)}


def _many(**call):
    arrays = {"flags": normal(700) > 0, "levels": (2 * normal(2, 700)).astype(np.int8)}
    return Case(narrow_and_many, arrays | {"gains": normal(2, 700, dtype=jnp.bfloat16) / 4}, call)


def _relative(**call):
    return Case(relative, {"table": normal(2, 2500)}, {"K": 1, **call})


def _learned_by_distance(**call):
    def mods(rates, buckets, gain):
        """Where a key comes after its query, the logarithm and its slope are NaN."""

        def score_mod(s, b, h, q, k):
            return s - jnp.log(1 + rates[h] * (q - k)) * gain + buckets[jnp.minimum((q - k) // 8, 5), h]

        return {"score_mod": score_mod}

    arrays = {"rates": np.array([0.3, 2], np.float32), "buckets": normal(6, 2, dtype=jnp.bfloat16), "gain": normal()}
    return Case(mods, arrays, {"K": 1, **call})


def _padded():
    case = _relative(T=200, D=128, query_seq_lengths=np.array([200, 70]), key_value_seq_lengths=np.array([131, 200]))
    case.primals["key"][0, 131:] = case.primals["value"][0, 131:] = np.nan
    case.primals["query"][1, 70:] = case.cotangents["output"][1, 70:] = np.nan
    return case


VECTORS = {
    "by distance, pairs of CTAs": lambda: _relative(batch=(1,), T=1100, S=1200, D=128),
    "by distance, offsets": lambda: _relative(T=130, S=420, D=64, query_offset=np.array([290, 7])),
    "by distance, 256": lambda: _relative(T=330, S=200, D=256),
    "by distance, spare rows": lambda: Case(lambda: {"score_mod": alibi}, call={"T": 170, "D": 256, "is_causal": True}),
    "learned slopes and buckets": lambda: _learned_by_distance(T=200, S=330, D=72, query_offset=130, is_causal=True),
    "learned, beside other options": lambda: _learned_by_distance(
        T=330, D=32, is_causal=True, bias=normal(2, 1, 330), sinks=normal(2), softcap=5.0, return_residual=True
    ),
    "learned, float16 and a whole bias": lambda: _learned_by_distance(
        T=140, D=64, is_causal=True, bias=normal(140, 140), dtype=np.float16
    ),
    "learned, with padding": _padded,
    "narrow and many": lambda: _many(T=200, S=150, D=128),
    "too few queries for vectors": lambda: _many(T=40, S=700, D=64),
}


@on_hopper
@pytest.mark.parametrize("name", VECTORS)
def test_operands_obey_the_accuracy_rule_however_they_come(name, implementation):
    VECTORS[name]().check(implementation)


@pytest.mark.parametrize(
    "sizes", [(128, 128), *map(thorough, [(32, 32), (64, 64), (192, 128), (128, 256), (256, 256)])]
)
def test_the_most_vectors_fit_shared_memory_beside_every_option(sizes, built_by):
    ids, lengths = np.zeros((2, 700), np.int32), np.array([600, 700])
    options = {"segment_ids": ids, "key_value_seq_lengths": lengths, "bias": normal(2, 1, 700), "sinks": normal(2)}
    case = _many(T=700, D=sizes[0], Dv=sizes[1], local_window_size=(jnp.int32(99), 0), **options)
    primals = {name: case.primals[name] for name in ("query", "key", "value")}

    def attend(arrays):
        return case.function("hopper")(case.primals | arrays)

    built = {x.name: x.shared_memory for x in built_by(case.both(attend), (primals, case.cotangents))}
    assert max(built["hopper_attention_forward"], built["hopper_attention_backward"]) <= 227 * 1024


def test_the_diagonal_sums_fit_shared_memory_beside_many_vectors(built_by):
    def mods(table):
        return {"score_mod": lambda s, b, h, q, k: s + table[h, k - q + 200] + (k - q) / 16}

    options = {"segment_ids": np.zeros((2, 200), np.int32), "key_value_seq_lengths": np.array([90, 200]), **dropout()}
    case = Case(mods, {"table": normal(2, 400)}, {"T": 200, "D": 128, **options})
    built = built_by(case.both(case.function("hopper")), (case.primals, case.cotangents))
    assert sum("diagonal" in x.name and x.shared_memory <= 227 * 1024 for x in built) == 2


@pytest.mark.parametrize(
    ("size", "kernel"), [(128, "hopper_attention_diagonal_sums"), (256, "portable_attention_table_grad")]
)
def test_what_is_learned_by_distance_takes_two_passes(size, kernel, launched):
    case = _relative(T=200, D=size)
    lower_for_cuda(case.both(case.function("hopper")), case.primals, case.cotangents)
    passes = [x["name"] for x in launched if re.search("diagonal|portable", x["name"])]
    assert len(passes) == 2 and passes[-1] == kernel


@on_hopper
def test_a_nan_that_is_seen_spoils_the_table_of_its_head_alone(implementation):
    case = _relative(T=200, D=128)
    case.primals["query"][1, 77, 1] = np.nan
    grad = case.with_gradients(case.function(implementation))["table"]
    assert np.isfinite(grad[0]).all() and np.isnan(grad[1, 1250])


@on_hopper
def test_a_table_has_the_same_gradient_in_every_run(implementation):
    case = _learned_by_distance(T=2100, D=128, is_causal=True)
    run = jax.jit(case.both(case.function(implementation)))
    assert len({np.asarray(run(case.primals, case.cotangents)["buckets"]).tobytes() for _ in range(20)}) == 1


@on_hopper
def test_split_keys_read_their_own_distances(implementation):
    with tuning.override({"attention.hopper.splits": 3}):
        VECTORS["by distance, offsets"]().check(implementation)


@on_hopper
def test_split_keys_leave_out_the_padding(implementation):
    with tuning.override({"attention.hopper.splits": 3}):
        CASES["padding"]().check(implementation)


@on_hopper
@pytest.mark.parametrize("seed", [0, 1, *map(thorough, range(2, 8))])
def test_random_functions(seed, implementation):
    rng = np.random.default_rng(seed)
    call = {"T": int(rng.integers(70, 300)), "S": int(rng.integers(70, 300)), "K": 1, "D": (64, 128)[seed % 2]}
    Case(*draws.mods(rng), call).check(implementation)


@on_hopper
def test_ring(implementation):
    case = Case(learned, learned_arrays(length=256), {"batch": (1,), "T": 256, "K": 1})
    case.check(implementation, rings.mapped(2, "zigzag"))


@on_hopper
def test_dropout_is_as_through_xla(implementation):
    def both(name):
        def attend(query, key, value, table):
            return jax_hopper.attention(query, key, value, **relative(table), implementation=name, **dropout())

        return jax.jit(gradients(attend))(*normal(3, 1, 200, 2, 128, dtype=jnp.bfloat16), normal(2, 2500))

    assert_close(both(implementation), both("xla"))


@on_hopper
def test_paged_prefill(implementation):
    *arrays, options, is_live = test_decoding.cache(30)
    query, key, value = (x.astype(jnp.bfloat16) for x in arrays)
    table = np.where(is_live.reshape(2, 10, -1).any(-1), np.arange(20).reshape(2, 10), -1)
    pools = (x.reshape(20, -1, *x.shape[2:]) for x in (key, value))
    attend = jax.jit(lambda *x: jax_hopper.paged_attention(*x, **test_decoding.MODS, implementation=implementation))
    want = jax.jit(lambda *x: dense(*x, **options)["output"])(query, key, value)
    assert_close(attend(query, *pools, table, test_decoding.LENGTHS), want)


@pytest.mark.gpu("hopper")
def test_tangent_takes_the_portable_kernel_and_is_right():
    Case(lambda: {"score_mod": alibi, "mask_mod": causal}).check_derivatives("triton", ["forward"])


@pytest.mark.parametrize("options", [{"dtype": jnp.float16}, dropout()], ids=["float16", "dropout"])
def test_a_slope_that_the_kernel_cannot_keep_takes_the_portable_kernel(options, offline):
    x = jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.bfloat16)
    for score_mod, kernel in (alibi, "hopper"), (steep, "portable"):
        [record] = jax_hopper.explain(lambda x, f=score_mod: jax_hopper.attention(x, x, x, score_mod=f, **options), x)
        assert record.kernel == kernel
