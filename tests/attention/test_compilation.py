"""What can be told of the kernels with no GPU."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from jax_hopper.ops import dispatch
from tests.attention import cases, judge
from tests.derivatives import tangent
from tests.machine import disassemble, lower_for_cuda, thorough

# Between them: both dtypes, every tile shape, and every option.
HOPPER_VARIANTS = [
    "size128_float16_grouped",
    *map(thorough, ("size64_causal", "size256", "everything64", "everything128")),
    *map(thorough, ("long_narrow_causal", "sizes72_72", "sizes192_128")),
    *map(thorough, ("reproducible_wide", "bias_and_key_mask", "documents", "many_tiles", "many_tiles_wide")),
    *map(thorough, ("pairs", "pairs_wide_lengths", "pairs_160_dropout", "bias_by_key_rich", "everything256")),
]


def spilt_bytes(binary):
    return int(re.search(r"(\d+) bytes spill stores", binary.report)[1])


@pytest.fixture
def binaries(built_by):
    return lambda call, implementation: built_by(*judge.function(call, implementation))


@pytest.mark.parametrize("name", HOPPER_VARIANTS)
def test_hopper_kernels_use_wgmma_and_tma_and_fit(name, binaries):
    main = [
        x for x in binaries(cases.CASES[name](), "hopper") if re.fullmatch("hopper_attention_(for|back)ward", x.name)
    ]
    assert len({binary.name for binary in main}) == 2
    for binary in main:
        code = disassemble(binary)
        assert re.search(r"\.target\s+sm_90a", code)
        assert "HGMMA" in code and "UTMALDG" in code and "USETMAXREG" in code
        assert 0 < binary.shared_memory <= 227 * 1024
        # The assembler's words for serialising `wgmma`, or ignoring the split of registers.
        assert "Performance Loss" not in binary.report


@pytest.mark.parametrize(
    "options",
    [
        {"bias": np.zeros((200, 200)), "softcap": 5.0},
        thorough({"segment_ids": np.zeros((2, 200), int), "softcap": 5.0}),
    ],
    ids=["four stages", "two stages"],
)
def test_forward_kernel_whose_tiles_fill_shared_memory_has_room_for_a_remainder(options, built_by):
    attend = functools.partial(jax_hopper.attention, implementation="hopper", **options)
    (binary,) = built_by(lambda x: jax.vjp(attend, x, x, x), [jax.ShapeDtypeStruct((2, 200, 2, 128), jnp.bfloat16)])
    assert binary.shared_memory <= 227 * 1024


@pytest.mark.parametrize("size", [128, thorough(64), thorough(192), thorough(256)])
def test_tangent_kernel_overlaps_its_products_and_keeps_to_its_registers(size, built_by):
    array = jax.ShapeDtypeStruct((1, 4096, 1, size), jnp.bfloat16)
    built = built_by(tangent(functools.partial(jax_hopper.attention, implementation="hopper")), [array] * 3)
    (binary,) = (x for x in built if x.name == "hopper_attention_tangent")
    assert "Performance Loss" not in binary.report and spilt_bytes(binary) < 100


@pytest.mark.parametrize("size", [128, thorough(64)])
def test_float32_kernels_overlap_their_products_and_keep_to_their_registers(size, binaries):
    main = [x for x in binaries(judge.random_call(D=size, dtype=np.float32), None) if "float32" in x.name]
    assert len(main) == 3
    for binary in main:
        assert "Performance Loss" not in binary.report and spilt_bytes(binary) < 100


def test_three_warpgroups_keep_their_steps_in_registers(built_by):
    """They have none to spare, and one more branch in the softmax spills hundreds of bytes."""
    array = jax.ShapeDtypeStruct((1, 4096, 16, 64), jnp.bfloat16)
    (binary,) = built_by(lambda x: jax_hopper.attention(x, x, x, implementation="hopper"), [array])
    assert spilt_bytes(binary) < 100


@pytest.mark.thorough
def test_pairs_with_block_lists_keep_their_addresses_in_uniform_registers(built_by):
    """Every step of a causal ring is such a call. Once the CTA's rank spills, hundreds of bytes follow it."""

    def gradient(x, offset):
        return jax.vjp(lambda x: jax_hopper.attention(x, x, x, is_causal=True, query_offset=offset), x)[1](x)

    arguments = jax.ShapeDtypeStruct((1, 16384, 16, 128), jnp.bfloat16), jax.ShapeDtypeStruct((), jnp.int32)
    (binary,) = (x for x in built_by(gradient, arguments) if x.name == "hopper_attention_backward")
    assert spilt_bytes(binary) < 250


@pytest.mark.parametrize(
    ("architecture", "kibibytes", "name"),
    [
        thorough("sm_80", 163, "everything128"),
        thorough("sm_86", 99, "everything256"),
        ("sm_86", 99, "float32_highest_softcap"),
        thorough("sm_89", 99, "float32_widest"),
        thorough("sm_90a", 227, "everything48"),
        thorough("sm_100a", 227, "size128_causal"),
        thorough("sm_121a", 99, "sizes512_512"),
    ],
)
def test_portable_kernels_serve_other_gpus_and_float32(architecture, kibibytes, name, offline, binaries):
    offline(architecture)
    main = [binary for binary in binaries(cases.CASES[name](), None) if binary.name.startswith("portable")]
    assert len(main) >= 3
    for binary in main:
        code = disassemble(binary)
        assert re.search(rf"\.target\s+{architecture}\b", code) and "MMA" in code
        assert binary.shared_memory <= kibibytes * 1024


@pytest.mark.parametrize("implementation", ["hopper", "portable"])
def test_new_batch_lengths_heads_and_band_need_no_new_cubin(implementation, binaries):
    first = binaries(judge.random_call((1,), 1, N=1), implementation)
    second = binaries(judge.random_call((3, 2), 300, 77, N=5, is_causal=True, scale=1.0), implementation)
    assert [binary.cubin for binary in first] == [binary.cubin for binary in second]


def test_operands_reach_the_kernels_in_place(unbuilt):
    """No transposed, padded or repeated copy: not for ragged lengths, grouped heads, or anything that `vmap` shares."""
    query, key = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((3, 2, 333, 8, 128), (2, 555, 2, 128)))
    bias, mask = (jax.ShapeDtypeStruct((2, 8, 333, 555), dtype) for dtype in (jnp.bfloat16, bool))
    mapped = jax.vmap(jax_hopper.attention, (0, None, None, None, None))
    text = lower_for_cuda(mapped, query, key, key, bias, mask).as_text()
    assert text.count("@triton_kernel_call.hopper_attention_forward") == 1
    made = set(re.findall(r"stablehlo\.(?!custom_call|reshape)\w+ .*-> tensor<(\w*(?:555|333)\w*)x(?:bf16|i1)>", text))
    # Which queries and keys are live, and the words of the packed mask that say so.
    small = {"1x1x333", "1x2x333", "1x2x555", "1x2x8x20x333", "1x2x8x12x555"}
    assert made - small <= {"1x2x555x2x128", "1x2x8x333x555"}


@pytest.mark.parametrize("name", ["documents", "everything64"])
def test_nothing_but_mask_and_bias_holds_all_scores(name, unbuilt):
    call = cases.CASES[name]()
    call.options.pop("mask", None)
    call.arrays.pop("bias", None)
    results, arguments = judge.function(call, "hopper")
    lengths = {str(call.arrays[operand].shape[-3]) for operand in ("query", "key")}
    for shape in re.findall(r"tensor<([\dx]+)x", lower_for_cuda(results, *arguments).as_text()):
        assert sum(size in lengths for size in shape.split("x")) < 2, shape


def test_falling_back_on_a_gpu_warns_once_with_the_reason(offline):
    offline("sm_75")
    dispatch.warn_of_fallback.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (8, 9):
            results, arguments = judge.function(judge.random_call(T=length), None)
            assert "triton" not in lower_for_cuda(results, *arguments).as_text()
    assert ["needs sm_80 or later, and this GPU is sm_75" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(
    ("architecture", "options", "implementation", "error", "message"),
    [
        ("sm_80", {}, "hopper", jax_hopper.ToolchainError, r"needs a Hopper GPU \(sm_90a\), and this one is sm_80"),
        ("sm_100a", {}, "hopper", jax_hopper.ToolchainError, "this one is sm_100a"),
        ("sm_90a", {"dtype": np.float32}, "hopper", ValueError, "takes bfloat16 and float16, got float32"),
        ("sm_90a", {"D": 20}, "hopper", ValueError, "multiples of 8 up to 256, got 20"),
        ("sm_90a", {"dtype": np.float32, "precision": "F32_F32_F32"}, "triton", ValueError, "precision"),
        ("sm_90a", {"precision": "BF16_BF16_BF16"}, "hopper", ValueError, "precision"),
    ],
)
def test_named_kernel_that_cannot_run_says_why(
    architecture, options, implementation, error, message, offline, binaries
):
    offline(architecture)
    with pytest.raises(error, match=message):
        binaries(judge.random_call(**options), implementation)


@pytest.mark.thorough
def test_default_matmul_precision_counts_where_the_call_was_traced(binaries):
    def cubins(**options):
        return [x.cubin for x in binaries(judge.random_call(D=16, dtype=np.float32, **options), "portable")]

    with jax.default_matmul_precision("highest"):
        by_default = cubins()
    assert by_default == cubins(precision="highest") != cubins()
