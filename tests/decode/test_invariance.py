"""With `batch_invariant`, a query's bits depend on neither the rest of the batch nor the chunks of its sequence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests.attention.cases import F16, F32, ints, normal
from tests.decode.calls import latent, paged
from tests.machine import HOPPER, KERNELS, PORTABLE, thorough
from tests.matmul.cases import E4M3

LENGTH, PAGE_SIZE = 420, 16
_whole = functools.partial(paged, PAGE_SIZE, (LENGTH,), T=LENGTH, N=4, K=1)


def _uneven_scores(**options):
    """Maxima rise often and by much, and every seventh query's are huge."""
    case = _whole(**options)
    case.arrays["query"] *= np.resize([1, 4, 1, 9, 0.1, 2, 900], LENGTH).astype(case.arrays["query"].dtype)[
        :, None, None
    ]
    return case


def _relative(score, b, h, q, k):
    return score - 0.01 * (h + 1) * jnp.abs(q - k)


CASES = {
    "plain": lambda: _whole(D=128),
    "float16": lambda: _uneven_scores(dtype=F16),
    "traced scale": lambda: _uneven_scores(scale=np.array(0.2, F32)),
    "window, softcap and sinks": lambda: _whole(local_window_size=(70, 0), softcap=6.0, sinks=normal(4, dtype=F32)),
    "sinks without groups": lambda: _whole(N=2, K=2, local_window_size=(70, 0), sinks=normal(2, dtype=F32)),
    "float8": lambda: _whole(stored=(E4M3, E4M3), scales=(0.7, 0.3)),
    "latent": lambda: latent(PAGE_SIZE, (LENGTH,), T=LENGTH, N=6, local_window_size=(300, 0)),
}
FOR_OTHER_KERNELS = {
    "float32": lambda: _whole(dtype=F32),
    "float8 keys alone": lambda: _whole(stored=(E4M3, jnp.bfloat16), scales=(0.7, None)),
    "wide": lambda: _whole(D=264),
}


def _assert_invariant(case, implementation, **functions):
    """The whole prefill is compared with a step alone, a chunk beside other sequences, and a ragged batch."""
    query, table = case.arrays["query"][0], case.arrays["page_table"]
    shared = {name: x for name, x in case.arrays.items() if name not in ("query", "page_table", "lengths")}
    options = case.options | functions | {"implementation": implementation, "batch_invariant": True}

    def call(function, **arrays):
        return jax.device_get(jax.jit(lambda x: function(**x, **options, return_residual=True))(shared | arrays))

    def assert_same(got, rows):
        for result, whole in zip(got, want, strict=True):
            assert not np.isnan(result).any()
            np.testing.assert_array_equal(result, whole[0, rows])

    want = call(jax_hopper.paged_attention, query=query[None], page_table=table, lengths=ints(LENGTH))
    for ends, count, columns in ((ints(171), 1, 11), (ints(420, 300, 37, 129), 37, 40)):
        rows, own = ends[:, None] + np.arange(-count, 0), np.resize(table, columns)[None].repeat(len(ends), 0)
        assert_same(call(jax_hopper.paged_attention, query=query[rows], page_table=own, lengths=ends), rows)
    ends, counts = ints(420, 1, 256, 333, 257, 90), ints(1, 1, 1, 150, 2, 0)
    rows = np.concatenate([np.arange(end - count, end) for end, count in zip(ends, counts, strict=True)])
    arrays = {"query": query[rows], "page_table": table.repeat(len(ends), 0), "lengths": ends, "query_lengths": counts}
    assert_same(call(jax_hopper.ragged_paged_attention, **arrays), rows)


@pytest.mark.parametrize("implementation", [HOPPER])
@pytest.mark.parametrize("name", CASES)
def test_bits_depend_on_neither_batch_nor_chunks(name, implementation):
    _assert_invariant(CASES[name](), implementation)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["plain", *map(thorough, ["window, softcap and sinks", *FOR_OTHER_KERNELS])])
def test_the_portable_kernel_is_invariant_too(name):
    _assert_invariant((CASES | FOR_OTHER_KERNELS)[name](), None if name in FOR_OTHER_KERNELS else "portable")


@pytest.mark.parametrize("implementation", [HOPPER])
def test_functions_keep_it(implementation):
    functions = {"score_mod": _relative, "mask_mod": lambda b, h, q, k: (k < 4) | (q - k < 100)}
    _assert_invariant(_whole(), implementation, **functions)


def _check(case, implementation):
    case.options = case.options | {"batch_invariant": True}
    case.check(implementation)


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize("queries", [1, 40])
def test_results_meet_the_accuracy_rule(queries, implementation):
    _check(paged(16, (300, 0, 70), T=queries, sinks=normal(4, dtype=F32)), implementation)


@pytest.mark.parametrize("implementation", [HOPPER, PORTABLE])
def test_latent_results_meet_it(implementation):
    _check(latent(16, (300, 0, 70), T=2, N=4, D=72, Dv=40), implementation)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"implementation": "xla"}, ValueError, 'cannot run with implementation="xla". It needs a kernel'),
        (
            {"score_mod": lambda score, *_: jnp.sin(score)},
            ValueError,
            "batch_invariant=True cannot run: no kernel takes",
        ),
        ({}, jax_hopper.ToolchainError, "batch_invariant=True cannot run: the kernels need an NVIDIA GPU"),
        ({"implementation": "hopper"}, jax_hopper.ToolchainError, "implementation='hopper' cannot run: the kernels"),
        ({"batch_invariant": "yes"}, TypeError, "batch_invariant must be"),
    ],
)
def test_a_call_that_would_run_through_xla_raises(options, error, message):
    attend = functools.partial(jax_hopper.paged_attention, **{"batch_invariant": True} | options)
    with pytest.raises(error, match=message):
        jax.jit(lambda x: attend(**x)).trace(paged(16, (20,)).arrays).lower(lowering_platforms=("cpu",))
