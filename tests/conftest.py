"""Decides which implementations this run can test. Settings come first, since JAX reads them on import."""

import os

# XLA would spend minutes tuning the small products of `implementation="xla"`.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"
if os.environ.get("JAX_PLATFORMS") == "cpu":
    # Most of a test's time would go to optimising a program that runs once.
    os.environ["XLA_FLAGS"] += " --xla_backend_optimization_level=0"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from tests import machine
from tests.node import short

if machine.INTERPRETING:
    from tests import interpreter

    interpreter.install()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if machine.INTERPRETING:
        # Nothing can be compiled in such a process, so it runs the portable kernel's tests alone.
        config.hook.pytest_deselected(items=[item for item in items if not item.get_closest_marker("interpreted")])
        items[:] = [item for item in items if item.get_closest_marker("interpreted")]
        return
    for item in items:
        if short.includes(item):
            item.add_marker(pytest.mark.short)
        if (marker := item.get_closest_marker("gpu")) and (reason := machine.why_no_kernel(*marker.args)):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture
def offline(monkeypatch):
    """Lowers for a GPU that need not be there. Call it with a name for another than sm_90a."""
    if reason := machine.stack.why_unavailable():
        pytest.skip(reason)
    resolve = machine.target.resolve
    monkeypatch.setattr(machine.target, "_attached_gpus", list)
    monkeypatch.setattr(machine.target, "resolve", lambda devices=None, capability=None: resolve(None, capability))

    def name(architecture):
        monkeypatch.setenv("JAX_HOPPER_TARGET", architecture)

    name("sm_90a")
    return name


@pytest.fixture
def built_by(offline, monkeypatch):
    """Lowers a function for CUDA, and returns each kernel that this builds."""
    from jax_hopper.toolchain import compiler

    built, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda *arguments: built.append(build(*arguments)) or built[-1])

    def of(function, arguments):
        built.clear()
        machine.lower_for_cuda(function, *arguments)
        return list(built)

    return of


@pytest.fixture
def unbuilt(offline, monkeypatch):
    """Each launch lowers to a custom call of the kernel's name, with its true operands, and nothing is compiled."""
    from jax_hopper.toolchain import custom_call

    def run(call, _):
        return jax.ffi.ffi_call(f"triton_kernel_call.{call.params['name']}", call.params["out_shapes"])(*call.arrays)

    monkeypatch.setattr(custom_call.Call, "run", run)


@pytest.fixture
def launched(unbuilt, monkeypatch):
    """Gathers the arguments of each launch that is lowered, with the kernel's under "name"."""
    from jax_hopper.toolchain.custom_call import Call

    calls, describe = [], Call.of
    monkeypatch.setattr(Call, "of", lambda **arguments: calls.append(arguments) or describe(**arguments))
    return calls
