"""Bad functions, functions that no kernel takes, and what is compiled for the others."""

import functools
import inspect
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests.accuracy import gradients
from tests.kernels.variants import F32, like
from tests.machine import lower_for_cuda, thorough
from tests.mods.cases import EXACT, causal, learned, learned_arrays, normal
from tests.mods.judge import Case
from tests.scaling import rings

X = like(2, 128, 2, 64)


def traced(**options):
    return jax.eval_shape(lambda x: jax_hopper.attention(x, x, x, **options), X)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"score_mod": np.zeros(3)}, TypeError, r"score_mod must be a function of \(score, batch, head, query, key\)"),
        ({"score_mod": lambda s, b, h, q, k: q > k}, TypeError, "score_mod must return one float, got bool"),
        ({"score_mod": lambda s, *_: s * jnp.ones(3)}, ValueError, r"score_mod must return one float.*\(3,\)"),
        ({"score_mod": lambda *_: None}, TypeError, "score_mod must return one float, got NoneType"),
        ({"mask_mod": lambda b, h, q, k: q - k}, TypeError, "mask_mod must return one bool, got int32"),
        ({"mask_mod": lambda b, h, q, k: (q > k, b > 0)}, TypeError, "mask_mod must return one bool, got tuple"),
        ({"mask_mod": lambda q, k: q > k}, TypeError, r"mask_mod, which is called with .*\(batch, head, query, key\)"),
        ({"mask_mod": lambda b, h, q, k: q > k and k > 0}, TypeError, "This came from mask_mod"),
        ({"return_max_logits": 2}, TypeError, "return_max_logits must be True or False"),
    ],
)
def test_errors_name_the_argument(options, error, message):
    with pytest.raises(error, match=message):
        traced(**options)


def _sine(score, b, h, q, k):
    return score + jnp.sin(0.1 * (q - k))


def _distance(score, b, h, q, k):
    points = jnp.asarray(normal(128, 3))
    return score - jnp.sum((points[q] - points[k]) ** 2)


@pytest.mark.parametrize(("function", "line", "primitive"), [(_sine, 1, "sin"), (_distance, 2, "sub on an array")])
def test_what_no_kernel_takes_is_named_with_its_line(function, line, primitive, offline):
    reason = f"score_mod's use of {primitive}.* at .*test_arguments.py:{inspect.getsourcelines(function)[1] + line}"
    with pytest.raises(ValueError, match=reason):
        traced(score_mod=function, implementation="triton")
    (record,) = jax_hopper.explain(jax_hopper.attention, X, X, X, score_mod=function)
    assert record.kernel == "xla" and re.search(reason, record.reasons[0])


def test_xla_takes_any_function():
    def mods(points):
        return {
            "score_mod": lambda s, b, h, q, k: jnp.cos(s) * jnp.dot(points[q], points[k]),
            "mask_mod": lambda b, h, q, k: jax.lax.cond(h > 0, lambda: q >= k, lambda: q <= k + b),
        }

    Case(mods, {"points": normal(40, 3)}, {"T": 40, **EXACT}).check("xla")


@jax.custom_vjp
def _clip_gradient(x):
    return x


_clip_gradient.defvjp(lambda x: (x, None), lambda _, grad: (jnp.clip(grad, -0.01, 0.01),))


@pytest.mark.filterwarnings("ignore:.*running through XLA")
def test_a_backward_rule_that_is_not_linear_gets_the_true_cotangent():
    Case(lambda: {"score_mod": lambda s, *_: _clip_gradient(s)}, call={"T": 20, **EXACT}).check(None)


def test_a_ring_refuses_a_captured_slice_of_the_sequence():
    def attend(x, ids):
        return jax_hopper.ring_attention(x, x, x, axis_name="ring", mask_mod=lambda b, h, q, k: ids[b, q] == ids[b, k])

    ring = jax.shard_map(attend, mesh=rings.mesh(2), in_specs=jax.P(None, "ring"), out_specs=jax.P(None, "ring"))
    with pytest.raises(
        ValueError, match=r"mask_mod closes over an array of shape \(2, 64\) that is one device's slice"
    ):
        jax.eval_shape(ring, X, like(2, 128, dtype=np.int32))


def test_any_operation_may_be_applied_to_one_position(offline):
    def score_mod(score, b, h, q, k):
        return score * jnp.sin(q) + jnp.cos(k + h) * jnp.arctan(2.0)

    (record,) = jax_hopper.explain(jax_hopper.attention, X, X, X, score_mod=score_mod)
    assert (record.kernel, record.reasons) == ("hopper", ())


def test_equal_functions_and_new_values_share_their_kernels(built_by):
    def kernels(slopes, limit):
        options = {
            "score_mod": lambda s, b, h, q, k: s + slopes[h] * (k - q),
            "mask_mod": lambda b, h, q, k: q - k < limit,
        }
        return [x.cubin for x in built_by(lambda x: jax_hopper.attention(x, x, x, **options), [X])]

    assert kernels(jnp.array([1.0, 2.0]), jnp.array(5)) == kernels(jnp.array([3.0, 0.5]), jnp.array(70)) != []


def test_no_array_has_an_entry_for_each_pair(unbuilt):
    def layer(x, captured):
        return jax_hopper.attention(x, x, x, **learned(**captured))

    length = 2**15
    text = lower_for_cuda(gradients(layer), like(1, length, 2, 64), learned_arrays(1, length=length)).as_text()
    sizes = (math.prod(map(int, x.split("x"))) for x in re.findall(r"tensor<([\dx]+)x\w+>", text))
    assert "attention_add_to_table" in text and max(sizes) <= length * 2 * 64


@pytest.mark.parametrize(("architecture", "queries"), [("sm_86", 1), thorough("sm_86", 512), thorough("sm_90a", 512)])
def test_tiles_leave_shared_memory_for_several_tables(architecture, queries, offline, built_by):
    def layer(query, key, *tables):
        def score_mod(score, b, h, q, k):
            return score + sum(table[h, k - q] for table in tables)

        return jax_hopper.attention(query, key, key, score_mod=score_mod, mask_mod=causal, query_offset=0)

    offline(architecture)
    arguments = like(1, queries, 64, 128), like(1, 512, 2, 128), *[like(64, 99, dtype=F32)] * 4
    built = built_by(gradients(layer) if queries > 1 else layer, arguments)
    assert built and all(x.shared_memory <= {"sm_86": 99, "sm_90a": 227}[architecture] * 1024 for x in built)


@pytest.mark.parametrize("shape", [(0, 4, 2, 8), (2, 0, 2, 8), (2, 4, 0, 8)])
def test_empty_arrays(shape):
    attend = functools.partial(jax_hopper.attention, score_mod=lambda s, b, h, q, k: s * (q - k + h), mask_mod=causal)
    assert jax.jit(gradients(lambda x: attend(x, x, x)))(jnp.ones(shape))[0].shape == shape


def test_symbolic_sizes_go_through_xla():
    def layer(x):
        return jax_hopper.attention(x, x, x, mask_mod=causal, implementation="xla")

    x, symbolic = normal(2, 9, 2, 8), jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 2, 8"), np.float32)
    np.testing.assert_allclose(jax.export.export(jax.jit(layer))(symbolic).call(x), layer(x), atol=1e-5)
