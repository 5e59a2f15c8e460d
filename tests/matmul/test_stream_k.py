"""Stream-K gives the bits of whole tiles, however its CTAs are scheduled and whatever its workspace held."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from jax_hopper.ops import tuning
from jax_hopper.toolchain import target
from tests.matmul import cases, judge

pytestmark = pytest.mark.gpu("hopper")

# Each has more tiles than an H100 has room for twice over.
STREAMED = {
    "plain": functools.partial(cases.matmul, (4200, 1032), (1032, 2312)),
    "epilogue": functools.partial(
        cases.matmul, (3, 2100, 328), (3, 328, 2056), np.float16, bias=(2056,), a_scale=(3, 2100, 1), activation="gelu"
    ),
    "gated": functools.partial(cases.gated, (4200, 328), (328, 1160)),
    "float8": functools.partial(cases.matmul, (4200, 784), (2312, 784), cases.E4M3, transpose_b=True, b_scale=(2312,)),
}


def streaming(is_on, **fields):
    return tuning.override({f"matmul.hopper.{name}": x for name, x in {"stream_k": is_on, **fields}.items()})


def assert_same_bits(got, want):
    np.testing.assert_array_equal(*(np.asarray(x).view(np.uint16) for x in (got, want)))


@pytest.mark.parametrize("oversubscription", [1, 2])
@pytest.mark.parametrize("name", STREAMED)
def test_stream_k_changes_no_bit_even_if_only_half_of_its_ctas_are_resident(name, oversubscription, monkeypatch):
    gpu, call = target.resolve(), STREAMED[name]()
    claimed = dataclasses.replace(gpu, multiprocessors=oversubscription * gpu.multiprocessors)
    monkeypatch.setattr(target, "resolve", lambda *_: claimed)

    def result(is_on):
        with streaming(is_on):
            return jax.jit(lambda arrays: call("hopper", **arrays))(call.arrays)

    assert_same_bits(result(True), result(False))


@pytest.mark.parametrize("commands", ["", "FUSION,CUSTOM_CALL,WHILE"])
@pytest.mark.parametrize("cluster", [1, 2])
def test_stream_k_takes_nothing_from_an_earlier_launch_in_the_same_memory(cluster, commands):
    a, b = judge.normal((4, 2304, 2048)), judge.normal((2048, 2048))

    def results(is_on):
        with streaming(is_on, cluster=cluster, consumers=2, block_n=256, split_k=1, stages=4):
            lowered = jax.jit(lambda a, b: jax.lax.map(lambda x: jax_hopper.matmul(x, b), a)).lower(a, b)
        program = lowered.compile({"xla_gpu_enable_command_buffer": commands, "xla_gpu_graph_min_graph_size": 1})
        return jnp.stack([program(x, b) for x in (a, -a)])

    assert_same_bits(results(True), results(False))
