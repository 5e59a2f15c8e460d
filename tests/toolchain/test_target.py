import types

import pytest

from jax_hopper import ToolchainError
from jax_hopper.toolchain import target


def gpu(capability, cores=114):
    return types.SimpleNamespace(local_hardware_id=0, platform="gpu", compute_capability=capability, core_count=cores)


@pytest.fixture(autouse=True)
def nothing_attached(monkeypatch):
    monkeypatch.delenv("JAX_HOPPER_TARGET", raising=False)
    monkeypatch.setattr(target, "_attached_gpus", list)


@pytest.mark.parametrize(("given", "name"), [("sm_90", "sm_90a"), ("sm_90a", "sm_90a"), ("sm_80", "sm_80")])
def test_environment_names_the_gpu(given, name, monkeypatch):
    monkeypatch.setenv("JAX_HOPPER_TARGET", given)
    assert target.resolve().name == name


@pytest.mark.parametrize("given", ["hopper", "sm_80a", "90", "sm_90a "])
def test_bad_name_raises(given, monkeypatch):
    monkeypatch.setenv("JAX_HOPPER_TARGET", given)
    with pytest.raises(ToolchainError, match="names no NVIDIA architecture"):
        target.resolve()


def test_no_gpu_and_no_name_says_what_to_set():
    with pytest.raises(ToolchainError, match="JAX_HOPPER_TARGET=sm_90a"):
        target.resolve()


def test_devices_give_the_architecture_and_the_multiprocessors():
    assert target.resolve([gpu("9.0")]) == target.Target(90, 114)


def test_code_for_one_architecture_is_never_sent_to_another(monkeypatch):
    with pytest.raises(ToolchainError, match="different architectures"):
        target.resolve([gpu("9.0"), gpu("8.0")])
    monkeypatch.setenv("JAX_HOPPER_TARGET", "sm_90a")
    with pytest.raises(ToolchainError, match="names sm_90a, but the attached GPU is sm_100a"):
        target.resolve([gpu("10.0")])
