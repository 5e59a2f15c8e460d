"""The doctor's child process. It prints each finding as it is made, so that a crash loses none of them."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from jax_hopper.doctor.report import MARK
from jax_hopper.toolchain import driver
from jax_hopper.toolchain.errors import ToolchainError

_INSTALL_JAX = 'Run: pip install --upgrade "jax[cuda13]", or "jax[cuda12]" with a driver older than release 580.'
_MOST_ERROR = 2e-2


def _tell(key: str, value: Any) -> None:
    print(MARK + json.dumps([key, value]), flush=True)


@contextlib.contextmanager
def _step(doing: str, remedy: str) -> Iterator[None]:
    """Makes any failure a `ToolchainError`. `remedy` is for those that bring none."""
    _tell("step", doing)
    try:
        yield
    except ToolchainError:
        raise
    except Exception as error:
        raise ToolchainError(f"While {doing}: {type(error).__name__}: {str(error).strip()}", remedy) from error


def _examine_driver() -> None:
    with _step("asking the driver", "Reinstall the NVIDIA driver."):
        if (cuda := driver.version()) is None:
            raise ToolchainError(
                f"No NVIDIA driver was found: {driver.LIBRARY} cannot be loaded.",
                "Install the driver, or give this container the GPU. Until then, every op runs through XLA.",
            )
        _tell("driver", {"cuda": f"{cuda[0]}.{cuda[1]}"})
        if driver.probe():
            _tell("gpus", driver.devices())
        else:
            remedy = "pip builds it while installing jax_hopper, if there is a C compiler."
            _tell("notes", f"The driver probe was not built, so the GPUs' limits are not shown. {remedy}")


def _examine_toolchain() -> None:
    with _step("importing JAX", _INSTALL_JAX):
        import jax

        from jax_hopper.toolchain import stack, target
    with _step("importing Triton", "Reinstall Triton."):
        stack.check()
        from jax_hopper.toolchain import assembler
    with _step("starting JAX", _INSTALL_JAX):
        devices = jax.local_devices()
        _tell("devices", [device.device_kind for device in devices])
        if devices[0].platform != "gpu":
            raise ToolchainError(
                f"JAX runs on {devices[0].platform}, and not on a GPU.",
                f"Unset JAX_PLATFORMS, and see that JAX's CUDA libraries are installed. {_INSTALL_JAX}",
            )
    with _step("loading a trial kernel", "Reinstall Triton."):
        gpu = target.resolve(devices[:1])
        _tell("target", gpu.name)
        ptxas = assembler.suited_to(gpu)
        _tell("assembler", {"path": str(ptxas.path), "release": ptxas.release})
        if ptxas.is_suspect:
            _tell("notes", f"ptxas {ptxas.release} can miscompile wgmma, so kernels are self-tested or slowed down.")
        assembler.check(gpu)
    with _step("launching kernels", "Check that the GPU has memory free, and report this with the doctor's output."):
        from jax_hopper.doctor import launches

        done = []
        for launch in launches.run(gpu):
            done.append(launch)
            _tell("launches", done)
            if not float(launch["error"]) < _MOST_ERROR:
                raise ToolchainError(
                    f"The {launch['kernel']} kernel for {launch['op']} gave results that are off by {launch['error']}.",
                    'Pass implementation="xla" on this machine, and report this with the doctor\'s output.',
                )


def main() -> None:
    for examine in (_examine_driver, _examine_toolchain):
        try:
            examine()
        except ToolchainError as fault:
            _tell("faults", {"cause": fault.cause, "remedy": fault.remedy})
    _tell("step", None)


if __name__ == "__main__":
    main()
