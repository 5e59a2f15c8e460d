"""The order in which the Hopper kernels take their tiles."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from jax_hopper.ops import tuning
from tests import accuracy, machine
from tests.attention import judge
from tests.attention.cases import CASES, coin, documents


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("name", ["many_tiles_grouped", "many_tiles_narrow", "many_short_tiles"])
@pytest.mark.parametrize(("swizzle", "last_swizzle"), [(1, 1), (4, 7), (11, 44)])
def test_any_swizzle_groups_give_right_results(name, swizzle, last_swizzle, monkeypatch):
    """Only arrays too large to judge would have several groups by themselves."""
    from jax_hopper.kernels.attention.sm90 import schedule

    batch_heads = []

    def regrouped(_, count, tiles, *__):
        batch_heads.append(count)
        return count, tiles, swizzle, last_swizzle

    monkeypatch.setattr(schedule, "order", regrouped)
    judge.check(CASES[name](), "hopper")
    assert len(batch_heads) >= 2 and min(batch_heads) > last_swizzle


def _block_mask(heads):
    """Each head's tiles of keys have blocks of their own, but for the last, which all see."""
    blocks = coin(heads, 4, 4) | (np.arange(4) == 3)[:, None]
    return np.kron(blocks, np.ones((128, 128), bool))


WALKS = {
    "together": {"T": 300, "is_causal": True},
    "window, whose last tiles alone end together": {"T": 700, "local_window_size": (300, 0)},
    "documents": {
        "T": 500,
        "is_causal": True,
        "segment_ids": np.stack([documents(300, 1, 150, -49), documents(-130, 370)]),
    },
    "one mask for all heads": {"T": 512, "mask": _block_mask(1)},
    "a mask for each head": {"T": 512, "mask": _block_mask(6)},
}


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("name", WALKS)
def test_tile_that_serves_several_heads_visits_each_block_of_each_once(name, reproducible, monkeypatch):
    """Arrays small enough to judge would otherwise get a tile for each query head."""
    from jax_hopper.kernels.attention import splits

    monkeypatch.setattr(splits, "enough_tiles", lambda _: 1)
    judge.check(judge.random_call(N=6, K=2, D=128, reproducible=reproducible, **WALKS[name]), "hopper")


@pytest.mark.gpu("hopper")
def test_pair_agrees_on_each_step_while_its_consumers_run_ahead():
    """With two stages of dS, long tiles of grouped heads hang if the second CTA reads a step's duties too late."""
    keys = jax.random.split(jax.random.key(0), 3)
    arrays = [jax.random.normal(key, (4, 8192, n, 128), jnp.bfloat16) for key, n in zip(keys, (32, 8, 8), strict=True)]

    def gradients(**config):
        attend = functools.partial(jax_hopper.attention, is_causal=True, implementation="hopper")
        with tuning.override({f"attention_backward.hopper.{name}": x for name, x in config.items()}):
            return jax.jit(accuracy.gradients(attend))(*arrays)

    for got, want in zip(gradients(ctas=2, q_stages=2, ds_stages=2), gradients(ctas=1), strict=True):
        assert jnp.linalg.norm((got - want).astype(jnp.float32)) < 1e-3 * jnp.linalg.norm(want.astype(jnp.float32))


def schedules(launched, batch, length, heads, key_heads, size=128, **options):
    """The batch_heads, tiles, swizzle and last_swizzle of the forward and of the backward kernel."""
    query, key = (jax.ShapeDtypeStruct((batch, length, count, size), jnp.bfloat16) for count in (heads, key_heads))

    def loss(*operands):
        return jax_hopper.attention(*operands, **options, implementation="hopper").sum()

    machine.lower_for_cuda(jax.grad(loss, (0, 1, 2)), query, key, key)
    found = {each["name"]: each["schedule"][1:] for each in launched if "schedule" in each}
    return found["hopper_attention_forward"], found["hopper_attention_backward"]


@pytest.mark.parametrize(("batch", "length"), [(1, 8192), (4, 8192), (32, 1024)])
def test_last_swizzle_group_outlasts_its_longest_causal_tile(batch, length, launched):
    both = schedules(launched, batch, length, 32, 32, is_causal=True)
    clusters = [each["grid"] for each in launched if "schedule" in each]
    for (batch_heads, tiles, swizzle, last_swizzle), count in zip(both, clusters, strict=True):
        # The mean tile is half as long as the longest.
        assert swizzle <= last_swizzle <= batch_heads and last_swizzle * tiles / 2 >= count


@pytest.mark.parametrize(
    ("length", "size", "swizzles"), [(2048, 128, (1, 8)), (8192, 128, (1, 2)), (32768, 128, (1, 1)), (8192, 64, (2, 4))]
)
def test_backward_last_group_of_grouped_heads_is_bounded_by_their_bytes(length, size, swizzles, launched):
    assert schedules(launched, 4, length, 32, 8, size, is_causal=True)[1][2:] == swizzles


@pytest.mark.parametrize(
    ("heads", "length", "options", "parts"),
    [
        (64, 8192, {"is_causal": True}, 2),
        (128, 2048, {"is_causal": True}, 2),
        (64, 2048, {"is_causal": True}, 1),
        (32, 32768, {"is_causal": True}, 1),
        (56, 8192, {"is_causal": True}, 1),
        (64, 8192, {}, 1),
        (64, 8192, {"is_causal": True, "local_window_size": 128}, 1),
        (64, 8192, {"is_causal": True, "segment_ids": np.zeros((4, 8192), np.int32)}, 1),
    ],
)
def test_only_long_causal_tiles_of_many_heads_are_split(heads, length, options, parts, launched):
    assert schedules(launched, 4, length, heads, 8, **options)[1][0] == 4 * 8 * parts
