"""Work that hidden blocks and shared masks must not cause."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests import machine
from tests.attention import cases, judge


@pytest.mark.parametrize("implementation", machine.KERNELS)
@pytest.mark.parametrize(
    "options",
    [
        {"mask": np.arange(640) < 128},
        {"key_ranges": (0, cases.ints(128))},
        {"segment_ids": (np.full((1, 128), 5), np.concatenate([np.full(128, 5), np.tile([2, 9], 256)])[None])},
        {"is_causal": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_blocks_that_nobody_sees_are_not_multiplied(options, implementation):
    """A weight of zero times a NaN would show."""
    call = judge.random_call((1,), 128, 640, N=1, **options)
    clean = judge.run(call, implementation)
    call.arrays["key"][:, 128:] = call.arrays["value"][:, 128:] = np.nan
    got = judge.run(call, implementation)
    np.testing.assert_array_equal(got["output"], clean["output"])


@pytest.mark.parametrize("implementation", machine.KERNELS_ON_GPU)
def test_layers_and_directions_share_one_pass_over_a_mask_and_copy_no_operand(implementation):
    def layers(x, mask):
        for _ in range(3):
            x = jax_hopper.attention(x, x, x, mask=mask, implementation=implementation)
        return x.astype(jnp.float32).sum()

    text = (
        jax.jit(jax.grad(layers))
        .lower(cases.normal(2, 400, 2, 64), np.ones((2, 1, 400, 400), np.float32))
        .compile()
        .as_text()
    )
    assert len(re.findall(r"custom-call\(.*triton_kernel_call.*attention_pack_mask", text)) == 1
    assert not re.findall(r"bf16\[2,400,2,64\]\S* (?:copy|transpose|pad)\(", text)
