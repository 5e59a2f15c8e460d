"""Calls on meshes of four and eight devices. On a CPU, only the innermost call is XLA's, and not a kernel."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import custom_partitioning
from jax._src.lib import xla_client
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P
from jaxlib.mlir import ir

import jax_hopper
from jax_hopper.spec.attention import xla as attention_xla
from jax_hopper.spec.matmul import xla as matmul_xla
from tests import machine
from tests.accuracy import assert_close, gradients
from tests.scaling import cases
from tests.scaling.cases import CASES, PAIRS, collectives


@pytest.fixture
def innermost(monkeypatch):
    """The sizes of the first two operands of each innermost call. XLA's code would shard by itself, unlike a kernel."""
    seen = set()

    def spy(module, name, operands):
        function = getattr(module, name)

        def noted(*arguments, **named):
            seen.add(frozenset(x.size for x in operands(*arguments)[:2]))
            return function(*arguments, **named)

        monkeypatch.setattr(module, name, noted)

    spy(attention_xla, "forward", lambda options, inputs, *_: inputs)
    spy(matmul_xla, "compute", lambda _, inputs, *__: inputs)
    return seen


def shard_sizes(case):
    return frozenset(map(math.prod, case.shard))


# Cases that differ from another in their arrays alone run in one style by default.
_TWINS = [
    *((name, "Auto") for name in ("one key head", "shards that cut groups of heads", "depth before a gate", "depth")),
    *((name, "Auto") for name in ("key heads on fewer axes", "vmap", "columns")),
    *((name, "Explicit") for name in ("wide segment ids", "weights sharded on the batch's axis", "one key head")),
    *((name, "Explicit") for name in ("dropout", "masks and segments", "rows", "sequence and head size")),
    *(("functions of sharded queries", "Auto"), ("functions", "Explicit"), ("queries beside whole keys", "Explicit")),
    *((name, "shard_map") for name in ("one key head", "batch and heads", "columns")),
    *(("replicated bias, sinks and scale", style) for style in ("Explicit", "Explicit and Auto", "shard_map")),
    *(("fewer key heads than shards", style) for style in ("Explicit", "manual and Explicit")),
]


@pytest.mark.parametrize(("name", "style"), [machine.thorough(*pair) if pair in _TWINS else pair for pair in PAIRS])
def test_results_match_one_device_with_only_the_expected_collectives(name, style, innermost):
    case = CASES[name]
    with case.sharded(style) as (forward, both, arguments):
        compiled = both.lower(*arguments).compile()
        got = compiled(*arguments)
        assert shard_sizes(case) in innermost
        if case.backward is not cases.ANY:
            assert set(collectives(compiled)) == case.backward
        if case.forward is not cases.ANY and case.backward != set():
            assert set(collectives(forward.lower(*arguments).compile())) == case.forward
    assert_close(got, case.on_one_device)
    assert "key head" not in name or collectives(compiled) == {"all-reduce": 1}


@pytest.mark.parametrize("name", ["fewer key heads than shards", "depth before a bias and an activation", "rows"])
def test_auto_axes_within_manual_ones_gather_what_would_need_a_sum(name):
    # In float32, since XLA cannot compile JAX's own 16-bit sums there for a CPU.
    arrays = {name: (x.astype(np.float32), spec) for name, (x, spec) in CASES[name].arrays.items()}
    case = dataclasses.replace(CASES[name], arrays=arrays)
    with case.sharded("manual and Auto") as (_, both, arguments):
        got = both(*arguments)
    assert_close(got, case.on_one_device)


@pytest.mark.parametrize("implementation", machine.KERNELS_ON_GPU)
@pytest.mark.parametrize("style", ["Auto", "Explicit", "shard_map"])
@pytest.mark.parametrize("name", ["batch and heads", "columns"])
def test_kernels_run_on_a_mesh_of_the_gpus_that_there_are(name, style, implementation):
    devices = jax.devices() if len(jax.devices()) >= math.prod(CASES[name].grid) else jax.devices()[:1]
    with CASES[name].sharded(style, implementation, devices) as (_, both, arguments):
        got = both(*arguments)
    assert_close(got, CASES[name].on_one_device)


def shardings_from_xla(case, style, monkeypatch):
    """What XLA hands the partition callbacks, by the shapes of their operands."""
    seen, decode = {}, custom_partitioning._ShardingCallbackInfo.unflatten_arg_shapes

    def noted(self, shapes, shardings):
        seen[tuple(x.dimensions() for x in shapes)] = shapes, shardings
        return decode(self, shapes, shardings)

    monkeypatch.setattr(custom_partitioning._ShardingCallbackInfo, "unflatten_arg_shapes", noted)
    with case.sharded(style) as (_, both, arguments):
        both.lower(*arguments).compile()
    return seen


def code_from_callbacks(lowered, shardings):
    """Only a GPU's compiler would call them."""
    texts = []

    def visit(operation):
        if "CustomSPMDPartitioning" in str(dict(operation.attributes).get("call_target_name")):
            shapes, given = shardings[tuple(tuple(x.type.shape) for x in operation.operands)]
            kinds = {"bf16": jnp.bfloat16, "f32": np.float32}
            results = xla_client.Shape.tuple_shape(
                [
                    xla_client.Shape.array_shape(np.dtype(kinds[str(x.type.element_type)]), x.type.shape)
                    for x in operation.results
                ]
            )
            whole = xla_client.HloSharding.tuple_sharding(
                results, [xla_client.HloSharding.replicate()] * len(operation.results)
            )
            key = operation.attributes["backend_config"].value.encode()
            code = custom_partitioning._custom_partitioning_partition(shapes, given, results, whole, key)[0]
            texts.append(str(ir.Module.parse(code, mlir.make_ir_context())))
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)
    return "\n".join(texts)


_BUILT = [("batch and heads", "Auto"), ("depth", "Explicit")]


@pytest.mark.parametrize(
    ("name", "style", "build"),
    [
        *((*pair, "unbuilt") for pair in PAIRS if pair not in _TWINS and pair not in _BUILT),
        *((*pair, "offline") if pair in _BUILT else machine.thorough(*pair, "offline") for pair in PAIRS),
    ],
)
def test_kernels_for_cuda_get_one_shard(name, style, build, request, monkeypatch):
    case, _ = CASES[name], request.getfixturevalue(build)
    with case.sharded(style, "triton" if "functions" in name else "hopper") as (_, both, arguments):
        lowered = both.trace(*arguments).lower(lowering_platforms=("cuda",))
    text = lowered.as_text()
    if "Auto" in style and (style == "Auto" or case.grid[1] > 1):
        assert "triton_kernel_call" not in text
        text = code_from_callbacks(lowered, shardings_from_xla(case, style, monkeypatch))
    operands = re.findall(r"triton_kernel_call.* : \((.*)\) ->", text)
    sizes = [{math.prod(map(int, x.split("x"))) for x in re.findall(r"<([\dx]+)xbf16>", call)} for call in operands]
    # The forward kernel, and at least one for the gradients.
    assert sum(shard_sizes(case) <= own for own in sizes) >= (2 if "query" in case.arrays else 1)


@pytest.mark.parametrize("is_broadcast", [False, True])
def test_dropout_in_shard_map_differs_between_shards_unless_it_is_broadcast(is_broadcast):
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu")[:4])
    attend = functools.partial(jax_hopper.attention, **cases.dropout(0.5, broadcast_dropout=is_broadcast))
    zeros, one_hot = np.zeros((2, 16, 2, 1), np.float32), np.tile(np.eye(16, dtype=np.float32)[:, None], (2, 1, 2, 1))
    with jax.set_mesh(mesh):
        weights = jax.jit(jax.shard_map(attend, out_specs=cases.HEADS))(
            *jax.device_put((zeros, zeros, one_hot), cases.HEADS)
        )
    patterns = np.asarray(weights).swapaxes(1, 2).reshape(4, -1) > 0
    assert len(np.unique(patterns, axis=0)) == (1 if is_broadcast else 4)


def test_explicit_meshes_type_the_result_as_jax_does():
    arrays = cases.normal(24, 16), cases.normal(16, 16)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu")[:4])):
        x, w = jax.device_put(arrays, (P("data", "model"), P("model")))
        with pytest.raises(Exception, match="out_sharding"):
            jax_hopper.matmul(x, w)
        got = jax_hopper.matmul(x, w, out_sharding=P(None, "data"))
        assert jax.typeof(got) == jax.typeof(jnp.matmul(x, w, out_sharding=P(None, "data")))
    assert_close(got, jnp.matmul(*arrays))


@pytest.mark.parametrize(
    ("function", "shared"),
    [
        (jax_hopper.matmul, (4, 4)),
        (lambda x, bias: jax_hopper.attention(x, x, x, bias), (2, 2)),
    ],
)
def test_vmap_over_a_mesh_axis_round_a_shard_map_sums_a_shared_gradient(function, shared):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("data", "model"))
    inner = jax.shard_map(lambda x, y: function(x, y), mesh=mesh, in_specs=(P("model"), P()), out_specs=P("model"))
    arrays = cases.normal(2, 4, 2, 4, dtype=np.float32), np.full(shared, 0.3, np.float32)
    mapped = (jax.vmap(inner, (0, None), spmd_axis_name=name) for name in ("data", None))
    assert_close(*(jax.jit(gradients(each))(*arrays) for each in mapped))


@pytest.mark.parametrize(
    ("shapes", "weight_spec"),
    [(((2, 0), (0, 3)), P()), (((0, 4), (4, 3)), P()), (((2, 4), (4, 3)), P(reduced={"data"}))],
)
@pytest.mark.filterwarnings("ignore:.*no reduced or unreduced operands")
def test_empty_and_reduced_operands_are_as_in_jax(shapes, weight_spec):
    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])):
        arrays = [
            jax.reshard(jnp.ones(shape), spec) for shape, spec in zip(shapes, (P("data"), weight_spec), strict=True)
        ]
        got, want = (jax.jit(gradients(product))(*arrays) for product in (jax_hopper.matmul, jnp.matmul))
        assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
        assert_close(*jax.reshard((got, want), P()))
