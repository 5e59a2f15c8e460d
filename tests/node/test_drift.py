"""Repeats of a call give the same bits, with CUDA graphs off and on. Each block has several tiles."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import machine
from tests.attention.cases import F16, documents, dropout, normal
from tests.attention.judge import random_call, random_tangent
from tests.decode.calls import contiguous, latent, paged
from tests.matmul.cases import E4M3, HUGE
from tests.node.trial import Trial
from tests.quantization import attention as narrow
from tests.quantization import cases as quantized

REPEATS = 200


def attention(batch=(8,), T=1024, N=8, K=2, **options):
    return lambda: random_call(batch, T, N=N, K=K, **options)


def uneven(count, most):
    return np.random.default_rng(0).integers(most, size=count)


QUICK = {
    "attention": attention(D=128, is_causal=True),
    "pairs": attention(batch=(4,), T=2048, K=8, D=128, is_causal=True),
    "reproducible": lambda: attention(D=128, is_causal=True, reproducible=True, bias=normal(1, 1, 1024, 1024))(),
    "decode": lambda: contiguous(random_call((40,), 1, 3000, 8, 2, 128, key_value_seq_lengths=uneven(40, 3000))),
    **{
        name: HUGE[name]
        for name in ("waves_of_one_step", "waves_float8", "waves_ragged", "stream_k", "cluster_k_gated")
    },
}
THOROUGH = {
    "three_warpgroups": attention(T=1600, return_residual=True),
    "ping_pong": attention(batch=(2,), T=2200, N=16, K=16, is_causal=True),
    "heads_together": attention(N=16, K=8, D=128, is_causal=True),
    "pairs_wide": attention(T=1000, D=256, dtype=F16, is_causal=True),
    "pairs_192": attention(T=1000, K=8, D=192, Dv=128, is_causal=True),
    "reproducible_pairs": attention(batch=(4,), T=2048, D=256, is_causal=True, reproducible=True),
    "masks_from_lists": lambda: attention(
        D=128,
        mask=np.tri(1024, dtype=bool),
        segment_ids=np.stack([documents(300, 1, 650, -73)] * 8),
        key_value_seq_lengths=uneven(8, 1024),
    )(),
    "split": attention(batch=(1,), T=40, S=8192, D=128),
    "tangent": lambda: random_tangent((8,), 1024, N=8, K=2, D=128, is_causal=True),
    "softcap_and_dropout": attention(local_window_size=300, softcap=20.0, **dropout()),
    "paged": lambda: paged(16, uneven(40, 2000), N=8, D=128),
    "paged_float8": lambda: paged(64, uneven(40, 2000), T=2, N=8, D=128, stored=(E4M3, E4M3), scales=(0.7, 0.3)),
    "latent": lambda: latent(64, uneven(40, 2000), N=128),
    "prefill": lambda: paged(48, uneven(16, 2000), T=500, N=8, D=128),
    "prefill_float8": lambda: paged(48, uneven(16, 2000), T=500, N=8, D=128, stored=(E4M3, E4M3), scales=(0.7, 0.3)),
    **{name: HUGE[name] for name in ("waves", "waves_few_rows", "waves_gated", "waves_ragged_small_groups")},
}
# Their kernels have no `implementation` of their own.
CORNERS = {
    "short": attention(batch=(500,), T=40),
    "wide": attention(batch=(2,), D=512, is_causal=True),
    "float32": attention(D=128, is_causal=True, dtype=np.float32),
    "float8": lambda: narrow.float8(contiguous(attention(D=128, is_causal=True)())),
    "float8_by_token": lambda: narrow.float8(paged(48, uneven(16, 2000), T=500, N=8, D=256), *[narrow.TOKEN] * 3),
    "int8_decoding": lambda: narrow.cache(paged(16, uneven(40, 2000), N=8, D=128)),
    "int8_prefill": lambda: narrow.cache(paged(48, uneven(16, 2000), T=500, N=8, D=128)),
    **{name: quantized.HUGE[name] for name in ("int4_prefill", "int4_decode", "blocks_by_column")},
}


def same_bits(first, again):
    bits = functools.partial(jax.lax.bitcast_convert_type, new_dtype=f"uint{8 * first.dtype.itemsize}")
    return ((bits(first) == bits(again)) & ~jnp.isnan(first)).all()


def same_but_for_order(first, again):
    """Float32 sums taken in another order differ a little, and so may round to the next value."""
    unit = float(jnp.finfo(first.dtype).eps)
    first, again = first.astype(jnp.float32), again.astype(jnp.float32)
    return (jnp.abs(first - again) <= unit * jnp.abs(first) + 2.0**-18 * jnp.abs(first).max()).all()


@pytest.mark.parametrize("implementation", machine.KERNELS_ON_GPU)
@pytest.mark.parametrize("name", [*QUICK, *map(machine.thorough, THOROUGH)])
def test_200_repeats_do_not_drift(name, implementation):
    assert_no_drift(Trial(implementation, (QUICK | THOROUGH)[name]()))


@pytest.mark.thorough
@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("name", CORNERS)
def test_200_repeats_of_a_corner_do_not_drift(name):
    assert_no_drift(Trial("triton", CORNERS[name]()))


def assert_no_drift(trial):
    function, arguments = trial.program()
    arguments = jax.device_put(arguments)
    lowered = jax.jit(function).lower(*arguments)
    programs = {
        commands: lowered.compile({"xla_gpu_enable_command_buffer": commands, "xla_gpu_graph_min_graph_size": 1})
        for commands in ("", "FUSION,CUSTOM_CALL")
    }
    is_in_any_order = trial.implementation == "hopper" and not trial.call.options.get("reproducible")

    def is_same(path, first, again):
        is_query_grad = jax.tree_util.keystr(path, simple=True) == "query"
        return (same_but_for_order if is_query_grad and is_in_any_order else same_bits)(first, again)

    first, compare = programs[""](*arguments), jax.jit(functools.partial(jax.tree.map_with_path, is_same))
    for commands, program in programs.items():
        # The launches queue up unawaited.
        verdicts = jax.device_get([compare(first, program(*arguments)) for _ in range(REPEATS)])
        drifted = jax.tree.map(lambda *repeats: REPEATS - int(sum(repeats)), *verdicts)
        assert not any(jax.tree.leaves(drifted)), f"repeats that differ, with graphs of {commands!r}: {drifted}"
