"""The table of features, and what a kernel is told of a GPU that lacks one."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from jax_hopper import ToolchainError, triton_call
from jax_hopper.ops import dispatch
from jax_hopper.toolchain import limits, stack
from jax_hopper.toolchain.architectures import ARCHITECTURES, Feature
from jax_hopper.toolchain.target import Target
from tests import machine

if reason := stack.why_unavailable():
    pytest.skip(reason, allow_module_level=True)

from jax_triton import TensorDescriptor

from jax_hopper.toolchain import assembler
from tests.toolchain import kernels

_GATHER = (
    "cp.async.bulk.tensor.2d.tile::gather4.shared::{}.global.mbarrier::complete_tx::bytes [r], [l, {{r,r,r,r,r}}], [r];"
)
INSTRUCTIONS = {
    Feature.MMA: "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {f,f,f,f}, {r,r}, {r}, {f,f,f,f};",
    Feature.FLOAT8: "cvt.rn.satfinite.e4m3x2.f32 h, f, f;",
    Feature.TMA: "cp.async.bulk.commit_group;",
    Feature.CLUSTERS: "barrier.cluster.arrive;",
    Feature.SETMAXNREG: "setmaxnreg.dec.sync.aligned.u32 40;",
    Feature.WGMMA: "wgmma.fence.sync.aligned;",
    Feature.TCGEN05: "tcgen05.fence::before_thread_sync;",
    Feature.GATHER: _GATHER.format("cta"),
    Feature.CLUSTER_GATHER: _GATHER.format("cluster"),
    Feature.SCATTER: "cp.async.bulk.tensor.2d.tile::scatter4.global.shared::cta.bulk_group [l, {r,r,r,r,r}], [r];",
    Feature.LAUNCH_CONTROL: "clusterlaunchcontrol.try_cancel.async.mbarrier::complete_tx::bytes.b128 [l], [l];",
}
REGISTERS = ".reg .b16 h; .reg .b32 r; .reg .f32 f; .reg .b64 l;"
X = np.zeros((64, 64), np.float32)


def succeeds(function, *arguments):
    try:
        function(*arguments)
    except ToolchainError:
        return False
    return True


@pytest.mark.parametrize("capability", ARCHITECTURES)
def test_table_and_patterns_agree_with_the_assembler(capability):
    if capability < 75:
        machine.needs_older_assembler()
    gpu = Target(capability)
    ptxas = assembler.suited_to(gpu)
    assert succeeds(ptxas.assemble, ptxas.kernel_of("", gpu), gpu)
    for feature in Feature:
        ptx = ptxas.kernel_of(REGISTERS + INSTRUCTIONS[feature], gpu)
        verdicts = succeeds(ptxas.assemble, ptx, gpu), succeeds(limits.check_features, "trial", ptx, gpu)
        assert verdicts == (gpu.has(feature),) * 2, feature


def lower(kernel, argument=X, described=False, **options):
    def call(x):
        x = TensorDescriptor.from_array(x, [1, 64]) if described else x
        return triton_call(x, kernel=kernel, out_type=X, grid=1, **options)

    return machine.lower_for_cuda(call, argument)


@pytest.mark.parametrize(
    ("architecture", "kernel", "options", "message"),
    [
        (
            "sm_121a",
            kernels.assembly,
            {"CODE": f"{{{REGISTERS} {INSTRUCTIONS[Feature.CLUSTER_GATHER]}}}"},
            r"uses TMA gather4 into a cluster's shared memory, which sm_121a \(GB10\) lacks.* on sm_100a \(B200",
        ),
        ("sm_121a", kernels.scatter, {"described": True}, r"TMA scatter4, which sm_121a .* sm_110a \(Thor\)\.$"),
        ("sm_90a", kernels.gather, {"described": True}, "TMA gather4, which sm_90a .* on sm_100a"),
        ("sm_80", kernels.gather, {"described": True}, "uses TMA, which sm_80 .* on sm_90a"),
        ("sm_120a", kernels.tensor_memory, {}, "tcgen05 and tensor memory, which sm_120a"),
        (
            "sm_100a",
            kernels.assembly,
            {"CODE": INSTRUCTIONS[Feature.WGMMA]},
            r"wgmma, .* sm_90a \(H100, H200, GH200\)\.$",
        ),
        ("sm_86", kernels.through_float8, {}, "float8 e4m3, which sm_86 .* on sm_89"),
        ("sm_89", kernels.copy, {"num_ctas": 2}, "clusters of blocks, which sm_89"),
        ("sm_130a", kernels.copy, {}, "does not know what sm_130a can do"),
        (
            "sm_60",
            kernels.square,
            {"SIZE": 128, "num_warps": 32},
            r"needs \d+ bytes of shared memory, but sm_60 gives a block 49152",
        ),
    ],
)
def test_kernel_is_told_what_the_gpu_lacks(architecture, kernel, options, message, offline):
    if architecture == "sm_60":
        machine.needs_older_assembler()
    offline(architecture)
    with pytest.raises(ToolchainError, match=message):
        lower(kernel, **options)


def test_gluon_kernel_for_hopper_is_refused_elsewhere_before_llvm_can_abort(offline):
    from tests.toolchain.test_triton_call import MATRIX, specialised_square

    offline("sm_121a")
    with pytest.raises(ToolchainError, match="uses wgmma, which sm_121a"):
        machine.lower_for_cuda(lambda x: specialised_square(x), MATRIX)


def test_gather_into_a_blocks_own_memory_builds_for_sm_121a(offline):
    offline("sm_121a")
    assert "triton_kernel_call" in lower(kernels.gather, described=True).as_text()


def both_ops(x, **options):
    return jax_hopper.attention(x, x, x, **options), jax_hopper.matmul(x[:, 0], x[:, 0], transpose_b=True, **options)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_89", "sm_100a", "sm_103a", "sm_120a", "sm_121a"])
def test_our_ops_compile_for_each_other_architecture(architecture, offline, built_by):
    offline(architecture)
    binaries = built_by(lambda x: both_ops(x), [jax.ShapeDtypeStruct((32, 1, 16), jnp.bfloat16)])
    assert [binary.name for binary in binaries] == ["portable_attention_forward", "portable_matmul"]
    assert all(f"for '{architecture}'" in binary.report for binary in binaries)


@pytest.mark.parametrize(
    ("capability", "cause"), [("6.0", "this GPU is sm_60"), ("13.0", "not know what sm_130a can do")]
)
def test_on_a_gpu_without_kernels_our_ops_warn_once_and_tests_skip(capability, cause, attached, monkeypatch):
    attached(capability)
    dispatch.warn_of_fallback.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for length in (8, 16):
            x = jax.ShapeDtypeStruct((length, 1, 16), jnp.bfloat16)
            assert "triton" not in machine.lower_for_cuda(functools.partial(both_ops), x).as_text()
    assert [cause in str(warning.message) for warning in caught] == [True, True]
    with pytest.raises(ToolchainError, match=cause):
        machine.lower_for_cuda(functools.partial(both_ops, implementation="triton"), x)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert f"sm_{capability.replace('.', '')}" in machine.why_no_kernel()
