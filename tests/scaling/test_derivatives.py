"""Forward mode and second derivatives on meshes and in rings."""

import dataclasses

import jax
import numpy as np
import pytest

from tests import machine
from tests.accuracy import assert_close
from tests.attention import judge
from tests.derivatives import in_every_mode
from tests.machine import thorough
from tests.scaling import cases, rings
from tests.scaling.cases import CASES, PAIRS, collectives
from tests.scaling.test_ring import RINGS

QUICK = [
    ("batch and heads", "Auto"),
    *(("fewer key heads than shards", "Explicit"), ("depth before a gate", "Explicit"), ("columns", "shard_map")),
    ("ragged rows and columns", "Auto"),
]


class SecondOrder(cases.Case):
    # JAX's own `ragged_dot` has no second derivative.
    reference = None

    def results(self, function, primals, others):
        def named(primals):
            return {"output": function({**primals, **others})}

        modes = in_every_mode(named, primals, primals, named(primals))
        of_output, of_gradients = ([x for x in modes.values() if ("output" in x) == side] for side in (True, False))
        return sum(x["output"] for x in of_output), jax.tree.map(lambda *each: sum(each), *of_gradients)


@pytest.mark.parametrize(("name", "style"), [pair if pair in QUICK else thorough(*pair) for pair in PAIRS])
def test_they_match_one_device_and_gather_nothing_more(name, style):
    arrays = {
        name: (x.astype(np.float32) if x.dtype.itemsize == 2 else x, spec)
        for name, (x, spec) in CASES[name].arrays.items()
    }
    case = SecondOrder(**vars(dataclasses.replace(CASES[name], arrays=arrays)))
    with case.sharded(style) as (_, both, arguments):
        compiled = both.lower(*arguments).compile()
        got = compiled(*arguments)
    assert_close(got, case.on_one_device)
    if case.backward is not cases.ANY:
        assert set(collectives(compiled)) <= case.backward


@pytest.mark.parametrize("name", [thorough("NaN in padding"), thorough("window")])
def test_ring_of_devices_has_them(name):
    judge.check_derivatives(RINGS[name](32), None, rings.on_mesh(rings.mesh(2), "zigzag"))


@pytest.mark.thorough
def test_ring_with_every_option_has_them():
    """In float32, since the scale's is one number, in which a bfloat16 error has nothing to average out with."""
    call = RINGS["everything"](32)
    arrays = {name: x.astype(np.float32) if x.dtype.itemsize == 2 else x for name, x in call.arrays.items()}
    call = dataclasses.replace(call, arrays=arrays, options=call.options | {"precision": "highest"})
    judge.check_derivatives(call, None, rings.on_mesh(rings.mesh(2), "zigzag"))


@pytest.mark.parametrize("implementation", machine.ROUTES)
def test_ring_under_vmap_has_them(implementation):
    call = judge.random_call((1,), 24, N=1, D=16, is_causal=True, sinks=np.ones(1, np.float32))
    judge.check_derivatives(call, implementation, rings.mapped(3, "contiguous"))
