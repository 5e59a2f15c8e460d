"""`explain` reports the choice that the lowering makes."""

import functools
import re
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_hopper
from jax_hopper import attention, explain, matmul
from jax_hopper.ops import dispatch, tuning
from tests import machine
from tests.accuracy import gradients
from tests.kernels.variants import F32, I32, VARIANTS, like

QKV = [like(2, 512, 4, 128)] * 3
_MAIN_KERNEL = re.compile(
    r"(hopper|portable|narrow)_(?:matmul|attention_(?:forward|backward|tangent|key_value_grads))"
    r"|(?:hopper_)?attention_(latent|decode(?!_combine)|short|block|float32|float8)\w*"
)


def kernels(records):
    return [(record.op, record.kernel) for record in records]


@pytest.mark.parametrize("name", VARIANTS)
def test_kernels_are_those_that_are_lowered(name, launched, offline):
    variant = VARIANTS[name]
    offline(variant.architecture)
    variant.lower()
    # A backward pass in two launches is one call.
    calls = (x for x in launched if getattr(x.get("CONFIG"), "computes_dk", True))
    lowered = {
        match[1] or match[2]
        for x in calls
        if (match := _MAIN_KERNEL.fullmatch(x["name"].replace("hopper_narrow", "narrow")))
    }
    named = {"materialized" if name == "block" else name for name in lowered}
    assert named and {record.kernel for record in explain(variant.function, variant.arrays)} == named


@pytest.mark.parametrize(
    ("function", "arguments", "options", "kernel", "reason"),
    [
        (attention, QKV, {"is_causal": True}, "hopper", ""),
        (attention, [like(2, 1, 4, 128), *QKV[1:]], {"implementation": "hopper"}, "decode", ""),
        (attention, QKV, {"dtype": F32}, "float32", "the hopper kernel takes bfloat16 and float16, got float32."),
        (attention, QKV, {"implementation": "portable"}, "portable", "implementation='portable' asks for it."),
        (attention, QKV, {"implementation": "xla"}, "xla", "implementation='xla' asks for it."),
        (attention, QKV, {"qk_attn_weights_einsum": jnp.einsum}, "xla", "no kernel can call qk_attn_weights_einsum"),
        (attention, QKV, {"precision": "BF16_BF16_BF16"}, "xla", "hopper kernel takes a .* portable kernel takes a"),
        (matmul, [like(64, 64), like(64, 7)], {}, "xla", "the hopper kernel takes and makes rows of a multiple of 16"),
        (matmul, [like(64, 64, dtype=I32)] * 2, {}, "xla", "the kernels take .* got int32"),
    ],
)
def test_a_call_has_its_op_shapes_kernel_and_reasons(function, arguments, options, kernel, reason, offline):
    (record,) = explain(function, *arguments, **options)
    assert (record.op, record.kernel) == (function.__name__, kernel)
    assert [x.shape for x in record.shapes.values()] == [x.shape for x in arguments]
    assert re.search(reason, " ".join(record.reasons)) and bool(record.reasons) == bool(reason)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_each_call_is_listed_in_order_through_transforms_and_caches(implementation, offline):
    @jax.jit
    def layer(x, w):
        return matmul(attention(x, x, x, implementation=implementation), w, implementation=implementation)

    def model(x, w):
        x = jax.lax.scan(lambda x, _: (layer(x, w), None), layer(x, w), length=3)[0]
        return jax.vmap(jax.checkpoint(layer), (0, None))(x, w)

    arguments = QKV[0], like(128, 128)
    plain = str(jax.make_jaxpr(model)(*arguments))
    want = [(op, implementation or "hopper") for op in ("attention", "matmul")] * 3
    first, second = (explain(model, *arguments) for _ in range(2))
    assert first == second and kernels(first) == want
    assert str(jax.make_jaxpr(model)(*arguments)) == plain
    assert set(kernels(explain(gradients(model), *arguments))) >= set(want)


def test_gradients_are_calls_of_their_own(offline):
    records = explain(
        gradients(lambda x, w: attention(*[jax_hopper.gated_matmul(x, w, w)] * 3)), QKV[0], like(128, 128)
    )
    assert [x.op for x in records] == [
        "gated_matmul",
        "attention",
        "attention backward",
        *["gated_matmul backward"] * 4,
    ]


def test_shards_are_judged_by_their_own_shapes(offline):
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Explicit,), devices=jax.devices("cpu")[:4])
    weights = like(64, 16).update(sharding=jax.NamedSharding(mesh, P(None, "model")))
    assert explain(matmul, like(8, 64), like(64, 16))[0].kernel == "hopper"
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(matmul, out_specs=P(None, "model"))
        for function in (matmul, mapped):
            (record,) = explain(function, like(8, 64), weights)
            assert (record.shapes["rhs"].shape, record.kernel) == ((64, 4), "xla")


def test_table_names_the_line_of_a_flax_model(offline):
    nnx = machine.import_nnx()
    layer = nnx.eval_shape(
        lambda: nnx.MultiHeadAttention(2, 64, attention_fn=attention, decode=False, rngs=nnx.Rngs(0))
    )
    header, row = str(explain(lambda layer, x: layer(x), layer, like(1, 128, 64, dtype=F32))).splitlines()
    assert header.split()[:3] == ["op", "shapes", "kernel"]
    assert re.fullmatch(r"attention +(f32\[1,128,2,32\] +){3}portable +test_explain\.py:\d+ +the hopper kernel .*", row)


def test_calls_that_are_never_lowered_are_left_out(offline):
    def function(x):
        matmul(x, x.astype(F32), implementation="hopper")
        return jax.lax.platform_dependent(
            x, cpu=lambda x: matmul(x, x, implementation="xla"), default=lambda x: matmul(x, x)
        )

    assert kernels(explain(function, like(64, 64))) == [("matmul", "hopper")]


def test_a_ring_has_one_record_for_each_step(offline):
    ring = functools.partial(jax_hopper.ring_attention, axis_name="ring", is_causal=True)
    mesh = jax.make_mesh((4,), ("ring",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    mapped = jax.shard_map(ring, mesh=mesh, in_specs=P(None, "ring"), out_specs=P(None, "ring"))
    records = explain(lambda *arrays: mapped(*arrays), *QKV)
    assert kernels(records) == [("ring_attention", "hopper")] * 4
    assert all(record.source.startswith(f"{__file__}:") for record in records)


def test_state_that_nnx_changes_in_place_counts_as_a_result(offline):
    nnx = machine.import_nnx()

    def build():
        dense = nnx.Linear(64, 64, dtype=jnp.bfloat16, dot_general=jax_hopper.dot_general, rngs=nnx.Rngs(0))
        return nnx.Sequential(dense, nnx.Dropout(0.5, rngs=nnx.Rngs(1)))

    def step(model, x):
        nnx.update(model, nnx.grad(lambda model: model(x).sum().astype(F32))(model))

    model, x = build(), like(8, 64)
    assert kernels(explain(model, x)) == [("dot_general", "hopper")]
    assert ("dot_general backward", "hopper") in kernels(explain(step, model, x))


def test_no_other_function_is_traced_again():
    code = """import jax
from jax_hopper import explain, matmul
traces = []
f = jax.jit(lambda x: traces.append(x) or x)
f(1.0), explain(matmul, *[jax.numpy.ones((8, 8))] * 2), f(1.0)
assert len(traces) == 1"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_nothing_is_compiled_and_no_warning_is_used_up(offline, monkeypatch):
    monkeypatch.delattr("jax_hopper.toolchain.compiler.build")
    assert kernels(explain(attention, *QKV)) == [("attention", "hopper")]
    offline("sm_75")
    dispatch.warn_of_fallback.cache_clear()
    with warnings.catch_warnings(action="error"):
        assert "needs sm_80 or later, and this GPU is sm_75" in explain(attention, *QKV)[0].reasons[-1]
    with pytest.warns(RuntimeWarning, match="running through XLA"):
        machine.lower_for_cuda(attention, *QKV)


def test_without_a_target_it_speaks_of_this_machine(monkeypatch):
    monkeypatch.delenv("JAX_HOPPER_TARGET", raising=False)
    (record,) = explain(attention, *QKV)
    if jax.default_backend() == "cpu":
        assert (record.kernel, record.reasons) == (
            "xla",
            ("the kernels need an NVIDIA GPU, and this call is for cpu.",),
        )
    else:
        assert (record.kernel == "xla") == bool(machine.why_no_kernel())


@pytest.mark.gpu("hopper")
def test_attached_gpu_needs_no_name():
    assert kernels(explain(gradients(attention), *QKV)) == [("attention", "hopper"), ("attention backward", "hopper")]


def test_errors_are_those_of_the_call(offline):
    with pytest.raises(ValueError, match="implementation='hopper' cannot run: the hopper kernel takes bfloat16"):
        explain(attention, *QKV, dtype=F32, implementation="hopper")
    with pytest.raises(TypeError, match="explain takes a function"):
        explain(*QKV)
    assert explain(jnp.sin, QKV[0]) == []


def test_overrides_reach_the_launches_and_end_with_their_block(launched):
    function = gradients(lambda x, w: matmul(attention(x, x, x), w))

    def stages():
        launched.clear()
        machine.lower_for_cuda(function, QKV[0], like(128, 128))
        configs = {x["name"]: x["CONFIG"] for x in launched if "CONFIG" in x}
        forward, backward, product = (
            configs[f"hopper_{x}"] for x in ("attention_forward", "attention_backward", "matmul")
        )
        return forward.q_stages, backward.kv_stages, product.stages

    default = stages()
    fields = {"attention.hopper.q_stages": 1, "attention_backward.hopper.kv_stages": 1, "matmul.hopper.stages": 2}
    with tuning.override(fields):
        assert stages() == (1, 1, 2) and all(x > y for x, y in zip(default, (1, 1, 2), strict=True))
    assert explain(function, QKV[0], like(128, 128))[0].config.q_stages == default[0]


def test_override_names_a_nested_field_or_raises(offline):
    backward = gradients(functools.partial(attention, implementation="portable"))
    with tuning.override({"attention_backward.portable.dkdv.block_n": 16}):
        assert explain(backward, *QKV)[1].config.dkdv.block_n == 16
    with pytest.raises(
        ValueError, match=r"must begin with one of attention\.float8\., .* got 'attention\.sm90\.stages'"
    ):
        tuning.override({"attention.sm90.stages": 2})
    with tuning.override({"attention.hopper.stages": 2}), pytest.raises(ValueError, match="no field of ForwardConfig"):
        explain(attention, *QKV)
    with tuning.override({"matmul.hopper.split_k": 2}), pytest.raises(ValueError, match="cannot be split"):
        explain(jax_hopper.gated_matmul, *[like(128, 128)] * 3)
