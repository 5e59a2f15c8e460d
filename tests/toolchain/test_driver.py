"""The probe, against a fake driver, and what follows from a driver's age."""

import ctypes
import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jax_hopper
from jax_hopper import ToolchainError
from jax_hopper.toolchain import driver, target
from tests.machine import lower_for_cuda, needs_older_assembler

CUBIN = b"\x7fELF" + bytes(60)
X = jax.ShapeDtypeStruct((64, 64), jnp.float16)


def test_probe_reports_the_version_and_each_devices_limits(fake_driver):
    fake_driver.version = 12040
    limits = {"major": 9, "minor": 0, "shared_memory": 232448, "threads": 1024}
    limits |= {"grid_x": 2**31 - 1, "grid_y": 65535, "grid_z": 65534}
    assert driver.version() == (12, 4)
    assert driver.devices() == [{"name": f"Fake {i}", "multiprocessors": 132 - i, **limits} for i in range(2)]


@pytest.mark.parametrize(
    ("refuses", "ordinal", "verdict"),
    [
        (0, 1, None),
        (1, 0, "cuModuleLoadData: device kernel image is invalid"),
        (2, 0, "cuModuleGetFunction: no kernel image is available for execution on the device"),
        (0, 2, "cuDeviceGet: error 101"),
    ],
)
def test_trial_load_gives_the_drivers_verdict_and_keeps_nothing(refuses, ordinal, verdict, fake_driver):
    fake_driver.refuses = refuses
    assert (driver.why_not_loaded(CUBIN, "trial", ordinal), fake_driver.held) == (verdict, 0)


def test_probe_survives_no_gpu_no_driver_and_a_library_that_is_none(fake_driver, monkeypatch):
    fake_driver.devices = 0
    with pytest.raises(ToolchainError, match="cuInit: no CUDA-capable device is detected"):
        driver.devices()
    for library, fault in (
        ("absent.so", "dlopen: absent.so"),
        ("libm.so.6", "cuInit: the driver has no such function"),
    ):
        monkeypatch.setattr(driver, "LIBRARY", library)
        assert driver.version() is None and fault in driver.why_not_loaded(CUBIN, "trial", 0)


def test_without_the_probe_the_version_is_still_known(fake_driver, monkeypatch):
    monkeypatch.setattr(driver, "probe", lambda: None)
    assert (driver.version(), driver.why_not_loaded(b"", "trial", 0)) == ((13, 0), None)
    monkeypatch.setattr(driver, "LIBRARY", "absent.so")
    assert driver.version() is None


@pytest.mark.gpu
def test_real_driver_agrees_with_the_table_and_judges_cubins(libraries, monkeypatch):
    from jax_hopper.toolchain import assembler

    monkeypatch.setattr(driver, "probe", lambda: ctypes.CDLL(str(libraries / "probe.so")))
    gpu = target.resolve()
    device, ptxas = driver.devices()[gpu.ordinal], assembler.suited_to(gpu)
    assert (device["shared_memory"], device["multiprocessors"]) == (gpu.shared_memory, gpu.multiprocessors)
    assert (10 * device["major"] + device["minor"], device["threads"], device["grid_y"]) == (
        gpu.capability,
        1024,
        65535,
    )
    other = target.Target(90 if gpu.capability == 100 else 100)
    own, foreign = (ptxas.assemble(ptxas.kernel_of("", each), each)[0] for each in (gpu, other))
    assert driver.why_not_loaded(own, "trial", gpu.ordinal) is None
    assert "no kernel image" in driver.why_not_loaded(foreign, "trial", gpu.ordinal)


def own_kernel(x, **options):
    from tests.toolchain import kernels

    return jax_hopper.triton_call(x, kernel=kernels.square, out_type=x, grid=1, SIZE=64, **options)


@pytest.mark.parametrize(("version", "release"), [(12020, "12.9"), (13000, "13.4"), (14010, "13.4")])
def test_assembler_suits_the_driver(version, release, attached):
    from jax_hopper.toolchain import assembler
    from tests.toolchain.kernels import payload

    needs_older_assembler()
    state = attached()
    state.version = version
    sent = payload(lambda x: own_kernel(x), X)
    assert state.loads == 1 and assembler.suited_to(target.resolve()).release == release
    assert driver.why_not_loaded(sent[sent.index(b"\x7fELF") :], "square", 0) is None


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            {"version": 11080},
            "runs CUDA 11.8, but kernels need CUDA 12.0 or later, which is driver release 525. Upgrade",
        ),
        ({"refuses": 1}, r"for CUDA 13.0, will not load sm_90a .* from ptxas 13.4: .*kernel image is invalid. Upgrade"),
    ],
)
def test_driver_that_cannot_load_kernels_is_named_with_the_remedy(setting, message, attached):
    state = attached()
    setattr(state, *setting.popitem())
    for call in (own_kernel, lambda x: jax_hopper.matmul(x, x, implementation="triton")):
        with pytest.raises(ToolchainError, match=message):
            lower_for_cuda(functools.partial(call), X)
    with pytest.warns(RuntimeWarning, match=message):
        assert "triton" not in lower_for_cuda(lambda x: jax_hopper.matmul(x, x), X).as_text()


def test_suspect_assembler_gets_no_overlap_to_spoil_in_a_kernel_that_is_not_self_tested(
    attached, monkeypatch, tmp_path
):
    from jax_hopper.toolchain import assembler

    needs_older_assembler()
    monkeypatch.setenv("JAX_HOPPER_CACHE_DIR", str(tmp_path))
    awaited, assemble = [], assembler.Assembler.assemble

    def noted(ptxas, ptx, *rest):
        awaited.extend([bool(re.search(r"commit_group[.\w]*; wgmma.wait_group[.\w]* 0;", ptx))] * ("wgmma" in ptx))
        return assemble(ptxas, ptx, *rest)

    monkeypatch.setattr(assembler.Assembler, "assemble", noted)
    for version, in_registers in ((12080, True), (12080, False), (13000, True)):
        attached().version = version
        lower_for_cuda(functools.partial(own_kernel, TWICE=in_registers), X)
    assert awaited == [True, False, False]


def test_nothing_names_a_processor():
    """GH200 is aarch64. The probe is plain C, and the assemblers are those of whichever Triton wheel is installed."""
    root = Path(jax_hopper.__file__).parent
    sources = [*root.rglob("*.py"), Path(__file__).parents[2] / "csrc/probe.c"]
    assert [path for path in sources if re.search(r"x86|amd64|lib64|__asm", path.read_text())] == []
