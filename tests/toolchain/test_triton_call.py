"""A user's own kernel. These also pin the private names of JAX, jax-triton, jaxlib and Triton that the shim uses."""

import functools
import inspect
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_hopper import ToolchainError, triton_call
from jax_hopper.toolchain import stack, target
from tests.machine import disassemble, lower_for_cuda

if reason := stack.why_unavailable():
    pytest.skip(reason, allow_module_level=True)

import jax_triton
import triton
from triton.experimental.gluon import language as gl

from examples import own_kernel
from jax_hopper.toolchain import assembler
from jax_hopper.toolchain.protobuf import fields
from tests.toolchain import kernels
from tests.toolchain.kernels import payload

X = np.arange(64, dtype=np.float32)
MATRIX = np.random.default_rng(0).integers(-2, 3, (64, 64)).astype(np.float16)
SQUARE = MATRIX.astype(np.float32) @ MATRIX


def copy(x, **options):
    return triton_call(x, **{"kernel": kernels.copy, "out_type": x, "grid": 1, **options})


def square(x, kernel=kernels.square, **options):
    return triton_call(x, kernel=kernel, out_type=SQUARE, grid=1, **options)


def specialised_square(x):
    layout = gl.NVMMASharedLayout.get_default_for([64, 64], gl.float16)
    return square(jax_triton.TensorDescriptor.from_array(x, [64, 64], layout), kernels.specialised_square)


def into_reference(x):
    total = jax.new_ref(2 * x)
    tuned = triton.autotune([triton.Config({"WIDTH": width}) for width in (16, 32)], key=[])(kernels.add_to)
    assert triton_call(x, count=48, y=total, kernel=tuned, out_type=(), grid=lambda x: (64 // x["WIDTH"],)) == ()
    return total[...]


def deprecated(**options):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return triton_call(WIDTH=64, count=64, kernel=kernels.add_to, grid=1, **options)


def every_other_argument(x):
    options = {
        "name": "named",
        "num_warps": 2,
        "num_stages": 1,
        "serialized_metadata": b"note",
        "has_side_effect": True,
    }
    options |= {"cost_estimate": {"flops": 1}, "backend_options": {"enable_fp_fusion": False, "ptx_options": "-O2"}}
    return copy(x, out_type={"y": x}, grid=(1, 1, 1), **options)["y"]


# A function, its argument and its result.
CALLS = {
    "product": (functools.partial(square, SIZE=64), MATRIX, SQUARE),
    "Gluon with a worker warp": (specialised_square, MATRIX, SQUARE),
    "cluster": (functools.partial(copy, num_ctas=2), X, X),
    "descriptor made on the device": (functools.partial(copy, kernel=kernels.described_here), MATRIX, MATRIX + 1),
    "autotuned into a reference": (into_reference, X, np.where(X < 48, 3 * X, 2 * X)),
    "aliased": (lambda x: deprecated(x=x, y=2 * x, out_shape=x, input_output_aliases={2: 0}), X, 3 * X),
    "zeroed": (lambda x: deprecated(x=x, out_type=x, zeroed_outputs=[0]), X, X),
    "every other argument": (every_other_argument, X, X),
}


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("name", CALLS)
def test_call_runs_jitted_and_eagerly(name):
    function, argument, want = CALLS[name]
    np.testing.assert_array_equal(jax.jit(function)(argument), want)
    np.testing.assert_array_equal(function(jnp.asarray(argument)), want)


@pytest.mark.parametrize("name", CALLS)
def test_call_sends_cubins_and_nothing_for_jaxlib_to_assemble(name, compilations):
    sent = payload(lambda x: CALLS[name][0](x), CALLS[name][1])
    assert compilations and all(binary.cubin in sent and "for 'sm_90a'" in binary.report for binary in compilations)
    assert b".entry" not in sent


def test_every_argument_of_jax_triton_has_a_test():
    tested = inspect.getsource(inspect.getmodule(copy))
    named = set(inspect.signature(jax_triton.triton_call).parameters) - {"args", "kwargs"}
    assert [name for name in named if not re.search(rf'\b{name}(=|":)', tested)] == []


def test_worker_warps_and_scratch_memory_are_asked_for(compilations):
    lower_for_cuda(lambda x: (specialised_square(x), copy(x, kernel=kernels.described_here)), MATRIX)
    assert [(binary.warps, binary.scratch) for binary in compilations] == [(8, 0), (4, 256)]


def test_example_with_a_gradient_lowers_whatever_ptxas_the_machine_has(compilations, tmp_path, monkeypatch):
    """The original report. Its assembler knew no sm_90a, and this one knows nothing."""
    wrong = tmp_path / "bin" / "ptxas"
    wrong.parent.mkdir()
    wrong.write_text('#!/bin/sh\n[ "$1" = --version ] && echo "release 11.0" && exit\nexit 1\n')
    wrong.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    settings = {
        "PATH": wrong.parent,
        "CUDA_HOME": tmp_path,
        "TRITON_PTXAS_PATH": wrong,
        "TRITON_PTXAS_BLACKWELL_PATH": wrong,
    }
    for name, value in {**settings, "TRITON_OVERRIDE_ARCH": "sm80", "PTXAS_OPTIONS": "--wrong"}.items():
        monkeypatch.setenv(name, str(value))
    assembled, assemble = [], assembler.Assembler.assemble
    monkeypatch.setattr(assembler.Assembler, "assemble", lambda *all: assembled.append(all) or assemble(*all))
    text = lower_for_cuda(lambda x: own_kernel.with_gradient(own_kernel.make_rms_norm(), x), SQUARE).as_text()
    assert text.count("@triton_kernel_call") == 2 and len(compilations) == 3
    for ptxas, ptx, gpu, _ in assembled:
        assert ptxas.path.parent == assembler.TOOLS and gpu.name == "sm_90a"
        assert f".version {ptxas.ptx_version / 10}\n.target sm_90a" in ptx


@pytest.mark.gpu
def test_example_runs(monkeypatch):
    monkeypatch.setattr("sys.argv", ["own_kernel"])
    with pytest.raises(SystemExit, match=r"^0$"):
        own_kernel.main()


def test_autotuner_passes_over_configs_that_do_not_fit_and_is_left_unchanged(compilations, offline):
    offline("sm_86")
    tuned = triton.autotune([triton.Config({"SIZE": size}, num_warps=16) for size in (256, 64, 32)], [])(kernels.square)
    autotuned = dict(fields(payload(lambda x: square(x, tuned), MATRIX)))[2]
    configs = [config for number, config in fields(autotuned) if number == 2]
    assert [binary.cubin in config for binary, config in zip(compilations[1:], configs, strict=True)] == [True, True]
    assert tuned.early_config_prune is None
    with pytest.raises(ToolchainError, match="needs 131072 bytes of shared memory"):
        payload(lambda x: square(x, tuned, SIZE=256), MATRIX)


def test_autotuner_restores_every_result_by_the_index_that_jaxlib_gives_it(offline):
    autotuned = dict(fields(payload(lambda x: into_reference(x), X)))[2]
    # After the two operands.
    assert [dict(fields(alias)) for number, alias in fields(autotuned) if number == 3] == [{1: 2, 2: 2, 3: X.nbytes}]


@pytest.mark.gpu
def test_autotuning_spoils_no_donated_argument():
    tuned = triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], key=[])(kernels.copy)
    doubled = jax.jit(lambda x: copy(2 * x, kernel=tuned, name="donated"), donate_argnums=0)
    np.testing.assert_array_equal(doubled(jnp.asarray(X)), 2 * X)


@pytest.mark.parametrize(("signal", "remedy"), [("KILL", "run out of memory"), ("SEGV", "fault in the assembler")])
def test_assembler_that_is_ended_by_a_signal_is_not_blamed_on_the_kernel(signal, remedy, tmp_path):
    (tmp_path / "ptxas").write_text(f"#!/bin/sh\nkill -{signal} $$\n")
    (tmp_path / "ptxas").chmod(0o755)
    with pytest.raises(ToolchainError, match=rf"^ptxas was ended by signal \d+ .*{remedy}"):
        assembler.Assembler(tmp_path / "ptxas", "13.3").assemble("", target.Target(90))


def test_integers_that_are_multiples_of_16_widen_loads(compilations):
    for count in (1024, 1023):
        payload(lambda x, count=count: triton_call(x, 1024, count, kernel=kernels.add_to, out_type=x, grid=1), X)
    assert ["LDG.E.128" in disassemble(binary) for binary in compilations] == [True, False]


def test_side_effect_survives_an_unused_result(offline):
    def unused(x, **options):
        copy(x, **options)
        return x

    texts = (lower_for_cuda(functools.partial(unused, has_side_effect=flag), X).as_text() for flag in (True, False))
    assert ["triton_kernel_call" in text for text in texts] == [True, False]
    no_results = functools.partial(triton_call, kernel=kernels.copy, out_type=(), grid=1, has_side_effect=True)
    assert b"\x7fELF" in payload(lambda x: no_results(x, x), X)


def test_result_varies_inside_shard_map_under_remat_and_a_gradient(offline):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "data")
    mapped = jax.shard_map(
        jax.checkpoint(own_kernel.make_rms_norm()), mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data")
    )
    assert "tensor<32x64xf32>" in lower_for_cuda(jax.grad(lambda x: mapped(x).sum()), SQUARE).as_text()


def test_target_is_chosen_for_each_call(compilations, capsys):
    lower_for_cuda(lambda x: copy(copy(x), compute_capability=80, debug=True), X)
    assert [re.search(r"for '(\w+)'", binary.report)[1] for binary in compilations] == ["sm_90a", "sm_80"]
    assert ".target sm_80" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"grid": 0}, ToolchainError, "was given 0 blocks along x, but CUDA takes 1 to 2147483647"),
        ({"grid": 2**32}, ToolchainError, "was given 4294967296 blocks along x"),
        ({"grid": 2**30, "num_ctas": 2}, ToolchainError, "was given 2147483648 blocks along x"),
        ({"grid": lambda _: (1, 1, 65536)}, ToolchainError, "65536 blocks along z, but CUDA takes 1 to 65535"),
        ({"num_warps": 64}, ToolchainError, r"needs 2048 threads \(64 warps\), but a block has up to 1024"),
        ({"backend_options": {"ptx_version": 80}}, ValueError, "ptx_version, which follows from the GPU"),
        ({"backend_options": {"num_warp": 2}}, ValueError, "num_warp, which is not one of"),
        ({"backend_options": {"ptx_options": "--wrong"}}, ToolchainError, r"ptxas 13\.\d cannot assemble"),
        ({"kernel": kernels.add_to, "WIDTH": 64, "count": True}, TypeError, "count is a bool"),
        ({"WIDHT": 3}, TypeError, "Kernel copy has no parameter WIDHT"),
        ({"kernel": kernels.assembly}, TypeError, "was given no value for CODE"),
        ({"kernel": kernels.copy.fn}, TypeError, "kernel must be a triton.jit or gluon.jit function"),
    ],
)
def test_bad_call_is_refused_while_lowering(options, error, message, offline):
    with pytest.raises(error, match=message):
        lower_for_cuda(functools.partial(copy, **options), X)


def test_call_on_a_cpu_says_so():
    with pytest.raises(ToolchainError, match="Kernel copy needs an NVIDIA GPU, and this call is for cpu"):
        copy(jax.device_put(X, jax.devices("cpu")[0]))
