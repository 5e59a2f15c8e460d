"""`ragged_paged_attention`, held to the accuracy rule of attention over each sequence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_hopper
from tests import machine
from tests.accuracy import assert_close
from tests.attention import judge
from tests.attention.cases import F16, F32, ints, normal
from tests.decode.calls import ragged
from tests.decode.test_paged import RICH
from tests.machine import HOPPER, KERNELS, thorough
from tests.matmul.cases import E4M3
from tests.mods.judge import dense
from tests.mods.test_decoding import MODS
from tests.scaling.cases import collectives

CASES = {
    "steps and chunks": lambda: ragged(16, (300, 0, 150, 1, 40, 64, 77), (1, 0, 131, 1, 2, 64, 0), N=8, D=128),
    "only steps": lambda: ragged(48, (100, 7, 0, 49), (1, 1, 0, 1), spare=40),
    "one prefill fills every row": lambda: ragged(16, (129,), (129,), spare=0, N=2, dtype=F16),
    "pairs fill every row": lambda: ragged(16, (2, 30, 70, 9), (2, 2, 2, 2), spare=0, N=6, D=80, Dv=32),
    "one row": lambda: ragged(16, (20, 30), (0, 1), spare=0),
    "window, softcap and sinks": lambda: ragged(16, (400, 200, 30), (130, 1, 30), **RICH),
    "not causal": lambda: ragged(32, (100, 50, 70), (70, 1, 3), N=9, K=3, is_causal=False),
    "many chunks for each CTA": lambda: ragged(16, (900, 50, 700, 640), (650, 1, 3, 601), spare=900, N=32, K=8),
    "few chunks over many keys": lambda: ragged(64, (6000, 3000), (20, 9), N=2, K=1),
    "float8": lambda: ragged(16, (90, 70), (1, 40), stored=(E4M3, E4M3), scales=(0.7, np.array([0.1, 3], F32))),
}


def mixed(counts=(1, 40, 1, 70, 0, 2), spare=4):
    """The arguments of a call, and each row's sequence."""
    case = ragged(16, (80, 80, 70, 75, 33, 96), counts, D=128)
    query = normal(sum(counts) + spare, 4, 128)
    query[sum(counts) :] = np.nan
    return case.arrays | {"query": query}, np.repeat(range(7), (*counts, spare))


@functools.partial(jax.jit, static_argnames="implementation")
def attend(arrays, implementation=None):
    return jax_hopper.ragged_paged_attention(**arrays, return_residual=True, implementation=implementation)


@pytest.mark.parametrize("implementation", [thorough("xla"), None, *KERNELS])
@pytest.mark.parametrize("name", CASES)
def test_results_meet_the_accuracy_rule(name, implementation):
    CASES[name]().check(implementation)


@pytest.mark.parametrize("implementation", [thorough("xla"), None, HOPPER])
def test_a_bad_sequence_gives_nan_and_changes_no_other(implementation):
    sound, sequences = mixed()
    want = jax.device_get(attend(sound, implementation))
    assert not want[0][sequences == 6].any() and (want[1][sequences == 6] == -np.inf).all()
    for bad, name, place, value in [
        (2, "page_table", (2, 1), -1),
        (3, "page_table", (3, 4), -1),  # Only the last chunk sees it.
        (1, "lengths", 1, 2**31 - 1),
        (1, "lengths", 1, 39),
        (0, "lengths", 0, -5),
        (1, "key_pages", (sound["page_table"][1, 0], 0), np.nan),
    ]:
        arrays = sound | {name: sound[name].copy()}
        arrays[name][place] = value
        for got, theirs in zip(jax.device_get(attend(arrays, implementation)), want, strict=True):
            assert np.isnan(got[sequences == bad]).all() and not np.isnan(theirs).any()
            # How the keys are split, and so the rounding, depends on all the lengths.
            np.testing.assert_allclose(*(x[sequences != bad].astype(F32) for x in (got, theirs)), 2**-7, 2**-8)


@pytest.mark.parametrize("count", [7, 2**31 - 1])
def test_a_traced_sequence_that_overruns_the_rows_gives_nan(count):
    arrays, sequences = mixed()
    want, got = (
        attend(arrays | {"query_lengths": ints(1, 40, 1, 70, x, last)})[0] for x, last in ((0, 2), (-9, count))
    )
    assert np.isnan(got[sequences >= 5]).all()
    np.testing.assert_array_equal(got[sequences < 5], want[sequences < 5])


@pytest.mark.parametrize("implementation", [None, *KERNELS])
def test_functions_get_the_sequence_and_may_free_its_pages(implementation):
    lengths, counts = ints(150, 61, 160), ints(135, 1, 5)
    rows, (key, value) = normal(143, 4, 16), normal(2, 3, 160, 2, 16)
    places, offset = np.arange(160), lengths - counts
    is_live = (places < lengths[:, None]) & ((places < 4) | (places > offset[:, None] - 20))
    table = np.where(is_live.reshape(3, -1, 16).any(-1), np.arange(30).reshape(3, 10), -1)
    pools = [np.where(is_live[..., None, None], x, x.dtype.type("nan")).reshape(30, 16, 2, 16) for x in (key, value)]
    call = functools.partial(jax_hopper.ragged_paged_attention, **MODS, implementation=implementation)
    got = jax.jit(call)(rows, *pools, table, lengths, counts)
    is_own = np.arange(135) < counts[:, None]
    query = np.zeros((3, 135, 4, 16), rows.dtype)
    query[is_own] = rows[:141]
    want = jax.jit(lambda *x: dense(*x, is_causal=True, query_offset=offset, **MODS)["output"])(query, key, value)
    assert_close(got[:141], want[is_own])


def test_a_row_past_a_sequence_makes_no_page_count_as_seen():
    pool = normal(1, 16, 1, 8)
    output = jax.jit(jax_hopper.ragged_paged_attention, static_argnames="mask_mod")(
        normal(8, 1, 8), pool, pool, ints([-1, 0]), ints(20), ints(2), mask_mod=lambda b, h, q, k: (k > 15) | (q > 19)
    )
    assert np.isfinite(output).all() and output[:2].all()


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_heads_need_no_collective(kind):
    arrays, heads = mixed()[0], P(None, None, "model")
    specs, want = {"query": P(None, "model"), "key_pages": heads, "value_pages": heads}, attend(arrays)[0]
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (kind,), devices=jax.devices("cpu")[:2])):
        placed = {name: jax.device_put(x, specs.get(name, P())) for name, x in arrays.items()}
        compiled = attend.lower(placed).compile()
        got = compiled(placed)[0]
    assert not collectives(compiled)
    assert_close(got, want)


@pytest.mark.parametrize("name", ["query", "page_table", "lengths", "query_lengths"])
def test_explicitly_sharded_sequences_are_sent_to_shard_map(name):
    arrays = mixed()[0]
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])):
        arrays[name] = jax.device_put(arrays[name], P("x"))
        with pytest.raises(ValueError, match=f"and {name} is .*@x.* inside shard_map"):
            attend(arrays)


@pytest.mark.parametrize("implementation", [None, HOPPER])
def test_vmap_x64_and_strict_promotion_change_nothing(implementation):
    arrays = mixed()[0]
    counts = np.stack([arrays["query_lengths"], ints(1, 1, 0, 3, 0, 50)])
    want = np.stack([attend(arrays | {"query_lengths": x}, implementation)[0] for x in counts])
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = jax.jit(jax.vmap(lambda x: attend(arrays | {"query_lengths": x}, implementation)[0]))(
            counts.astype(np.int64)
        )
    assert_close(got, want)


def test_only_xla_has_a_gradient():
    case = ragged(16, (20, 50), (1, 9), dtype=F32)

    def gradient(implementation):
        return jax.jit(jax.grad(lambda query: case.function(implementation)(case.arrays | {"query": query})[0].sum()))

    with pytest.raises(TypeError, match="ragged_paged_attention have no derivatives"):
        gradient(None)(case.arrays["query"])
    case.call.arrays["output_grad"][:] = 1
    judge.assert_accurate(case.call, {"query": np.asarray(gradient("xla")(case.arrays["query"]))})


def test_a_function_that_gives_nan_past_the_end_spoils_no_gradient():
    pool, lengths = normal(2, 16, 1, 8).astype(F32), ints(20)

    def total(pool):
        options = {"score_mod": lambda score, b, h, q, k: score + jnp.log(20.0 - q), "implementation": "xla"}
        query = normal(8, 1, 8).astype(F32)
        return jax_hopper.ragged_paged_attention(query, pool, pool, ints([1, 0]), lengths, ints(2), **options).sum()

    gradient = jax.jit(jax.grad(total))(pool)
    assert np.isfinite(gradient).all() and gradient.any()


def test_one_call_takes_the_decode_kernel_and_the_hopper_kernel_with_full_tiles(unbuilt):
    shapes = {"query": (1088, 32, 128), **dict.fromkeys(("key_pages", "value_pages"), (999, 16, 8, 128))}
    arrays = {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in shapes.items()}
    arrays |= {
        "page_table": np.zeros((65, 512), np.int32),
        **dict.fromkeys(("lengths", "query_lengths"), ints(*[0] * 65)),
    }
    steps, chunks = jax_hopper.explain(attend, arrays)
    assert (steps.kernel, chunks.kernel, chunks.config.packs_gqa) == ("decode", "hopper", True)
    assert chunks.shapes["query"].shape[1] * 4 == chunks.config.block_m
    lowered = machine.lower_for_cuda(attend, arrays)
    assert "while" not in lowered.as_text()
    # The queries are read in place: the one array of the chunks' size that a kernel touches is its result.
    padded = "x".join(map(str, chunks.shapes["query"].shape))
    calls = [line for line in lowered.as_text().splitlines() if "custom_call" in line]
    assert sum(line.count(f"<{padded}xbf16>") for line in calls) == 1


@pytest.mark.parametrize(("tokens", "batch"), [(0, 2), (5, 0), (0, 0)])
def test_no_rows_or_no_sequences_give_zeros(tokens, batch):
    pool, none = normal(2, 16, 2, 8), np.zeros(batch, np.int32)
    output = jax.jit(jax_hopper.ragged_paged_attention)(
        normal(tokens, 4, 8), pool, pool, np.zeros((batch, 2), np.int32), none, none
    )
    assert output.shape == (tokens, 4, 8) and not output.any()


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"query": normal(6, 1, 4, 128)}, ValueError, r"Expected query \[tokens, N, D\]"),
        ({"page_table": ints(0, 1)}, ValueError, r"page_table must have shape \[B, pages_per_sequence\], got"),
        ({"query_lengths": ints(1, 2)}, ValueError, r"query_lengths must have shape \[B\] = \(6,\)"),
        ({"query_lengths": np.ones(6)}, TypeError, "query_lengths must be an array of integers"),
        ({"query_lengths": [1, -1, 0, 0, 0, 0]}, ValueError, "must not be negative, got -1 for sequence 1"),
        ({"query_lengths": ints(60, 60, 0, 0, 0, 0)}, ValueError, "add up to 120, but query has 118 rows"),
        ({"query_lengths": np.full(6, 2**62)}, ValueError, f"add up to {6 * 2**62}"),
        ({"query_lengths": ints(0, 0, 0, 0, 34, 0)}, ValueError, "sequence 4 has a length of 33 and 34 in query_len"),
        ({"mask_mod": lambda b, h, q, k: 1.0}, TypeError, "mask_mod must return one bool"),
    ],
)
def test_bad_arguments_are_named(bad, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jax_hopper.ragged_paged_attention(**mixed()[0] | bad))


def test_lengths_on_a_device_are_checked_too():
    with pytest.raises(ValueError, match="add up to 180"):
        jax_hopper.ragged_paged_attention(**mixed()[0] | {"query_lengths": jnp.full(6, 30)})
