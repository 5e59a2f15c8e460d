"""The guard against the assembler that a CUDA 12 driver needs."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import pytest

from jax_hopper import ToolchainError, attention
from jax_hopper.ops.transforms import operation
from jax_hopper.ops.transforms.platform import Platform
from jax_hopper.spec.attention import xla
from jax_hopper.spec.attention.params import Inputs
from jax_hopper.toolchain import stack, target
from tests.accuracy import gradients
from tests.attention import cases, judge
from tests.machine import lower_for_cuda

if reason := stack.why_unavailable():
    pytest.skip(reason, allow_module_level=True)

from jax_hopper.kernels.attention.portable import backend as portable
from jax_hopper.kernels.attention.sm90 import backend as hopper
from jax_hopper.kernels.attention.sm90 import backward_launch, forward_launch, self_test


@pytest.fixture
def old_driver(monkeypatch):
    """Gives the errors that each self-test finds."""
    resolve, errors, found = target.resolve, self_test._errors, []
    monkeypatch.setattr(target, "resolve", lambda *given: dataclasses.replace(resolve(*given), cuda=(12, 8)))
    monkeypatch.setattr(self_test, "_errors", lambda *given: found.append(errors(*given)) or found[-1])
    self_test._errors_once.cache_clear()
    yield found
    self_test._errors_once.cache_clear()


@pytest.fixture
def stand_in(offline, old_driver, monkeypatch):
    """Puts XLA in the place of every kernel. In a self-test, it spoils eight rows of whichever result is named."""
    state = types.SimpleNamespace(spoilt=None, found=old_driver, used=[], tested=[])

    def tested(run, spec, _, config):
        state.tested.append(config)
        return {
            name: x.at[..., 16:24, 0, :].multiply(1.1) if name == state.spoilt else x for name, x in run(spec).items()
        }

    def used(run, name, spec, *_):
        state.used.append(name)
        return run(spec)

    for direction, launch, run in (
        ("FORWARD", forward_launch, xla.run_forward),
        ("BACKWARD", backward_launch, xla.backward),
    ):
        monkeypatch.setattr(launch, "run", functools.partial(tested, run))
        for module in (hopper, portable):
            backend = getattr(module, direction)
            changed = dataclasses.replace(backend, run=functools.partial(used, run, backend.name))
            monkeypatch.setattr(module, direction, changed)
    return state


def lower(implementation, call=None):
    results, arguments = judge.function(call or judge.random_call(T=70, D=16), implementation)
    return lower_for_cuda(results, *arguments)


def test_sound_kernel_is_tested_once_in_each_direction_for_any_batch(stand_in):
    lower("hopper")
    lower("hopper", judge.random_call((3, 5), T=70, D=16))
    assert list(map(len, stand_in.found)) == [1, 3] and stand_in.used == ["hopper"] * 4


@pytest.mark.parametrize(("spoilt", "used"), [("output", ["portable", "portable"]), ("value", ["hopper", "portable"])])
def test_miscompiled_kernel_is_never_used(spoilt, used, stand_in):
    stand_in.spoilt = spoilt
    message = f"failed its self-test: the {spoilt}.* is off by .* ptxas 1[23].*Upgrade the NVIDIA driver"
    with pytest.warns(RuntimeWarning, match=message):
        lower(None)
    assert stand_in.used == used
    with pytest.raises(ToolchainError, match=message):
        lower("hopper")


def test_sample_is_run_with_the_config_of_the_whole_call(stand_in):
    lower("hopper", cases.CASES["pairs"]())
    assert stand_in.tested[1].ctas == 2


def test_shards_of_an_auto_mesh_are_tested_while_xla_partitions(stand_in, monkeypatch):
    """A shard has a config of its own, which is first met inside XLA's callback."""
    monkeypatch.setattr(operation, "Platform", lambda *_: Platform("cuda", None))
    mesh = jax.make_mesh((4,), ("heads",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:4])
    query, key = (cases.normal(1, 70, heads, 16) for heads in (4, 1))
    query = jax.device_put(query, jax.NamedSharding(mesh, jax.P(None, None, "heads")))
    jax.jit(gradients(attention)).lower(query, key, key).compile()
    assert [x.head_splits for x in stand_in.tested if hasattr(x, "head_splits")] == [2, 1]


def test_sample_keeps_what_a_kernel_is_compiled_for():
    whole = {"query": (9, 4, 10001, 32, 72), "key": (1, 4, 70, 8, 72), "bias": (9, 1, 32, 1, 70), "scale": (1, 1)}
    like = {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in whole.items()}
    small = [self_test._shrunk(name, Inputs(**like, value=None), 2).shape for name in like]
    assert small == [(1, 2304 + 10001 % 64, 2, 72), (1, 70, 1, 72), (1, 2, 1, 70), (1,)]


@pytest.mark.gpu("hopper")
def test_packed_kernel_from_the_older_assembler_is_right(old_driver):
    judge.check(judge.random_call((1,), 20, 4200, N=12, K=2, is_causal=True, query_offset=4180), "hopper")
    assert len(old_driver) == 2


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("implementation", ["hopper", "portable"])
@pytest.mark.parametrize(
    "name",
    ["size128_causal", "size256", "pairs_wide", "many_tiles", "long_narrow_causal", "sizes192_128", "everything64"],
)
def test_kernels_from_the_older_assembler_are_right(name, implementation, old_driver):
    judge.check(cases.CASES[name](), implementation)
    assert len(old_driver) == 2 * (implementation == "hopper")
    assert all(max(errors.values()) < self_test._MOST_ERROR / 2 for errors in old_driver), old_driver
