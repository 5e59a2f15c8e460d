"""The order in which the Hopper kernels take their tiles."""

import jax
import jax.numpy as jnp
import pytest

import jax_hopper
from tests import machine
from tests.attention import judge
from tests.attention.cases import CASES


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("name", ["many_tiles_grouped", "many_tiles_narrow", "many_short_tiles"])
@pytest.mark.parametrize(("cohort", "finale"), [(1, 1), (4, 7), (11, 44)])
def test_any_cohorts_give_right_results(name, cohort, finale, monkeypatch):
    """Only arrays too large to judge would have several cohorts by themselves."""
    from jax_hopper.kernels.attention.hopper import order

    problems, schedule = [], order.schedule

    def regrouped(*arguments):
        counter, count, length, *_ = schedule(*arguments)
        problems.append(count)
        return counter, count, length, cohort, finale

    monkeypatch.setattr(order, "schedule", regrouped)
    judge.check(CASES[name](), "hopper")
    assert len(problems) >= 2 and min(problems) > finale


@pytest.mark.parametrize("key_heads", [32, 8])
@pytest.mark.parametrize(("batch", "length"), [(1, 8192), (4, 8192), (32, 1024)])
def test_finale_outlasts_its_longest_causal_tile_but_for_grouped_heads_backward(batch, length, key_heads, launched):
    query, key = (jax.ShapeDtypeStruct((batch, length, heads, 128), jnp.bfloat16) for heads in (32, key_heads))

    def loss(*operands):
        return jax_hopper.attention(*operands, is_causal=True, implementation="hopper").sum()

    machine.lower_for_cuda(jax.grad(loss, (0, 1, 2)), query, key, key)
    schedules = {each["name"]: each["schedule"] for each in launched if "schedule" in each}
    assert len(schedules) == 2
    for name, (_, problems, tiles, cohort, finale) in schedules.items():
        if name == "hopper_attention_backward" and key_heads == 8:
            assert finale == cohort
        else:
            # The mean tile is half as long as the longest.
            assert cohort <= finale <= problems and finale * tiles / 2 >= machine.target.resolve().multiprocessors
