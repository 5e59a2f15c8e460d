"""Hundreds of random combinations of shapes and features."""

import pytest

from tests import machine
from tests.node import sweep

pytestmark = pytest.mark.thorough


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("name", sweep.NAMES)
def test_random_call_meets_the_accuracy_rule(name):
    trial = sweep.draw(name)
    print(f"SWEEP_SEED={sweep.SEED}: {trial}")
    trial.check()


@pytest.mark.parametrize("name", sweep.NAMES[::20])
def test_random_call_is_one_that_its_kernel_takes(name, unbuilt):
    function, arguments = sweep.draw(name).program()
    assert "triton_kernel_call" in machine.lower_for_cuda(function, *arguments).as_text()
