"""`ring_attention` and its helpers. A ring is held to the accuracy rule of attention over the whole sequence."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_hopper
from jax_hopper.spec.attention import xla
from tests import machine
from tests.accuracy import assert_close, gradients
from tests.attention import cases, judge
from tests.attention.cases import documents, ints, normal
from tests.machine import thorough
from tests.programs import calls, equations
from tests.scaling import rings
from tests.scaling.cases import collectives
from tests.scaling.rings import LAYOUTS

F32 = np.float32
RINGS = {
    "open": lambda T: judge.random_call(T=T, S=2 * T, N=4, K=2, Dv=32),
    "causal": lambda T: judge.random_call(T=T, N=4, K=2, D=128, is_causal=True, return_residual=True),
    "window": lambda T: judge.random_call(T=T, local_window_size=(T // 3, 5), dtype=np.float16, softcap=9.0),
    "segments": lambda T: judge.random_call(
        T=T, N=3, K=1, is_causal=True, segment_ids=np.stack([documents(T // 3, 1, T - T // 3 - 8, -7), documents(T)])
    ),
    "everything": lambda T: judge.random_call(
        T=T,
        **{"is_causal": True, "query_offset": ints(9, -T // 4), "key_ranges": (np.arange(T) // 3, T - 2)},
        **{"sinks": normal(2, dtype=F32), "scale": np.array(0.2, F32), "return_residual": True, "reproducible": True},
    ),
    "learned scale": lambda T: cases.raised(
        judge.random_call((1,), T, scale=np.array(1.0, F32), sinks=normal(2, dtype=F32) + 10, return_residual=True),
        value=3,
    ),
    "wide ids": lambda T: judge.random_call(
        T=T, N=1, segment_ids=np.stack([np.arange(T) * 4 // T, np.arange(T) % 3]).astype(np.uint32) + 2**31
    ),
    "NaN past lengths": lambda T: cases.poisoned(**cases.lengths(ints(T - 9, T // 2), ints(T // 2 + 3, 0)), T=T),
    "NaN in padding": lambda T: cases.poisoned(
        batch=(1,), T=T, local_window_size=(3, 0), query_offset=-5, segment_ids=documents(T // 2, -9, T // 2 - 9)[None]
    ),
    "alike": lambda T: cases.alike(0.05, T=T, is_causal=True, segment_ids=documents(T // 4, T - T // 4)[None]),
    "alike in float32": lambda T: cases.alike(0.05, T=T, dtype=F32, precision="highest"),
    "subnormal": lambda T: cases.subnormal_outputs(T),
    "float32": lambda T: judge.random_call(T=T, dtype=F32, precision="highest", is_causal=True),
}
QUICK = [
    *((name, "zigzag", 4) for name in ("everything", "NaN in padding", "alike")),
    ("segments", "contiguous", 8),
    *(
        (name, "contiguous", 4)
        for name in ("NaN past lengths", "wide ids", "learned scale", "alike in float32", "subnormal")
    ),
]
EVERY = [(name, layout, devices) for name in RINGS for layout in LAYOUTS for devices in (4, 8)]


@pytest.mark.parametrize(("name", "layout", "devices"), [x if x in QUICK else thorough(*x) for x in EVERY])
def test_ring_of_devices_meets_the_accuracy_rule(name, layout, devices):
    judge.check(RINGS[name](64), None, rings.on_mesh(rings.mesh(devices), layout))


@pytest.mark.parametrize("name", ["alike", "alike in float32"])
def test_ring_in_plain_jax_meets_it_where_keys_are_alike(name):
    judge.check(RINGS[name](64), "xla", rings.mapped(4, "contiguous"))


@pytest.mark.parametrize("implementation", machine.ROUTES)
def test_logits_of_a_million_meet_it_too(implementation):
    """A float32 residual could not tell the steps' weights apart."""
    judge.check(cases.shifted(-(2**20), T=48, is_causal=True), implementation, rings.mapped(3, "zigzag"))


def test_long_ring_is_a_loop():
    call, attend = judge.random_call((1,), 34, N=1, D=8, is_causal=True, sinks=normal(1)), rings.mapped(17, "zigzag")
    results, arguments = judge.function(call, None, attend)
    assert [x.params["length"] for x in calls(jax.make_jaxpr(results)(*arguments).jaxpr, "scan")] == [3, 3]
    judge.check(call, None, attend)


def test_ring_may_span_two_mesh_axes():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("outer", "inner"))
    arrays, axes = [normal(1, 8, 1, size, dtype=F32) for size in (4, 4, 2)], ("outer", "inner")
    attend = functools.partial(jax_hopper.ring_attention, axis_name=axes, is_causal=True)
    ring = jax.shard_map(attend, mesh=mesh, in_specs=P(None, axes), out_specs=P(None, axes))
    assert_close(jax.jit(ring)(*arrays), jax_hopper.attention(*arrays, is_causal=True, implementation="xla"))


@pytest.mark.parametrize("implementation", machine.KERNELS_ON_GPU)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", RINGS)
def test_kernels_meet_it_on_a_ring_that_one_gpu_plays(name, layout, implementation):
    call = RINGS[name](6 * 2 * 70)
    judge.check(call, implementation if call.suits_hopper else "portable", rings.mapped(6, layout))


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize(("size", "dtype"), [(72, F32), (320, np.float16)])
def test_kernels_for_float32_and_for_wide_heads_meet_it_on_a_ring(size, dtype):
    call = judge.random_call((1,), 840, K=1, D=size, dtype=dtype, is_causal=True, return_residual=True)
    judge.check(call, "triton", rings.mapped(3, "zigzag"))


@pytest.mark.interpreted
@pytest.mark.parametrize("implementation", [machine.PORTABLE])
def test_portable_kernels_take_the_statistics_of_the_whole_ring(implementation):
    call = judge.random_call((1,), 32, N=1, D=16, is_causal=True, return_residual=True)
    judge.check(call, implementation, rings.mapped(4, "zigzag"))
    for name in ("learned scale", "alike", "alike in float32"):
        judge.check(RINGS[name](32), implementation, rings.mapped(2, "contiguous"))


@pytest.mark.parametrize(("devices", "implementation"), [(1, None), (3, None), (3, "xla")])
def test_small_ring_under_x64_and_strict_promotion(devices, implementation):
    call = judge.random_call((1,), 12, N=1, D=8, is_causal=True, key_value_seq_lengths=ints(11), return_residual=True)
    results, arguments = judge.function(call, implementation, rings.on_mesh(rings.mesh(devices), "contiguous"))
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = jax.device_get(jax.jit(results)(*arguments))
    judge.assert_accurate(call, got)


@pytest.mark.parametrize("implementation", [None, *machine.KERNELS])
def test_jacrev_maps_the_cotangent_alone(implementation):
    arrays = judge.random_call((1,), 24, N=1, D=16, scale=np.array(0.3, F32)).arrays

    def jacobians(attend, implementation):
        def some_outputs(*primals):
            named = dict(zip(names, primals, strict=True))
            return attend(**named, is_causal=True, implementation=implementation)[0, 5::9, 0, 0]

        names = "query", "key", "value", "scale"
        return jax.jit(jax.jacrev(some_outputs, range(len(names))))(*(arrays[name] for name in names))

    assert_close(jacobians(rings.mapped(3, "zigzag"), implementation), jacobians(jax_hopper.attention, "xla"))


def test_xla_ring_has_forward_mode():
    query = normal(1, 8, 2, 4, dtype=F32)
    functions = (rings.on_mesh(rings.mesh(2), "zigzag"), jax_hopper.attention)
    bound = (functools.partial(f, key=query, value=query, is_causal=True, implementation="xla") for f in functions)
    assert_close(*(jax.jit(lambda x, f=f: jax.jvp(f, (x,), (x,)))(query) for f in bound))


def program(devices, layout="contiguous", each=256, **options):
    """The gradients of a ring on sharded arguments, traced."""
    mesh = rings.mesh(devices, jax.sharding.AxisType.Explicit)
    attend = functools.partial(jax_hopper.ring_attention, axis_name="ring", layout=layout, **options)
    array = jax.ShapeDtypeStruct((1, each * devices, 2, 64), F32, sharding=jax.NamedSharding(mesh, P(None, "ring")))
    return jax.jit(gradients(jax.shard_map(attend, mesh=mesh, out_specs=P(None, "ring")))).trace(array, array, array)


def test_memory_follows_the_slice_and_only_neighbours_talk():
    six, eight = (program(devices, "zigzag", 32, is_causal=True).lower().compile() for devices in (6, 8))
    assert eight.memory_analysis().temp_size_in_bytes <= 1.05 * six.memory_analysis().temp_size_in_bytes
    assert set(collectives(eight)) == {"collective-permute"}


@pytest.mark.parametrize(
    ("layout", "options", "steps"),
    [
        ("contiguous", {"is_causal": True}, 8),
        ("contiguous", {"is_causal": True, "local_window_size": (256, 0)}, 2),
        ("contiguous", {"is_causal": True, "local_window_size": (257, 0)}, 3),
        ("contiguous", {"local_window_size": 1}, 3),
        ("contiguous", {"local_window_size": 0}, 1),
        ("zigzag", {"is_causal": True, "local_window_size": (128, 0)}, 3),
    ],
)
def test_blocks_that_no_device_sees_are_neither_sent_nor_computed(layout, options, steps):
    names = [equation.primitive.name for equation in equations(program(8, layout, **options).jaxpr)]
    assert names.count("jax_hopper_attention") == names.count("jax_hopper_attention_backward") == steps
    # Keys and values in each direction, and their gradients, which also go home.
    assert names.count("ppermute") == 4 * (steps - 1) + 2 * steps * (steps > 1)


def test_device_rests_in_a_step_that_it_cannot_see(monkeypatch):
    runs, forward = [], xla.forward

    def counted(options, inputs, **others):
        outputs = forward(options, inputs, **others)
        zero = jax.pure_callback(lambda _: runs.append(1) or F32(0), jax.ShapeDtypeStruct((), F32), inputs.key)
        return outputs._replace(log_sums=outputs.log_sums + zero)

    monkeypatch.setattr(xla, "forward", counted)
    array = normal(1, 16, 1, 8)
    jax.jit(functools.partial(rings.on_mesh(rings.mesh(4), "contiguous"), is_causal=True))(
        *[array] * 3
    ).block_until_ready()
    assert len(runs) == 1 + 2 + 3 + 4


@pytest.mark.parametrize("layout", LAYOUTS)
def test_transfers_and_the_kernel_of_a_step_do_not_wait_for_each_other(layout):
    """Between two barriers stands one step."""
    steps = 0
    for one_pass in calls(program(8, layout, is_causal=True).jaxpr, "custom_jvp_call"):
        causes = {}
        for equation in one_pass.params["call_jaxpr"].eqns:
            if equation.primitive.name == "optimization_barrier":
                steps += len(set().union(*causes.values())) == 2
                causes = {}
            inside = {x.primitive.name for x in equations(equation)}
            own = {name for name in inside if name == "ppermute" or name.startswith("jax_hopper")}
            before = set().union(*(causes.get(id(x), ()) for x in equation.invars))
            assert not (own and before)
            causes |= {id(x): own | before for x in equation.outvars}
    assert steps == 7 + 8


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_batch_and_heads_stay_sharded_beside_the_ring(kind):
    mesh = jax.make_mesh((2, 2, 2), ("data", "ring", "model"), (kind,) * 3, devices=jax.devices("cpu"))
    arrays = [judge.random_call(T=16, N=4, K=2).arrays[name].astype(F32) for name in ("query", "key", "value")]
    attend = functools.partial(jax_hopper.ring_attention, axis_name="ring", is_causal=True)
    ring = jax.shard_map(attend, mesh=mesh, axis_names={"ring"}, in_specs=P(None, "ring"), out_specs=P(None, "ring"))
    with jax.set_mesh(mesh):
        placed = jax.device_put(arrays, P("data", "ring", "model"))
        compiled = jax.jit(gradients(ring)).lower(*placed).compile()
        got = compiled(*placed)
    assert set(collectives(compiled)) == {"collective-permute"}
    assert_close(got, jax.jit(gradients(functools.partial(jax.nn.dot_product_attention, is_causal=True)))(*arrays))


def test_kernels_for_cuda_get_one_slice(unbuilt):
    traced = program(8, "zigzag", is_causal=True, dtype=jnp.bfloat16, implementation="hopper")
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    launches = [x for x in lines if "triton_kernel_call" in x and "attention_list_blocks" not in x]
    # Of the queries, or of their gradient's accumulator.
    assert launches and all("<1x256x2x64xbf16>" in call or "<1x2x256x64xf32>" in call for call in launches)


def test_dropout_differs_from_block_to_block_and_the_gradient_drops_the_same():
    attend = functools.partial(rings.on_mesh(rings.mesh(4), "contiguous"), **cases.dropout(0.5))
    zeros, one_hot = np.zeros((1, 64, 1, 1), F32), np.eye(64, dtype=F32)[None, :, None]

    def weights_twice(value):
        weights, pullback = jax.vjp(lambda value: attend(zeros, zeros, value), value)
        return weights[0, :, 0], pullback(one_hot)[0][0, :, 0].T

    weights, from_gradient = map(np.asarray, jax.jit(weights_twice)(one_hot))
    np.testing.assert_allclose(weights, from_gradient, rtol=1e-5)
    np.testing.assert_allclose(weights, (weights > 0) / 32, rtol=1e-5)
    blocks = np.sign(weights).reshape(4, 16, 4, 16).swapaxes(1, 2).reshape(16, -1)
    assert np.abs(np.corrcoef(blocks) - np.eye(16)).max() < 0.25 and abs(blocks.mean() - 0.5) < 0.03


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axis_name": "rung"}, ValueError, "axis_name must name an axis .* got 'rung'"),
        ({"layout": "striped"}, ValueError, "layout must be one of .* got 'striped'"),
        ({"layout": "zigzag"}, ValueError, "an even number of positions on each device, got 3"),
        ({"mask": np.ones((3, 3))}, ValueError, r"cannot take \['mask'\]"),
        ({"causal": True}, TypeError, r"does not have: \['causal'\]"),
        ({"dropout_rng": 1, "dropout_rate": 0.1}, TypeError, "dropout_rng must be one PRNG key"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    def attend(x):
        return jax_hopper.ring_attention(x, x, x, **{"axis_name": "ring", **options})

    with pytest.raises(error, match=message):
        jax.eval_shape(jax.vmap(attend, axis_name="ring"), normal(2, 3, 1, 8))


def test_empty_queries_have_zero_gradients():
    arrays = normal(2, 0, 1, 8), normal(2, 8, 1, 8), normal(2, 8, 1, 8)
    attend = jax.vmap(functools.partial(jax_hopper.ring_attention, axis_name="ring"), axis_name="ring")
    grads = jax.jit(gradients(attend))(*arrays)
    assert [x.shape for x in grads] == [x.shape for x in arrays] and not any(x.any() for x in grads)


def test_flax_modules_lose_neither_a_mask_nor_a_bound_is_causal():
    nnx = machine.import_nnx()

    def by(attention_fn, x):
        return nnx.MultiHeadAttention(2, 8, attention_fn=attention_fn, decode=False, rngs=nnx.Rngs(0))(x)

    x, ring = normal(2, 6, 8, dtype=F32), jax_hopper.flax.attention_fn(axis_name="ring", is_causal=True)
    got = jax.jit(jax.vmap(functools.partial(by, ring), 1, 1, axis_name="ring"))(x.reshape(2, 2, 3, 8))
    assert_close(got.reshape(x.shape), jax.jit(functools.partial(by, jax_hopper.flax.attention_fn(is_causal=True)))(x))
    layer = nn.MultiHeadDotProductAttention(
        2, attention_fn=functools.partial(jax_hopper.ring_attention, axis_name="ring")
    )
    with pytest.raises(ValueError, match=r"cannot take \['mask'\]"):
        jax.eval_shape(jax.vmap(lambda x: layer.init(jax.random.key(0), x, mask=np.tri(6)), axis_name="ring"), x)


def test_zigzag_gives_each_device_a_slice_from_either_end():
    positions = np.arange(12)[None]
    zigzag = jax_hopper.to_zigzag(positions, 3)
    assert isinstance(zigzag, np.ndarray) and zigzag.tolist() == [[0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7]]
    with jax.set_mesh(rings.mesh(3, jax.sharding.AxisType.Explicit)):
        sharded = jax.device_put(zigzag[0], P("ring"))
        restored = jax.jit(lambda x: jax_hopper.from_zigzag(x, 3, axis=-1))(sharded)
    assert restored.tolist() == list(range(12)) and restored.sharding == sharded.sharding
    for arguments, message in (((4,), "multiple of 2 \\* devices = 8, got 12"), ((0,), "devices"), ((3, 2), "axis")):
        with pytest.raises(ValueError, match=message):
            jax_hopper.to_zigzag(positions, *arguments)
