import pytest

import jax_hopper
from tests import machine
from tests.attention import judge


@pytest.fixture
def chosen(monkeypatch):
    """Gives the back ends of a call's passes. The interpreter poses as a Hopper GPU with few SMs."""
    if machine.INTERPRETING:
        monkeypatch.setattr(machine.target, "resolve", lambda _=None: machine.target.Target(90, multiprocessors=2))

    def of(call):
        function, arguments = judge.function(call, "triton")
        return {record.kernel for record in jax_hopper.explain(function, *arguments)}

    return of
