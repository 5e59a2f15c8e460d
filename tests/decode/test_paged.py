"""`paged_attention`, held to the accuracy rule of attention over the same tokens in order."""

import functools
import re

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
from tests.decode.calls import paged
from tests.machine import KERNELS, thorough
from tests.scaling.cases import collectives

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


def _huge_queries(queries=1):
    """Far beyond float16, in which the kernel multiplies them."""
    case = paged(32, (100,), queries, stored=(E4M3, E4M3), scales=(2.0**-40, None))
    case.arrays["query"] *= 2.0**40
    return case


def _queries_of_every_size():
    """Rows of one tile lie far apart, and some are zeros. The greatest have huge scores."""
    case = paged(32, (300,), 40, stored=(E4M3, E4M3), D=128)
    sizes = np.resize([1, 2.0**-100, 0, 2.0**-20, 2.0**17, 2.0**70, 4], 40)
    case.arrays["query"] *= sizes[:, None, None].astype(jnp.bfloat16)
    return case


def _tiny_weights(queries=1):
    """One key takes nearly all the weight, and its value is zero."""
    case = paged(64, (64,), queries, stored=(E4M3, E4M3), scale=1.0)
    keys, values = np.zeros((2, 128, 2, 64))
    keys[0, :, 0], values[1:], case.arrays["query"][..., 0] = 18, 448, 1
    for name, tokens in (("key", keys), ("value", values)):
        case.call.arrays[name][0], case.arrays[f"{name}_pages"][case.arrays["page_table"][0, 0]] = tokens, tokens[:64]
    return case


RICH = {"local_window_size": (50, 0), "softcap": 6.0, "sinks": normal(4, dtype=F32)}
FLOAT8 = {"stored": (E4M3, E4M3), "scales": (np.array([0.5, -1.5], F32), np.array([0.3, 2], F32))}
CASES = {
    **{f"pages of {size}": functools.partial(paged, size, (300, 0, 1, size), D=128) for size in (16, 48, 64, 256)},
    "speculative": lambda: paged(32, (130, 3, 64), T=4, N=6, dtype=F16, D=80, Dv=32),
    "window, softcap and sinks": lambda: paged(16, (200, 20), T=2, **RICH),
    "not causal": lambda: paged(16, (90, 2, 0), T=3, is_causal=False),
    "float32 queries": lambda: paged(16, (90,), dtype=F32, stored=(jnp.bfloat16,) * 2, scale=np.array(0.2, F32)),
    "float8": lambda: paged(64, (300, 70), D=128, stored=(E4M3, E4M3), scales=(0.7, np.array([0.1, 3], F32))),
    "float8 keys alone": lambda: paged(16, (70,), T=3, stored=(E5M2, F16), dtype=F16, scales=(ints(1, 2), None)),
    "float8 with huge queries": _huge_queries,
    "float8 with tiny weights": _tiny_weights,
    **{
        f"prefill, pages of {size}": functools.partial(paged, size, (333, 70, 40), T=70, D=128)
        for size in (16, 48, 256)
    },
    "prefill, not causal": lambda: paged(16, (200, 10), T=30, is_causal=False, local_window_size=(40, 9)),
    "prefill with a window": lambda: paged(32, (400, 30), T=30, **RICH),
    "prefill in float8": lambda: paged(64, (100,), T=20, stored=(E4M3, E5M2), scales=(np.array([0.5, 1.5], F32), 0.3)),
    "prefill in float8 with huge queries": lambda: _huge_queries(20),
    "prefill in float8 with tiny weights": lambda: _tiny_weights(20),
    "prefill in float8 with queries of every size": _queries_of_every_size,
    "prefill in float8 with sinks": lambda: paged(16, (300, 9), T=20, **FLOAT8, sinks=RICH["sinks"] + 4, scale=-0.2),
    "prefill in float8, long": lambda: paged(16, (900, 333, 0), T=300, D=128, **FLOAT8),
    "prefill in float8, split": lambda: paged(256, (4000,), T=20, D=128, dtype=F16, stored=(E5M2, E4M3)),
    "prefill in float8 with a window": lambda: paged(8, (400, 30), T=30, D=80, Dv=32, **FLOAT8, **RICH),
    "prefill in float8, 192 and 128": lambda: paged(48, (400, 70), T=70, D=192, Dv=128, **FLOAT8),
    "prefill in float8, 256": lambda: paged(64, (400, 70), T=70, D=256, **FLOAT8),
    "prefill, float8 keys alone": lambda: paged(16, (70,), T=20, stored=(E5M2, F16), dtype=F16),
    "prefill, float8 rows of 24": lambda: paged(16, (70,), T=20, D=24, **FLOAT8),
    "prefill, odd pages": lambda: paged(20, (64,), T=17, D=24),
    "prefill, wide": lambda: paged(16, (200, 30), T=20, D=264, stored=(E4M3, E4M3), scales=(ints(1, 2), 0.3)),
}
_NOT_FOR_HOPPER = {
    "prefill, float8 keys alone": "both have 8 bits or are both float16",
    "prefill, float8 rows of 24": "multiples of 16, got 24",
    "prefill, odd pages": "a multiple of 8 slots, got 20",
    "prefill, wide": "up to 256, got 264",
}


@pytest.mark.parametrize("implementation", [thorough("xla"), None, *KERNELS])
@pytest.mark.parametrize("name", [thorough(name) if name.endswith(("of 48", "of 256")) else name for name in CASES])
def test_results_meet_the_accuracy_rule(name, implementation):
    if implementation == "hopper" and name in _NOT_FOR_HOPPER:
        with pytest.raises(ValueError, match=_NOT_FOR_HOPPER[name]):
            CASES[name]().check(implementation)
    else:
        CASES[name]().check(implementation)


@pytest.mark.parametrize("implementation", ["xla", *machine.KERNELS_ON_GPU])
@pytest.mark.parametrize(("stored", "dtype"), [(E4M3, jnp.bfloat16), (E5M2, jnp.bfloat16), (E4M3, F16), (E5M2, F16)])
@pytest.mark.parametrize("queries", [1, 20])
def test_every_float8_number_is_read_exactly(queries, stored, dtype, implementation):
    """Each sequence has one token, whose value is then its output. NaN and infinities are among them."""
    tokens = np.arange(256, dtype=np.uint8).view(stored).reshape(4, 1, 1, 64)
    values = tokens.repeat(32, 1)
    attend = functools.partial(jax_hopper.paged_attention, is_causal=False, implementation=implementation)
    arrays = np.ones((4, queries, 1, 64), dtype), np.zeros_like(values), values, np.arange(4)[:, None], np.ones(4, int)
    np.testing.assert_array_equal(jax.jit(attend)(*arrays).astype(F32), tokens.astype(F32).repeat(queries, 1))


@pytest.mark.parametrize("implementation", ["xla", None, *KERNELS])
@pytest.mark.parametrize("options", [{}, RICH], ids=["plain", "rich"])
@pytest.mark.parametrize("queries", [1, 20])
def test_sequence_with_a_missing_page_gives_nan_and_no_other_does(queries, options, implementation):
    case = paged(16, (80, 80, 70, 65, 96, 96, 0), T=queries, D=128, **options)
    case.arrays["page_table"] = table = case.arrays["page_table"][:, :6].copy()
    function = case.function(implementation)
    sound = jax.device_get(function(case.arrays))
    table[1, 2], table[2, 3], table[3, 4] = -1, len(case.arrays["key_pages"]), 2**31 - 1
    got = jax.device_get(function(case.arrays | {"lengths": ints(80, 80, 70, 65, 97, 96, 0)}))
    for result, want in zip(got, sound, strict=True):
        assert np.isnan(result[1:5]).all() and not np.isnan(want).any()
        np.testing.assert_array_equal(result[[0, 5, 6]], want[[0, 5, 6]])


def test_64_bit_entry_or_length_does_not_wrap_into_range():
    arrays = paged(16, (20, 20, 20)).arrays
    wide = {
        "page_table": arrays["page_table"] + np.array([[2**32], [0], [0]]),
        "lengths": np.array([20, 2**32 + 20, 20]),
    }
    output = jax.jit(lambda: jax_hopper.paged_attention(**arrays | wide))()
    assert np.isnan(output[:2]).all() and not np.isnan(output[2]).any()


def test_sequence_with_a_missing_page_adds_nothing_to_any_gradient():
    """It shares its first page with a sound one, and its second holds NaN."""
    pool = normal(3, 4, 2, 8, dtype=F32)
    pool[2] = np.nan
    arrays = {"query": normal(2, 1, 2, 8, dtype=F32), "key_pages": pool, "value_pages": pool}
    arrays |= {"scale": np.array(0.3, F32), "sinks": normal(2, dtype=F32)}

    @jax.jit
    @jax.grad
    def gradients(arrays, lengths):
        table = ints([0, 1, -1], [0, 2, -1])
        return jax_hopper.paged_attention(**arrays, page_table=table, lengths=lengths, implementation="xla")[0].sum()

    got, want = (gradients(arrays, ints(7, length)) for length in (10, 0))
    for name in arrays:
        assert np.isfinite(got[name]).all() and got[name].any()
        np.testing.assert_array_equal(got[name], want[name])


@pytest.mark.parametrize("implementation", ["xla", None])
def test_sound_table_makes_no_nan_on_the_way(implementation):
    pool = normal(2, 4, 2, 8)
    with jax.debug_nans(True):
        output = jax_hopper.paged_attention(pool, pool, pool, [[1], [-1]], [4, 0], implementation=implementation)
    assert output[0].any() and not output[1].any()


@pytest.mark.gpu("hopper")
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("implementation", ["hopper", "portable"])
def test_pages_beyond_32_bit_offsets(implementation, queries):
    case, pages = paged(64, (200,), T=queries, D=128), 2**32 // (64 * 2 * 128)
    for name in ("key_pages", "value_pages"):
        case.arrays[name] = jax.jit(lambda x: jnp.pad(x, [(pages, 0), (0, 0), (0, 0), (0, 0)]))(case.arrays[name])
    case.arrays["page_table"] = case.arrays["page_table"] % 7 + pages
    case.check(implementation)


@pytest.mark.parametrize(
    ("architecture", "name", "kernel"),
    [
        ("sm_90a", "pages of 16", "attention_decode"),
        ("sm_90a", "float8", "attention_decode"),
        ("sm_86", "pages of 256", "attention_decode"),
        ("sm_89", "prefill in float8", "portable_attention_forward"),
        thorough("sm_90a", "prefill, pages of 16", "hopper_attention_forward"),
        ("sm_90a", "prefill in float8 with a window", "hopper_attention_forward"),
    ],
)
def test_kernels_fit_and_read_the_pages_in_place(architecture, name, kernel, offline, built_by):
    offline(architecture)
    case = CASES[name]()
    assert kernel in [x.name for x in built_by(case.function("triton"), (case.arrays,))]
    text, pool = machine.lower_for_cuda(case.function("triton"), case.arrays).as_text(), case.arrays["key_pages"]
    made = re.findall(r"stablehlo\.(?!custom_call|reshape)\w+.*tensor<([\dx]+)x(?:bf16|f8\w+)>\n", text)
    assert all(np.prod([*map(int, shape.split("x"))]) < pool.size / 2 for shape in made)


def test_weakly_typed_pages_are_not_taken_for_the_querys_dtype(offline):
    pool = jnp.full((2, 16, 2, 64), 1.0)
    records = jax_hopper.explain(jax_hopper.paged_attention, normal(1, 20, 2, 64), pool, pool, ints([0, 1]), ints(30))
    assert [x.kernel for x in records] == ["portable"]


def test_gpu_without_float8_says_so(offline, built_by):
    offline("sm_80")
    with pytest.raises(ValueError, match="cannot read float8_e4m3fn on sm_80"):
        built_by((case := CASES["float8"]()).function("triton"), (case.arrays,))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_sequences_and_heads_need_no_collective(kind):
    case, heads = CASES["float8"](), P(None, None, "model")
    specs = {"query": P("data", None, "model"), "key_pages": heads, "value_pages": heads}
    specs |= {"page_table": P("data"), "lengths": P("data")}
    want = case.function("xla")(case.arrays)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu")[:4])):
        placed = {name: jax.device_put(x, specs.get(name, P())) for name, x in case.arrays.items()}
        compiled = case.function(None).lower(placed).compile()
        got = compiled(placed)
    assert not collectives(compiled)
    assert_close(got, want)


@pytest.mark.parametrize("implementation", [None, *KERNELS])
def test_vmap_x64_and_strict_promotion_change_nothing(implementation):
    case = CASES["window, softcap and sinks"]()
    want = case.function(implementation)(case.arrays)

    def one(query, table, length):
        own = {"query": query[None], "page_table": table[None], "lengths": length[None]}
        return [x[0] for x in case.function(implementation)(case.arrays | own)]

    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = jax.jit(jax.vmap(one))(*(case.arrays[name] for name in ("query", "page_table", "lengths")))
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), tuple(got), want)


def test_only_xla_has_a_gradient():
    case = paged(16, (20,), dtype=F32)

    def gradient(implementation):
        return jax.grad(lambda query: case.function(implementation)(case.arrays | {"query": query})[0].sum())

    with pytest.raises(TypeError, match=r'no derivatives\. Pass implementation="xla"'):
        gradient(None)(case.arrays["query"])
    case.call.arrays["output_grad"][:] = 1
    judge.assert_accurate(case.call, {"query": np.asarray(gradient("xla")(case.arrays["query"]))})


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"query": normal(1, 4, 64)}, ValueError, r"Expected query \[B, T, N, D\], .* got query \(1, 4, 64\)"),
        ({"value_pages": normal(5, 8, 2, 64)}, ValueError, r"value_pages \(5, 8, 2, 64\)"),
        ({"query": normal(1, 1, 3, 64)}, ValueError, "3 heads of query must be a multiple of the 2"),
        ({"query": normal(1, 1, 4, 64, dtype=jnp.float8_e4m3fnuz)}, TypeError, "query must be one of .* got .*fnuz"),
        ({"page_table": ints(0, 1)}, ValueError, r"page_table must have shape .* B = 1, got \(2,\)"),
        ({"page_table": normal(1, 3)}, TypeError, "page_table must be an array of integers"),
        ({"lengths": 20}, ValueError, r"lengths must have shape \[B\]"),
        ({"key_pages": normal(5, 16, 2, 64, dtype=E4M3), "key_scale": np.nan}, ValueError, "key_scale must be finite"),
        ({"key_scale": 2.0}, ValueError, "key_scale is for float8 pages, and key_pages is bfloat16"),
        (
            {"value_pages": normal(5, 16, 2, 64, dtype=E4M3), "value_scale": np.ones(4)},
            ValueError,
            r"value_scale must broadcast to \[K\]",
        ),
    ],
)
def test_bad_arguments_are_named(bad, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jax_hopper.paged_attention(**paged(16, (20,)).arrays | bad))


def test_no_queries_give_an_empty_output():
    arrays = paged(16, (20,)).arrays | {"query": normal(1, 0, 4, 64)}
    assert jax.jit(lambda arrays: jax_hopper.paged_attention(**arrays))(arrays).shape == (1, 0, 4, 64)


@pytest.mark.parametrize("implementation", ["xla", None, "hopper", "portable"])
def test_table_with_no_columns_holds_only_empty_sequences(implementation):
    case = paged(16, (20, 0))
    output, residual = case.function(implementation)(case.arrays | {"page_table": np.zeros((2, 0), np.int32)})
    assert np.isnan(output[0]).all() and np.isnan(residual[0]).all()
    assert not output[1].any() and (residual[1] == -np.inf).all()
