"""What can be told of the layers' programs with no GPU."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.ad_checkpoint import saved_residuals

import jax_hopper
from tests import machine, programs
from tests.kernels.variants import I32, like
from tests.layers import cases

T, D, F, E, K = 96, 64, 72, 5, 2
LAYOUTS = {
    "plain": ([like(E, D, F), like(E, D, F), like(E, F, D)], False),
    "packed": ([like(E, D, 2, F), None, like(E, F, D)], False),
    "packed and transposed": ([like(E, 2, F, D), None, like(E, D, F)], True),
}


def moe_gradients(x, matrices, weights, experts, biases=None, **options):
    def total(x, matrices, weights, biases):
        return jax_hopper.moe(x, *matrices, experts, weights, biases=biases, **options).sum()

    return jax.value_and_grad(total, range(4))(x, matrices, weights, biases)


def loss_gradients(x, w, labels, **options):
    return jax.value_and_grad(functools.partial(jax_hopper.linear_cross_entropy, reduction="mean", **options), (0, 1))(
        x, w, labels
    )


@pytest.mark.parametrize("biases", [None, (like(E, F), like(E, F), like(E, D))])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_neither_experts_nor_rows_are_copied_and_nothing_is_added_by_a_scatter(layout, biases, unbuilt):
    matrices, transposed = LAYOUTS[layout]
    function = functools.partial(moe_gradients, transpose_w=transposed, implementation="hopper")
    lowered = machine.lower_for_cuda(function, like(T, D), matrices, like(T, K), like(T, K, dtype=I32), biases)
    assert programs.makers(lowered, [E * D * F, 2 * E * D * F]) == {"custom_call"}
    lines = lowered.as_text().splitlines()
    assert all("unique_indices = true" in line for line in lines if '"stablehlo.scatter"' in line)
    assert all(line.endswith("xi32>") for line in lines if '"stablehlo.gather"' in line)


def test_no_choices_launch_nothing(unbuilt):
    lowered = machine.lower_for_cuda(moe_gradients, like(T, D), LAYOUTS["plain"][0], like(T, 0), like(T, 0, dtype=I32))
    assert "triton" not in lowered.as_text()


def test_backward_passes_keep_little():
    def kept(call):
        found = saved_residuals(lambda arrays: call(None, arrays), call.arrays)
        return sorted(x.shape for x, source in found if "argument" not in source and x.size > T * K)

    assert kept(cases.moe((T,), K, E, D, F, biases=cases.BIASES)) == [(T, K, F)] * 2
    assert kept(cases.moe((T,), K, E, D, F)) == [(T, K, F)] * 2
    assert kept(cases.cross_entropy((T,), D, 1000)) == []
    mean = cases.cross_entropy((T,), D, 1000, reduction="mean")
    assert kept(mean) == [(1, D, 1000), (T, D)]
    # No sum under `vmap` has a gradient of `w` to itself, nor does one over few tokens.
    mapped = jax.vmap(lambda x, w: mean(None, {"x": x, "w": w}), (0, None))
    assert all(
        x.size <= 3 * T for x, why in saved_residuals(mapped, like(3, T, D), like(D, 1000)) if "argum" not in why
    )
    assert kept(cases.cross_entropy((D - 1,), D, 1000, reduction="mean")) == []


def test_explain_lists_their_products_with_the_callers_line(unbuilt):
    routes = like(T, K), like(T, K, dtype=I32)
    records = [
        *jax_hopper.explain(moe_gradients, like(T, D), LAYOUTS["plain"][0], *routes),
        *jax_hopper.explain(loss_gradients, like(T, D), like(D, 50257), like(T, dtype=I32)),
    ]
    # The loss's first product guesses at the largest logits, and its third is for a guess that is far off.
    counts = {"moe": 2, "moe backward": 5, "linear_cross_entropy": 3, "linear_cross_entropy backward": 2}
    assert collections.Counter(x.op for x in records) == counts
    assert {(x.kernel, x.source.rpartition(":")[0]) for x in records} == {("hopper", __file__)}


@pytest.mark.parametrize("name", cases.FLOAT32)
def test_named_kernel_that_cannot_run_says_why(name, offline):
    with pytest.raises(ValueError, match="the hopper kernel takes bfloat16, float16 and float8, got float32"):
        machine.lower_for_cuda(lambda: cases.FLOAT32[name]()("hopper"))


def test_logits_never_stand_whole():
    def plain(x, w, labels):
        log_p = jax.nn.log_softmax(jnp.dot(x, w, preferred_element_type=np.float32))
        return -jnp.take_along_axis(log_p, labels[:, None], 1).mean()

    with jax.default_device(jax.devices("cpu")[0]):
        arguments = like(8192, 64), like(64, 50257), like(8192, dtype=I32)
        compiled = (jax.jit(x).lower(*arguments).compile() for x in (loss_gradients, jax.value_and_grad(plain, (0, 1))))
        ours, theirs = (x.memory_analysis().temp_size_in_bytes for x in compiled)
    logits_in_bfloat16 = 8192 * 50257 * 2
    assert ours < min(logits_in_bfloat16, theirs / 3)


@pytest.mark.thorough
@pytest.mark.parametrize("devices", [1, 2])
def test_on_an_h100_the_loss_has_the_memory_that_the_docs_give_and_gathers_nothing(devices, offline):
    from tests.toolchain import h100

    w = jax.ShapeDtypeStruct(
        (2048, 128256), jnp.bfloat16, sharding=jax.NamedSharding(h100.mesh(devices), jax.P(None, "data"))
    )
    whole = jax.NamedSharding(h100.mesh(devices), jax.P())
    x, labels = (jax.ShapeDtypeStruct(*x, sharding=whole) for x in (((8192, 2048), jnp.bfloat16), ((8192,), np.int32)))
    compiled = h100.compiled(functools.partial(loss_gradients, implementation="hopper"), x, w, labels)
    assert compiled.memory_analysis().temp_size_in_bytes < 0.65e9
    assert "jax_hopper_triton_call" in compiled.as_text()
    assert "all-gather" not in compiled.as_text()
