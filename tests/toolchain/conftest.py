"""A fresh cache, and the probe built against a fake driver."""

import ctypes
import shutil
import subprocess
import types
from pathlib import Path

import pytest

from jax_hopper.toolchain import driver

HERE = Path(__file__).parent


@pytest.fixture
def compilations(offline, monkeypatch, tmp_path):
    """Each real compilation, against an empty cache."""
    from jax_hopper.toolchain import compiler

    monkeypatch.setenv("JAX_HOPPER_CACHE_DIR", str(tmp_path))
    done, compile_ = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *arguments: done.append(compile_(*arguments)) or done[-1])
    return done


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("native")
    for source, name in ((HERE.parents[1] / "csrc/probe.c", "probe.so"), (HERE / "fake_driver.c", "libcuda.so.1")):
        flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", folder / name, "-ldl"], check=True)
    return folder


class FakeDriver(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("version", "devices", "refuses", "held", "loads"))


@pytest.fixture
def fake_driver(libraries, monkeypatch):
    """The state of the fake, which the test may set and read."""
    monkeypatch.setattr(driver, "probe", lambda: ctypes.CDLL(str(libraries / "probe.so")))
    monkeypatch.setattr(driver, "LIBRARY", str(libraries / "libcuda.so.1"))
    state = FakeDriver.in_dll(ctypes.CDLL(driver.LIBRARY), "fake")
    state.version, state.devices, state.refuses, state.held, state.loads = 13000, 2, 0, 0, 0
    return state


@pytest.fixture
def attached(fake_driver, monkeypatch):
    """Makes it seem that a GPU of the given compute capability is attached, with the fake as its driver."""
    from jax_hopper.toolchain import stack, target

    if reason := stack.why_unavailable():
        pytest.skip(reason)
    from jax_hopper.ops import dispatch
    from jax_hopper.toolchain import assembler

    def attach(capability="9.0"):
        gpu = types.SimpleNamespace(platform="gpu", compute_capability=capability, local_hardware_id=1)
        monkeypatch.setattr(target, "_attached_gpus", lambda: [gpu])
        return fake_driver

    resolve = target.resolve
    monkeypatch.setattr(target, "resolve", lambda devices=None, capability=None: resolve(None, capability))
    monkeypatch.delenv("JAX_HOPPER_TARGET", raising=False)
    dispatch.warn_of_fallback.cache_clear()
    yield attach
    assembler.check.cache_clear()
