"""How often a checkpointed layer runs its kernels."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jax_hopper
from jax_hopper import checkpoint_policies
from tests import machine
from tests.accuracy import assert_close, gradients
from tests.programs import calls, launches
from tests.scaling import rings
from tests.scaling.cases import normal

LAYERS = 2
ARRAYS = normal(2, 64, 2, 64), normal(LAYERS, 64, 64, spread=0.1)


def stack(policy, attend=jax_hopper.attention, implementation=None):
    def layer(x, w):
        output, residual = attend(x, x, x, is_causal=True, return_residual=True, implementation=implementation)
        hidden = jax_hopper.gated_matmul(output, w, w[::-1], implementation=implementation)
        return x + hidden * jnp.tanh(residual).astype(x.dtype)[..., None], None

    return gradients(lambda x, weights: jax.lax.scan(jax.checkpoint(layer, policy=policy), x, weights)[0])


@pytest.mark.parametrize(
    ("policy", "attentions", "products"),
    [(None, 2, 2), (checkpoint_policies.attention_saveable, 1, 2), (checkpoint_policies.kernels_saveable, 1, 1)],
)
@pytest.mark.parametrize("mapped", [False, True])
def test_policies_spare_the_second_forward_call(policy, attentions, products, mapped):
    def attend(*arrays, **options):
        one = functools.partial(jax_hopper.attention, **options)
        return (jax.vmap(one) if mapped else one)(*arrays)

    program = jax.make_jaxpr(stack(policy, attend))(*ARRAYS).jaxpr
    assert len(calls(program, "jax_hopper_attention")) == LAYERS * attentions
    assert len([x for x in calls(program, "jax_hopper_matmul") if len(x.invars) == 3]) == LAYERS * products


def test_results_of_a_launch_pass_barriers_or_xla_would_run_it_twice_in_a_scan(offline):
    text = machine.lower_for_cuda(lambda x: jax_hopper.attention(x, x, x), ARRAYS[0]).as_text()
    (results,) = re.findall(r"(%\w+):\d = stablehlo.custom_call @triton_kernel_call", text)
    uses = [line for line in text.splitlines() if f"{results}#" in line]
    assert uses and all("optimization_barrier" in line for line in uses)


def test_policy_spares_a_second_trip_round_the_ring():
    program = jax.make_jaxpr(stack(checkpoint_policies.attention_saveable, rings.on_mesh(rings.mesh(4), "zigzag")))
    assert len(calls(program(*ARRAYS).jaxpr, "jax_hopper_attention")) == LAYERS * 4


@pytest.mark.parametrize("implementation", machine.ROUTES)
def test_saved_results_give_the_gradients_with_one_forward_kernel_for_each_layer(implementation):
    compiled = (
        jax.jit(stack(checkpoint_policies.kernels_saveable, implementation=implementation)).lower(*ARRAYS).compile()
    )
    assert_close(compiled(*ARRAYS), jax.jit(stack(None, implementation="xla"))(*ARRAYS))
    if implementation:
        assert launches(lambda: compiled(*ARRAYS))[f"{implementation}_attention_forward"] == LAYERS
