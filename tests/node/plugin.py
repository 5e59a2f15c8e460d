"""Makes a run a check of the node: a missing GPU or a hung kernel fails it. Load it with `-p tests.node.plugin`."""

import faulthandler
import os

import pytest

_STDERR = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--hang-seconds", type=float, default=180, help="how long a test may take before it ends the run")


def pytest_configure(config):
    # During a test, the descriptor itself is captured.
    config.stash[_STDERR] = os.dup(2)
    # xdist would hand the test that hung to one new worker after another.
    config.option.maxworkerrestart = "0"


def _why_unfit():
    # Not at the top, since conftest.py's settings must come before JAX.
    from jax_hopper import ToolchainError
    from tests import machine

    if machine.INTERPRETING:
        return "TRITON_INTERPRET=1 keeps the kernels from the GPU"
    try:
        if reason := machine.why_no_kernel("hopper"):
            return reason
        from jax_hopper.toolchain import assembler

        assembler.check(machine.target.resolve())
    except (ToolchainError, RuntimeError) as error:
        return str(error)
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    if not hasattr(session.config, "workerinput") and (reason := _why_unfit()):
        pytest.exit(f"No usable Hopper GPU: {reason}\npython -m jax_hopper doctor says more.", returncode=1)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A worker may lack the GPU that the first process had, and would then skip."""
    if item.get_closest_marker("gpu") and (reason := _why_unfit()):
        pytest.fail(f"No usable Hopper GPU: {reason}", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Nothing interrupts a wait for the GPU, so the worker exits, and xdist fails its test."""
    # The sanitizer's tests have a longer limit of their own.
    if not item.get_closest_marker("sanitizer"):
        seconds = item.config.getoption("hang_seconds")
        faulthandler.dump_traceback_later(seconds, file=item.config.stash[_STDERR], exit=True)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()
