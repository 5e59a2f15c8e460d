"""What can be told of the kernels with no GPU."""

import dataclasses
import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from jax_hopper.ops import dispatch
from tests.accuracy import gradients
from tests.machine import disassemble, lower_for_cuda
from tests.matmul import cases, judge


def like(*shapes, dtype=jnp.bfloat16):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def kept(function):
    return lambda *arrays: jax.vjp(function, *arrays)[0]


def experts(lhs, rhs, implementation=None):
    return jax_hopper.ragged_dot(lhs, rhs, np.array([1, 2], np.int32), implementation=implementation)


# Between them: every tile shape, both kinds of sums, and each kind of epilogue and of schedule.
HOPPER_VARIANTS = {
    "clusters": (kept(jax_hopper.gated_matmul), like((8192, 4096), (4096, 8192), (4096, 8192)), "HGMMA.64x256"),
    "float16_gated": (
        kept(jax_hopper.gated_matmul),
        like((256, 128), (128, 256), (128, 256), dtype=np.float16),
        "HGMMA.64x256",
    ),
    "float8": (
        lambda a, b, bias: jax_hopper.matmul(a, b, bias, a_scale=2.0, activation="gelu"),
        [*like((40, 256), dtype=cases.E5M2), *like((256, 40000), dtype=cases.E4M3), *like((40000,))],
        r"QGMMA.\w+.F32.E5M2.E4M3",
    ),
    "stream_k": (jax_hopper.matmul, like((2176, 8192), (8192, 2048)), r"LDG.E.128.STRONG"),
    "cluster_k": (jax_hopper.matmul, like((16, 8192), (8192, 1024)), r"STAS.128"),
    "ragged": (gradients(experts), like((9000, 128), (2, 128, 128), dtype=np.float16), r"UTMA(LDG|STG).4D"),
}


@pytest.mark.parametrize("name", HOPPER_VARIANTS)
def test_hopper_kernels_use_wgmma_and_tma_and_fit(name, built_by):
    function, arguments, instruction = HOPPER_VARIANTS[name]
    binaries = built_by(function, arguments)
    assert {binary.name for binary in binaries} == {"hopper_matmul"}
    for binary in binaries:
        code = disassemble(binary)
        assert re.search(instruction, code) and "UTMASTG" in code and ("MULTICAST" in code) == (name == "clusters")
        assert "Performance Loss" not in binary.report and ", 0 bytes spill stores" in binary.report


@pytest.mark.parametrize(
    ("architecture", "kibibytes", "name"),
    [
        ("sm_80", 163, "float8"),
        ("sm_86", 99, "gated"),
        ("sm_89", 99, "float32"),
        ("sm_100a", 227, "ragged_full"),
        ("sm_121a", 99, "float32_highest"),
    ],
)
def test_portable_kernel_serves_other_gpus(architecture, kibibytes, name, offline, built_by):
    offline(architecture)
    (binary,) = built_by(functools.partial((cases.CASES | cases.LARGE)[name](), None), ())
    code = disassemble(binary)
    assert binary.name == "portable_matmul" and binary.shared_memory <= kibibytes * 1024
    assert re.search(rf"\.target\s+{architecture}\b", code) and "MMA" in code
    # Loads of 16 bytes, which an alignment that the compiler cannot see would narrow.
    assert re.search(r"LDG(STS)?\.E[.\w]*\.128", code)


@pytest.fixture
def launches(offline, monkeypatch):
    """Lowers with a stand-in for the Hopper kernel, and gives each spec that it got and the module's text."""
    from jax_hopper.kernels.matmul.sm90 import backend

    specs = []

    def run(spec, *_):
        specs.append(spec)
        return {name: jnp.zeros(spec.shape, spec.dtype) for name in spec.written}

    monkeypatch.setattr(backend, "MATMUL", dataclasses.replace(backend.MATMUL, run=run))
    return lambda function, *arguments: (specs, lower_for_cuda(function, *arguments).as_text())


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (jax_hopper.matmul, [(2, 3, 40, 64), (64, 72)]),
        (functools.partial(jax_hopper.matmul, transpose_b=True), [(5, 40, 64), (5, 72, 64)]),
        (jax.vmap(jax_hopper.matmul, (None, 0)), [(40, 64), (5, 64, 72)]),
        (
            functools.partial(jnp.einsum, "bthd,hdf->btf", _dot_general=jax_hopper.dot_general),
            [(2, 9, 3, 8), (3, 8, 72)],
        ),
        (experts, [(40, 64), (2, 64, 72)]),
    ],
)
def test_a_product_and_its_gradients_are_three_launches_that_copy_nothing(function, shapes, launches):
    specs, text = launches(gradients(function), *like(*shapes))
    assert len(specs) == 3
    assert "transpose %" not in text and "dot_general %" not in text


def test_gated_product_writes_only_its_result_unless_differentiated(launches):
    arrays = like((40, 64), (64, 72), (64, 72))
    launches(jax_hopper.gated_matmul, *arrays)
    specs, _ = launches(kept(jax_hopper.gated_matmul), *arrays)
    assert [spec.written for spec in specs] == [("result",), ("result", "preactivation", "up_sums")]


def test_small_results_split_k_and_large_ones_share_loads(offline):
    shapes = ((16, 8192), (8192, 1024)), ((768, 32768), (32768, 768)), ((8192, 4096), (4096, 8192))
    few_rows, weight_grad, large = (jax_hopper.explain(jax_hopper.matmul, *like(*x))[0].config for x in shapes)
    assert few_rows.consumers == 1 and few_rows.cluster_k > 2 and weight_grad.split_k > 1
    assert (large.cluster, large.split_k, large.stream_k) == (2, 1, False)


def test_cases_of_shared_tiles_take_the_paths_that_they_name(offline):
    for name, build in cases.HUGE.items():
        if name.startswith(("stream_k", "cluster_k")):
            config = jax_hopper.explain(functools.partial(build(), None))[0].config
            assert config.stream_k if name == "stream_k" else config.cluster_k > 1, name


@pytest.mark.parametrize("name", ["float32", "columns7"])
def test_on_hopper_the_default_leaves_to_xla_what_xla_does_faster(name, offline):
    results, arguments = judge.function(cases.CASES[name](), None)
    assert "triton" not in lower_for_cuda(results, *arguments).as_text()


@pytest.mark.parametrize("implementation", ["xla", None])
@pytest.mark.parametrize(("rows", "columns", "summed_in"), [(1, 7, "f32"), (9, 1, "f32"), (9, 7, "bf16")])
def test_xla_is_asked_for_float32_where_it_would_multiply_in_16_bits(
    rows, columns, summed_in, implementation, offline, monkeypatch
):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    product = functools.partial(jax_hopper.matmul, implementation=implementation)
    text = lower_for_cuda(product, *like((rows, 5), (5, columns))).as_text()
    assert re.findall(r"dot_general .* -> tensor<[\dx]*(\w+)>", text) == [summed_in]


def test_falling_back_on_a_gpu_warns_once_with_the_reason(offline):
    offline("sm_75")
    dispatch.warn_of_fallback.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lower_for_cuda(gradients(jax_hopper.matmul), *like((8, 8), (8, 8)))
    assert ["matmul is running through XLA: the portable kernel needs sm_80" in str(x.message) for x in caught] == [
        True
    ]


@pytest.mark.parametrize(
    ("name", "options", "implementation", "message"),
    [
        ("float32", {}, "hopper", "takes bfloat16, float16 and float8, got float32"),
        ("columns7", {}, "hopper", "rows of a multiple of 16 bytes, got one of 7 in bfloat16"),
        ("float32", {"precision": "F32_F32_F32"}, "triton", "takes a precision of default, high or highest"),
    ],
)
def test_named_kernel_that_cannot_run_says_why(name, options, implementation, message, offline):
    with pytest.raises(ValueError, match=message):
        lower_for_cuda(functools.partial(cases.CASES[name](), implementation, **options))


@pytest.mark.parametrize("implementation", ["hopper", "portable"])
@pytest.mark.parametrize("shapes", [((2**31, 8), (8, 8)), ((8, 2**30), (2**30, 8)), ((2**30, 1, 8), (2**30, 8, 8))])
def test_sizes_that_32_bits_cannot_count_are_refused(shapes, implementation, offline):
    with pytest.raises(ValueError, match="takes fewer than 1073741824 rows, columns, terms of K or tiles"):
        lower_for_cuda(functools.partial(jax_hopper.matmul, implementation=implementation), *like(*shapes))


def test_up_must_start_on_16_bytes_even_where_the_sums_are_float32(offline):
    function = kept(functools.partial(jax_hopper.gated_matmul, implementation="hopper"))
    with pytest.raises(ValueError, match="rows of a multiple of 16 bytes, got one of 36 in float16"):
        lower_for_cuda(function, *like((128, 64), (64, 2, 36), dtype=np.float16))


def test_default_matmul_precision_counts_where_the_call_was_traced():
    def precisions(**options):
        jaxpr = jax.make_jaxpr(gradients(functools.partial(jax_hopper.matmul, **options)))
        return re.findall(r"precision=Precision\.(\w+)", str(jaxpr(*like((8, 8), (8, 8), dtype=np.float32))))

    with jax.default_matmul_precision("highest"):
        assert precisions() == ["HIGHEST"] * 3
    assert precisions() == ["DEFAULT"] * 3
