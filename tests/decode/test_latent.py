"""A latent cache, whose values are the first columns of its keys."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_hopper
from tests.accuracy import assert_close
from tests.attention.cases import F16, F32, normal
from tests.decode import calls
from tests.decode.calls import latent
from tests.machine import HOPPER, PORTABLE, lower_for_cuda, thorough
from tests.matmul.cases import E4M3
from tests.scaling.cases import collectives
from tests.toolchain import h100

SMALL = {"N": 4, "D": 72, "Dv": 40}
CASES = {
    "DeepSeek": lambda: latent(64, (700, 0, 1, 64, 333)),
    "128 heads": lambda: latent(64, (1100, 70), N=128),
    "one sequence": lambda: latent(256, (2100,), N=20),
    "speculative, pages of 16": lambda: latent(16, (130, 2, 64), T=3, N=40, dtype=F16),
    "values are the whole key": lambda: latent(32, (200, 20), D=512),
    "a part is empty": lambda: latent(24, (200, 20), D=360, Dv=300),
    "288 and 256": lambda: latent(48, (300, 49), T=2, D=288, Dv=256, is_causal=False, scale=-0.05),
    "narrow": lambda: latent(8, (150, 7), **SMALL, scale=np.array(0.2, F32)),
    "window, softcap and sinks": lambda: latent(
        16, (400, 20), T=5, **SMALL, local_window_size=(150, 0), softcap=6.0, sinks=normal(4, dtype=F32)
    ),
    "huge scores": lambda: latent(64, (300,), **SMALL, scale=300.0),
    "prefill": lambda: latent(32, (333, 70, 40), T=70, **SMALL),
    "ragged": lambda: calls.ragged(16, (200, 90, 0, 5), (1, 40, 0, 2), K=1, **SMALL, value_size=SMALL["Dv"]),
    "ragged, 128 heads": lambda: calls.ragged(16, (200, 90, 5), (1, 9, 2), N=128, K=1, D=72, Dv=40, value_size=40),
    "very many sequences": lambda: latent(8, np.arange(1030) % 11, **SMALL),
}
# Each with what the latent kernel takes instead.
FOR_OTHER_KERNELS = {
    "both bfloat16": lambda: latent(16, (90, 3), **SMALL, stored=(E4M3, E4M3), scales=(0.7, 0.7)),
    "one head": lambda: latent(16, (90,), **SMALL, K=2),
    "a multiple of 8 up to 576": lambda: latent(16, (90,), N=4, D=20, Dv=7),
    "a multiple of 8 slots": lambda: latent(20, (90,), T=17, **SMALL),
}


@pytest.mark.parametrize("implementation", [thorough("xla"), None, HOPPER])
@pytest.mark.parametrize("name", CASES)
def test_results_meet_the_accuracy_rule(name, implementation):
    CASES[name]().check(implementation)


@pytest.mark.parametrize("implementation", ["xla", None, PORTABLE])
@pytest.mark.parametrize("name", FOR_OTHER_KERNELS)
def test_other_kernels_meet_it_too(name, implementation):
    FOR_OTHER_KERNELS[name]().check(implementation)


def _records(case):
    return jax_hopper.explain(case.function(None), case.arrays)


@pytest.mark.parametrize("name", CASES)
def test_the_latent_kernel_takes_each_case(name, offline):
    assert {x.kernel for x in _records(CASES[name]())} == {"latent"}


@pytest.mark.parametrize("name", FOR_OTHER_KERNELS)
def test_explain_says_why_it_takes_no_other(name, offline):
    [record] = _records(FOR_OTHER_KERNELS[name]())
    assert record.kernel not in ("latent", "xla") and name in record.reasons[0]


def test_a_ragged_batch_of_many_heads_takes_memory_only_for_its_own_rows(unbuilt):
    """As many as 64 sequences may each have a short chunk, so long chunks would be mostly padding."""
    query, pool = (jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in ((128, 128, 576), (64, 64, 1, 576)))
    table, lengths = (jax.ShapeDtypeStruct(x, jnp.int32) for x in ((64, 8), (64,)))
    attend = functools.partial(jax_hopper.ragged_paged_attention, value_size=512)
    text = lower_for_cuda(attend, query, pool, None, table, lengths, lengths).as_text()
    sizes = [math.prod(map(int, x.split("x"))) for x in re.findall(r"tensor<([\dx]+)xbf16>", text)]
    assert max(sizes) == math.prod(query.shape)


def test_a_function_takes_another_kernel(offline):
    case = CASES["narrow"]()
    case.options["mask_mod"] = lambda b, h, q, k: k > 3
    [record] = _records(case)
    assert (record.kernel, *record.reasons) == ("decode", "the latent kernel takes no mask_mod.")


@pytest.mark.parametrize("implementation", [None, HOPPER])
def test_nan_or_a_missing_page_spoils_no_other_sequence(implementation):
    case = latent(16, (80, 300, 70, 65, 96), T=2)
    function, table = case.function(implementation), case.arrays["page_table"]
    sound = jax.device_get(function(case.arrays))
    case.arrays["key_pages"][table[1, 2], 3] = case.arrays["query"][2] = np.nan
    table[3, 1] = -1
    for result, want in zip(jax.device_get(function(case.arrays)), sound, strict=True):
        assert np.isnan(result[1:4]).all() and not np.isnan(want).any()
        np.testing.assert_array_equal(result[[0, 4]], want[[0, 4]])


@pytest.mark.parametrize("implementation", [None, HOPPER])
def test_scanned_layers_under_vmap_agree_with_xla(implementation):
    arrays = latent(16, (200, 30), **SMALL).arrays

    @functools.partial(jax.jit, static_argnums=0)
    def model(implementation):
        def layer(query, pool, table, length):
            output = jax_hopper.paged_attention(
                query[None], pool, None, table[None], length[None], value_size=40, implementation=implementation
            )
            return query.at[..., :40].add(output[0])

        def step(query, pool):
            return jax.vmap(layer, (0, None, 0, 0))(query, pool, arrays["page_table"], arrays["lengths"]), None

        return jax.lax.scan(step, arrays["query"], jnp.stack([arrays["key_pages"], -arrays["key_pages"]]))[0]

    assert_close(model(implementation), model("xla"))


def test_the_program_for_an_h100_copies_no_page_and_pads_no_output(offline):
    arrays = CASES["DeepSeek"]().arrays
    text = h100.compiled(
        lambda query, pool, *others: jax_hopper.paged_attention(query, pool, None, *others, value_size=512),
        *(arrays[name] for name in ("query", "key_pages", "page_table", "lengths")),
    ).as_text()
    assert "hopper_attention_latent" in text
    assert set(re.findall(r"= bf16\[\S* ([\w-]+)\(", text)) <= {"parameter", "bitcast", "get-tuple-element"}


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_sequences_and_heads_share_the_pool_with_no_collective(kind):
    case = CASES["narrow"]()
    specs = {"query": P("data", None, "model"), "page_table": P("data"), "lengths": P("data")}
    want = case.function("xla")(case.arrays)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu")[:4])):
        placed = {name: x if x is None else jax.device_put(x, specs.get(name, P())) for name, x in case.arrays.items()}
        compiled = case.function(None).lower(placed).compile()
        got = compiled(placed)
    assert not collectives(compiled)
    assert_close(got, want)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"value_size": None}, ValueError, "either value_pages or, for a latent cache, value_size"),
        ({"value_pages": normal(1, 8, 1, 40)}, ValueError, "either value_pages or"),
        ({"value_size": 73}, ValueError, "value_size must be from 1 to the 72 columns of key_pages, got 73"),
        ({"value_size": 0}, ValueError, "got 0"),
        ({"value_size": 40.0}, TypeError, "value_size must be"),
        ({"value_scale": 2.0}, ValueError, "no value_scale, since key_scale serves"),
    ],
)
def test_bad_arguments_are_named(bad, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jax_hopper.paged_attention(**CASES["narrow"]().arrays | {"value_size": 40} | bad))
