"""The XLA form on inputs so long that it takes their queries in blocks. Small blocks stand in for long inputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_hopper
from jax_hopper.spec.attention import query_blocks
from tests import derivatives
from tests.accuracy import assert_close, gradients
from tests.attention import judge
from tests.attention.cases import CASES, F32, normal
from tests.machine import thorough
from tests.programs import calls
from tests.scaling import rings, test_ring
from tests.scaling.cases import collectives

QUICK = ("nan_past_lengths_long", "window(8, 0)", "alike_token")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(query_blocks, "MOST_SCORES", 0)
    monkeypatch.setattr(query_blocks, "FEWEST_ROWS", 8)
    # The size of a block is no part of any key.
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("name", [name if name in QUICK else thorough(name) for name in CASES])
def test_blocks_meet_the_accuracy_rule(name, small_blocks):
    judge.check(CASES[name](), "xla")


@pytest.mark.thorough
def test_blocks_meet_it_in_a_ring(small_blocks):
    judge.check(test_ring.RINGS["learned scale"](44), None, rings.mapped(2, "contiguous"))


@pytest.mark.thorough
def test_blocks_have_every_derivative(small_blocks):
    call = judge.random_call((1,), 21, D=8, dtype=F32, precision="highest", is_causal=True, bias=normal(21, dtype=F32))
    judge.check_derivatives(call, None)


def test_gradient_that_many_blocks_share_is_summed_in_float32(small_blocks):
    """In bfloat16, a sum of equal terms stops growing after 256."""
    query, key = jnp.ones((1, 4096, 1, 8), jnp.bfloat16), jnp.ones((1, 1, 1, 8), jnp.bfloat16)
    total = jax.grad(lambda value: jax_hopper.attention(query, key, value, implementation="xla").astype(F32).sum())
    assert [x.params["length"] for x in calls(jax.make_jaxpr(total)(key).jaxpr, "scan")] == [512, 512]
    np.testing.assert_array_equal(jax.jit(total)(key).astype(F32), 4096)


def test_negative_mask_entry_spoils_every_block(small_blocks):
    array, mask = normal(1, 16, 1, 8), np.ones((16, 16), F32)
    mask[3, 3] = -1
    output = jax.jit(functools.partial(jax_hopper.attention, implementation="xla"))(array, array, array, mask=mask)
    assert np.isnan(output.astype(F32)).all()


@pytest.mark.parametrize(("kind", "devices"), [(AxisType.Auto, 4), (AxisType.Explicit, 3)])
def test_sharded_queries_stay_sharded(kind, devices, small_blocks):
    array = normal(1, 13 * devices, 2, 8, dtype=F32)
    attend = functools.partial(jax_hopper.attention, is_causal=True, implementation="xla")
    want = jax.jit(gradients(attend))(array, array, array)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:devices], ("sequence",), (kind,))):
        arrays = jax.device_put((array,) * 3, (P(None, "sequence"), P(), P()))
        assert_close(jax.jit(gradients(attend))(*arrays), want)
        # Whole blocks, with no queries left over.
        arrays = jax.device_put((array[:, : 12 * devices],) * 3, (P(None, "sequence"), P(), P()))
        assert "all-gather" not in collectives(jax.jit(attend).lower(*arrays).compile())


@pytest.mark.parametrize("implementation", [None, thorough("xla")])
@pytest.mark.parametrize("program", [gradients, thorough(derivatives.penalty), thorough(derivatives.tangent)])
def test_memory_is_linear_in_the_length(program, implementation):
    def temporaries(length):
        array = jax.ShapeDtypeStruct((1, length, 8, 64), jnp.bfloat16)
        attend = functools.partial(jax_hopper.attention, is_causal=True, implementation=implementation)
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.jit(program(attend)).lower(array, array, array).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(2**18) <= 2.1 * temporaries(2**17)
