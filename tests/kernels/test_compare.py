"""The comparison must see every kind of change, and overlook a kernel's name."""

import jax
import pytest

import jax_hopper
from jax_hopper.toolchain import stack

if reason := stack.why_unavailable():
    pytest.skip(reason, allow_module_level=True)

import triton
import triton.language as tl

from tests.kernels.compare import differences
from tests.machine import lower_for_cuda


@triton.jit
def amplify(x, count, y, GAIN: tl.constexpr):
    tl.store(y + count, tl.load(x) * GAIN)


@triton.jit
def renamed(x, count, y, GAIN: tl.constexpr):
    tl.store(y + count, tl.load(x) * GAIN)


def program(kernel=amplify, count=3, grid=1, gain=3.0, added=1.0):
    def function(x):
        return jax_hopper.triton_call(x, count, kernel=kernel, out_type=x, grid=grid, GAIN=gain) + added

    return lower_for_cuda(function, jax.ShapeDtypeStruct((8,), "float32")).as_text()


@pytest.mark.parametrize(
    ("change", "parts"),
    [
        ({}, []),
        ({"kernel": renamed}, []),
        ({"gain": 5.0}, ["kernel 0, amplify"]),
        *(({name: value}, ["the program"]) for name, value in {"count": 5, "grid": 2, "added": 2.0}.items()),
    ],
    ids=str,
)
def test_differences_are_found_where_they_are(change, parts, offline):
    assert list(differences(program(), program(**change))) == parts
