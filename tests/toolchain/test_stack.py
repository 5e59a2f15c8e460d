"""What is said of packages in versions that do not work."""

import functools
import sys
import types

import jax
import jax.numpy as jnp
import pytest

import jax_hopper
from jax_hopper.toolchain import stack
from tests.machine import lower_for_cuda


@pytest.mark.parametrize(
    ("module", "version", "cause"),
    [
        ("triton", "3.6.0", "Triton 3.6.0 is installed, but 3.9 is needed"),
        ("triton", "3.90.0", "Triton 3.90.0 is installed, but 3.9 is needed"),
        ("jax_triton", "0.3.1", "jax-triton 0.3.1 is installed, but 0.4.1 is needed"),
        ("jax_triton", "0.4.10", "jax-triton 0.4.10 is installed, but 0.4.1 is needed"),
        ("jax_triton", None, r"jax-triton cannot be imported \(AttributeError.*, and 0.4.1 is needed"),
    ],
)
def test_wrong_version_is_named_with_those_that_work(module, version, cause, offline, monkeypatch):
    monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(**{"__version__": version} if version else {}))
    monkeypatch.setattr(stack, "why_unavailable", stack.why_unavailable.__wrapped__)
    message = cause + '.*pip install .*"triton==3.9.*" "jax-triton==0.4.1"'
    x = jax.ShapeDtypeStruct((8, 8), jnp.bfloat16)
    with pytest.raises(jax_hopper.ToolchainError, match=message):
        lower_for_cuda(functools.partial(jax_hopper.matmul, implementation="triton"), x, x)
    with pytest.raises(jax_hopper.ToolchainError, match=message):
        jax_hopper.triton_call(kernel=None, grid=1)
