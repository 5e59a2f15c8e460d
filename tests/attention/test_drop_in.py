"""Forms of arguments that `jax.nn.dot_product_attention` takes, with it as the yardstick."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests.attention import judge
from tests.attention.cases import F32, coin, ints, normal
from tests.decode import calls
from tests.machine import KERNELS
from tests.scaling import rings

BATCHED = dict(zip(("query", "key", "value"), normal(3, 1, 12, 2, 8, dtype=F32), strict=True))
UNBATCHED = {name: x[0] for name, x in BATCHED.items()}
FORMS = {
    "unbatched with lengths": UNBATCHED | {"query_seq_lengths": ints(9), "key_value_seq_lengths": ints(5)},
    "unbatched with a mask": UNBATCHED | {"mask": coin(1, 2, 12, 12)},
    "unbatched with a bias": UNBATCHED | {"bias": normal(1, 1, 12, 12, dtype=F32)},
    "unbatched query": {"query": UNBATCHED["query"]},
    "unbatched key": {"key": UNBATCHED["key"]},
    "integer bias": {"bias": np.arange(12, dtype=np.int8) % 3},
    "scale with an axis": {"scale": np.full(1, 0.2, F32)},
    "scale with four": {"scale": np.full((1, 1, 1, 1), 0.2, F32)},
    "flag of None": {"is_causal": None},
    "window": {"local_window_size": (3, 1)},
    "window in an array": {"local_window_size": ints(3, 1)},
    "window with axes": {"local_window_size": (ints(3), ints(1))},
    "window of floats": {"local_window_size": (2.7, np.inf)},
    "window as wide as int32": {"local_window_size": (2**31 - 13, 0)},
}


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["known", "traced"])
@pytest.mark.parametrize("name", FORMS)
def test_form_means_what_it_does_to_jax_nn(name, transform):
    with jax.default_matmul_precision("highest"):
        got, want = (
            transform(function)(**BATCHED | FORMS[name])
            for function in (jax_hopper.attention, jax.nn.dot_product_attention)
        )
    np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


@pytest.mark.parametrize("right", [4, -2])
@pytest.mark.parametrize("offset", [3, ints(3, -1)], ids=["one offset", "an offset each"])
def test_traced_window_holds_beside_causality_and_an_offset(offset, right):
    window = np.int32(5), np.int32(right)
    call = judge.random_call(T=20, D=8, dtype=F32, is_causal=True, query_offset=offset, local_window_size=window)
    judge.check(call, "xla")


@pytest.mark.parametrize("implementation", KERNELS)
def test_traced_window_on_a_kernel(implementation):
    judge.check(judge.random_call((1,), local_window_size=(np.int32(70), np.int32(9))), implementation)


@pytest.mark.parametrize("implementation", [None, *KERNELS])
@pytest.mark.parametrize("form", ["contiguous", "paged"])
def test_traced_window_while_decoding(form, implementation):
    if form == "paged":
        case = calls.paged(16, (200, 20), T=2, local_window_size=(50, 0))
    else:
        options = {"query_offset": 250, "local_window_size": (50, 0)}
        case = calls.contiguous(judge.random_call(T=2, S=300, N=4, K=1, **options))
    case.options = dict(case.options)
    case.arrays["local_window_size"] = case.options.pop("local_window_size")
    case.check(implementation)


@pytest.mark.parametrize("layout", rings.LAYOUTS)
def test_traced_window_in_a_ring(layout):
    call = judge.random_call(T=24, D=8, dtype=F32, is_causal=True, local_window_size=np.int32(9), precision="highest")
    judge.check(call, None, rings.mapped(3, layout))


def test_known_window_in_an_array_stays_known_under_jit():
    negative = functools.partial(jax_hopper.attention, local_window_size=jnp.array([-1, 0]))
    with pytest.raises(ValueError, match="local_window_size must not be negative"):
        jax.jit(negative)(**BATCHED)
