"""Programs that are compiled ahead of time, exported, or taken from JAX's persistent cache."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import PartitionSpec as P

import jax_hopper
from jax_hopper.ops.transforms import platform
from tests import machine
from tests.accuracy import assert_close, gradients
from tests.scaling.cases import AUTO, CASES, normal

ARRAYS = normal(4, 72, 2, 64), normal(64, 64, spread=0.2)
WAIVED = [jax.export.DisabledSafetyCheck.custom_call("triton_kernel_call_ffi")]


def layer(x, w, implementation=None, activation="gelu", **options):
    attended = jax_hopper.attention(x, x, x, implementation=implementation, **options)
    return jax_hopper.matmul(attended, w, activation=activation, implementation=implementation)


def by(implementation, **options):
    return jax.jit(functools.partial(layer, implementation=implementation, **options))


def reloaded(exported, **options):
    return jax.export.deserialize(exported.serialize(**options))


@pytest.mark.parametrize("implementation", machine.ROUTES)
def test_compiled_from_types_with_a_donated_operand_in_a_branch(implementation):
    def step(implementation, x, w, flag):
        return jax.lax.cond(flag, lambda: x + gradients(by(implementation))(x, w)[0], lambda: x)

    types = map(jax.ShapeDtypeStruct.like, (*ARRAYS, np.array(True)))
    compiled = jax.jit(functools.partial(step, implementation), donate_argnums=0).lower(*types).compile()
    x = jnp.array(ARRAYS[0])
    assert_close(compiled(x, ARRAYS[1], np.array(True)), jax.jit(step, static_argnums=0)("xla", *ARRAYS, True))
    assert x.is_deleted()
    np.testing.assert_array_equal(compiled(jnp.array(ARRAYS[0]), ARRAYS[1], np.array(False)), ARRAYS[0])


@pytest.mark.parametrize("implementation", machine.ROUTES)
def test_exported_function_and_its_gradient_run(implementation):
    exported = reloaded(jax.export.export(by(implementation), disabled_checks=WAIVED)(*ARRAYS), vjp_order=1)
    assert_close(jax.jit(gradients(exported.call))(*ARRAYS), jax.jit(gradients(by("xla")))(*ARRAYS))


def test_one_export_serves_a_cpu_and_a_gpu_once_the_check_is_waived(offline):
    with pytest.raises(ValueError, match="triton_kernel_call_ffi"):
        jax.export.export(by(None), platforms=("cuda",))(*ARRAYS)
    exported = reloaded(jax.export.export(by(None), platforms=("cpu", "cuda"), disabled_checks=WAIVED)(*ARRAYS))
    assert exported.mlir_module().count("custom_call @triton_kernel_call_ffi") == 2
    assert_close(exported.call(*jax.device_put(ARRAYS, jax.devices("cpu")[0])), by("xla")(*ARRAYS))


@pytest.mark.parametrize("style", ["Explicit", "shard_map"])
def test_sharded_export_runs(style):
    with CASES["batch and heads"].sharded(style) as (_, both, arguments):
        got = reloaded(jax.export.export(both, platforms=("cpu",))(*arguments)).call(*arguments)
    assert_close(got, CASES["batch and heads"].on_one_device)


def test_export_on_an_auto_mesh_is_refused_by_jax():
    with CASES["batch and heads"].sharded("Auto") as (forward, _, arguments), pytest.raises(NotImplementedError):
        jax.export.export(forward, platforms=("cpu",))(*arguments)


def test_symbolic_sizes_need_xla():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length, 2, 64"), jnp.bfloat16)
    for call in (
        lambda x: layer(x, ARRAYS[1], "triton"),
        lambda x: jax_hopper.matmul(x, ARRAYS[1], implementation="triton"),
    ):
        with pytest.raises(ValueError, match="some are symbolic"):
            jax.export.export(jax.jit(call))(x)
    assert_close(
        jax.export.export(by("xla", is_causal=True))(x, ARRAYS[1]).call(*ARRAYS), by("xla", is_causal=True)(*ARRAYS)
    )


@pytest.fixture
def cache_hits(tmp_path):
    """Turns the persistent cache on, blind to partition callbacks. Returns a function that runs a new `jit`."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_remove_custom_partitioning_ptr_from_cache_key": True,
    }
    before = {name: getattr(jax.config, name) for name in settings}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    def run(arrays, implementation=None, **options):
        known = set(tmp_path.glob("*-cache"))
        result = np.asarray(by(implementation, **options)(*arrays))
        return result, set(tmp_path.glob("*-cache")) == known

    apply(settings)
    yield run
    apply(before)


def on_auto_mesh():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], "data", AUTO)
    return jax.device_put(ARRAYS, (jax.NamedSharding(mesh, P("data")), jax.NamedSharding(mesh, P())))


@pytest.mark.parametrize("implementation", machine.ROUTES)
def test_cache_hits_only_for_the_same_options(implementation, cache_hits):
    arrays = ARRAYS if implementation else on_auto_mesh()
    for options, is_hit in (({}, False), ({"scale": 0.01}, False), ({"activation": "relu"}, False), ({}, True)):
        got, was_hit = cache_hits(arrays, implementation, **options)
        assert was_hit == is_hit
        assert_close(got, by("xla", **options)(*ARRAYS))


def test_cache_misses_after_any_change_to_the_package(cache_hits, monkeypatch, tmp_path_factory):
    assert Path(jax_hopper.__file__).parent == platform.PACKAGE
    package, arrays = tmp_path_factory.mktemp("package"), on_auto_mesh()
    monkeypatch.setattr(platform, "PACKAGE", package)
    monkeypatch.setattr(platform, "_source", platform._source.__wrapped__)
    for source, is_hit in (("one", False), ("one", True), ("another", False)):
        (package / "kernel.py").write_text(source)
        assert cache_hits(arrays)[1] == is_hit


def test_program_on_an_auto_mesh_shows_which_gpu_it_is_for(offline, monkeypatch):
    monkeypatch.setattr(jax_hopper.ops.dispatch, "run", lambda op, _, spec, *__: op.fallback(spec))

    def fingerprints(architecture):
        offline(architecture)
        return re.findall(r'jax_hopper = "(\w+)"', machine.lower_for_cuda(by(None), *on_auto_mesh()).as_text())

    assert len({*fingerprints("sm_90a"), *fingerprints("sm_80"), *fingerprints("sm_90a")}) == 4
