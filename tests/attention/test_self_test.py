"""The guard against the assembler that a CUDA 12 driver needs."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import pytest

from jax_hopper import ToolchainError
from jax_hopper.ops.attention import self_test
from jax_hopper.spec.attention import xla
from jax_hopper.toolchain import target
from tests.attention import cases, judge
from tests.machine import lower_for_cuda


@pytest.fixture
def old_driver(monkeypatch):
    """Gives the errors that each self-test finds."""
    resolve, errors, found = target.resolve, self_test._errors, []
    monkeypatch.setattr(target, "resolve", lambda *given: dataclasses.replace(resolve(*given), cuda=(12, 8)))
    monkeypatch.setattr(self_test, "_errors", lambda *given: found.append(errors(*given)) or found[-1])
    self_test._fault.cache_clear()
    yield found
    self_test._fault.cache_clear()


@pytest.fixture
def stand_in(offline, old_driver, monkeypatch):
    """Puts XLA in the place of both kernels. The Hopper one spoils eight rows of whichever result is named."""
    from jax_hopper.kernels.attention.portable import backend as portable
    from jax_hopper.kernels.attention.sm90 import backend as hopper

    state = types.SimpleNamespace(spoilt=None, found=old_driver, portable_calls=0)

    def spoil(results):
        return {
            name: x.at[..., 16:24, 0, :].multiply(1.1) if name == state.spoilt else x for name, x in results.items()
        }

    def forward(_, options, inputs, with_remainder):
        return xla.forward(options, inputs, with_remainder=with_remainder)

    def hopper_forward(*given, **named):
        return xla.Outputs(**spoil(forward(*given, **named)._asdict()))

    def portable_forward(*given):
        state.portable_calls += 1
        return forward(*given)

    monkeypatch.setattr(hopper, "forward", hopper_forward)
    monkeypatch.setattr(hopper, "backward", lambda _, *given: spoil(xla.backward(*given)))
    monkeypatch.setattr(portable, "forward", portable_forward)
    monkeypatch.setattr(portable, "backward", lambda _, *given: xla.backward(*given))
    return state


def lower(implementation, call=None):
    results, arguments = judge.function(call or judge.random_call(T=40, D=16), implementation)
    return lower_for_cuda(results, *arguments)


def test_sound_kernel_is_tested_once_for_both_directions_and_any_batch(stand_in):
    lower("hopper")
    lower("hopper", judge.random_call((3, 5), T=40, D=16))
    assert len(stand_in.found) == 1 and len(stand_in.found[0]) == 5


@pytest.mark.parametrize("spoilt", ["output", "value"])
def test_miscompiled_kernel_is_never_used(spoilt, stand_in):
    stand_in.spoilt = spoilt
    message = f"failed its self-test: the {spoilt}.* is off by .* ptxas 1[23].*Upgrade the NVIDIA driver"
    with pytest.warns(RuntimeWarning, match=message):
        lower(None)
    assert stand_in.portable_calls == 1
    with pytest.raises(ToolchainError, match=message):
        lower("hopper")


@pytest.mark.parametrize(("cuda", "fuses_dq"), [((13, 0), True), ((12, 8), False)])
def test_form_that_the_sample_cannot_reach_needs_a_sound_assembler(cuda, fuses_dq, launched, monkeypatch):
    resolve = target.resolve
    monkeypatch.setattr(target, "resolve", lambda *given: dataclasses.replace(resolve(*given), cuda=cuda))
    monkeypatch.setattr(self_test, "_errors", lambda *_: {})
    lower("hopper", cases.CASES["many_tiles"]())
    self_test._fault.cache_clear()
    assert [x["CONFIG"].fuses_dq for x in launched if x["name"] == "hopper_attention_backward"] == [fuses_dq]


def test_sample_keeps_what_a_kernel_is_compiled_for():
    whole = {"query": (9, 4, 10001, 32, 72), "key": (1, 4, 70, 8, 72), "bias": (9, 1, 32, 1, 70), "scale": (1, 1)}
    like = {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in whole.items()}
    small = [self_test._shrunk(name, x, like).shape for name, x in like.items()]
    assert small == [(1, 2304 + 10001 % 64, 2, 72), (1, 70, 1, 72), (1, 2, 1, 70), (1,)]


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("implementation", ["hopper", "portable"])
@pytest.mark.parametrize("name", ["size128_causal", "size256", "long_narrow_causal", "sizes192_128", "everything64"])
def test_kernels_from_the_older_assembler_are_right(name, implementation, old_driver):
    judge.check(cases.CASES[name](), implementation)
    assert len(old_driver) == (implementation == "hopper")
    assert all(max(errors.values()) < self_test._MOST_ERROR / 2 for errors in old_driver), old_driver
