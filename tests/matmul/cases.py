"""Calls on which every implementation is judged. A new fault gets a case here."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from tests.matmul.judge import Call, normal
from tests.matmul.reference import Function

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
# Its softplus has a derivative rule of its own.
MISH = Function(jax.nn.mish, lambda x, up=1: x * np.tanh(np.logaddexp(x, 0)) * up)
# That of gpt-oss, with a smooth clip. It is not zero at zero.
OF_BOTH = Function(
    lambda gate, up: (jnp.tanh(up) + 1) * (gate + 0.1) * jax.nn.sigmoid(1.702 * gate),
    lambda gate, up: (np.tanh(up) + 1) * (gate + 0.1) / (1 + np.exp(-1.702 * gate)),
)


def _operands(left, right, depth, dtype, right_dtype=None):
    """Their sums are of size one, where activations bend."""
    spread = 1.0 if jnp.dtype(dtype).itemsize == 1 else max(depth, 1) ** -0.25
    return normal(left, dtype, 1, spread), normal(right, right_dtype or dtype, 2, spread)


def matmul(left, right, dtype=jnp.bfloat16, right_dtype=None, *, suits_hopper=True, **options):
    """A term is given as its shape."""
    a, b = _operands(left, right, left[-1], dtype, right_dtype)
    terms = (
        {"bias": normal(options.pop("bias"), dtype if a.itemsize > 1 else np.float32, 3)} if "bias" in options else {}
    )
    for seed, name in enumerate(("a_scale", "b_scale")):
        if name in options:
            typical = left[-1] ** -0.25 if a.itemsize == 1 else 1.0
            terms[name] = np.asarray(typical * (1 + normal(options.pop(name), np.float32, seed, 0.3)))
    return Call("matmul", {"a": a, "b": b, **terms}, options, suits_hopper and dtype != np.float32)


def gated(left, right, dtype=jnp.bfloat16, *, suits_hopper=True, **options):
    x, w_gate = _operands(left, right, left[-1], dtype)
    arrays = {"x": x, "w_gate": w_gate, "w_up": np.ascontiguousarray(w_gate[..., ::-1, :])}
    return Call("gated_matmul", arrays, options, suits_hopper and dtype != np.float32)


def ragged(rows, sizes, depth=72, columns=136, dtype=jnp.bfloat16, *, suits_hopper=True, **options):
    lhs, rhs = _operands((rows, depth), (len(sizes), depth, columns), depth, dtype)
    options["group_sizes"] = np.asarray(sizes, np.int32)
    return Call("ragged_dot", {"lhs": lhs, "rhs": rhs}, options, suits_hopper and dtype != np.float32)


def transposed(call):
    """The same gated or ragged product, with its weights stored the other way."""
    weights = {name: np.ascontiguousarray(x.mT) for name, x in [*call.arrays.items()][1:]}
    flag = {"transpose_rhs" if call.function == "ragged_dot" else "transpose_w": True}
    return Call(call.function, call.arrays | weights, call.options | flag, call.suits_hopper)


def general(left, right, contracting, batch=((), ()), *, suits_hopper=True):
    lhs, rhs = _operands(left, right, np.prod([left[axis] for axis in contracting[0]]), jnp.bfloat16)
    return Call("dot_general", {"lhs": lhs, "rhs": rhs}, {"dimension_numbers": (contracting, batch)}, suits_hopper)


CASES = {
    "plain": partial(matmul, (200, 136), (136, 264)),
    "transposed_float16": partial(matmul, (129, 200), (72, 200), np.float16, transpose_b=True),
    "one_row": partial(matmul, (1, 64), (64, 136)),
    "few_rows_deep": partial(matmul, (16, 4104), (4104, 72), bias=(72,), activation="silu"),
    "many_rows_narrow": partial(matmul, (4101, 16), (16, 24)),
    "float32_result": partial(matmul, (130, 72), (72, 200), preferred_element_type=np.float32, bias=(200,)),
    "vector_matrix": partial(matmul, (72,), (2, 72, 40), bias=(40,)),
    "matrix_vector": partial(matmul, (3, 40, 72), (72,), a_scale=(40,)),
    "vector_vector": partial(matmul, (72,), (72,), suits_hopper=False),
    "shared_weights": partial(matmul, (2, 3, 33, 72), (72, 40), bias=(40,)),
    "batched": partial(matmul, (3, 65, 40), (3, 40, 72), bias=(3, 1, 72), a_scale=(3, 65, 1), b_scale=(3, 1, 1)),
    "broadcast_batches": partial(matmul, (2, 1, 24, 40), (3, 40, 16)),
    **{
        name: partial(matmul, (130, 72), (72, 264), bias=(264,), activation=name)
        for name in ("relu", "gelu", "gelu_exact", "silu")
    },
    "function": partial(matmul, (130, 72), (72, 264), bias=(264,), activation=MISH),
    "function_few_rows_deep": partial(matmul, (16, 4104), (4104, 72), np.float16, activation=MISH),
    "scalar_scales": partial(matmul, (70, 72), (72, 40), a_scale=(), b_scale=(), bias=()),
    "row_and_column_scales": partial(
        matmul, (130, 72), (72, 264), np.float16, a_scale=(130, 1), b_scale=(264,), bias=(264,), activation="gelu"
    ),
    "bias_for_each_element": partial(matmul, (70, 72), (72, 40), bias=(70, 40), activation="silu"),
    "depth1": partial(matmul, (33, 1), (1, 40), suits_hopper=False),
    "depth7_columns1": partial(matmul, (33, 7), (7, 1), bias=(1,), suits_hopper=False),
    "columns7": partial(matmul, (33, 64), (64, 7), bias=(7,), activation="gelu", suits_hopper=False),
    "float8": partial(matmul, (130, 272), (264, 272), E4M3, transpose_b=True, a_scale=(), b_scale=()),
    "float8_mixed": partial(
        matmul, (70, 144), (144, 40), E5M2, E4M3, a_scale=(70, 1), b_scale=(40,), bias=(40,), activation="silu"
    ),
    "float8_odd_depth": partial(matmul, (33, 24), (24, 40), E4M3, E5M2, suits_hopper=False),
    "float32": partial(matmul, (130, 72), (72, 136), np.float32, bias=(136,), activation="gelu"),
    "float32_high": partial(matmul, (130, 71), (71, 65), np.float32, precision="high"),
    "gated": partial(gated, (2, 65, 72), (72, 200)),
    "gated_few_rows_float16": partial(gated, (5, 200), (200, 72), np.float16, activation="gelu"),
    "gated_experts": partial(gated, (3, 40, 16), (3, 16, 24), activation="gelu_exact"),
    "gated_transposed": lambda: transposed(gated((2, 65, 72), (72, 200))),
    "gated_packed": partial(gated, (2, 65, 72), (72, 200), packed=True, activation=OF_BOTH),
    "gated_packed_transposed": lambda: transposed(gated((3, 40, 16), (3, 16, 24), np.float16, packed=True)),
    "gated_packed_vector": partial(gated, (72,), (72, 136), packed=True, activation=MISH),
    "gated_packed_odd": partial(gated, (33, 7), (7, 9), packed=True, suits_hopper=False),
    "gated_packed_float8": partial(gated, (70, 48), (48, 72), E4M3, packed=True),
    "gated_float8": partial(gated, (70, 48), (48, 72), E4M3, activation="relu"),
    "gated_float32": partial(gated, (33, 7), (7, 9), np.float32, precision="highest"),
    "ragged_empty_and_unaligned": partial(ragged, 260, [0, 1, 129, 0, 70]),
    "ragged_transposed": lambda: transposed(ragged(260, [0, 1, 129, 0, 70])),
    "ragged_full": partial(ragged, 512, [256, 128, 128], dtype=np.float16),
    "ragged_past_the_end": partial(ragged, 150, [100, 100, 7]),
    "ragged_all_empty": partial(ragged, 40, [0, 0]),
    "ragged_one_group_one_row": partial(ragged, 1, [1]),
    "ragged_more_groups_than_rows": partial(ragged, 9, [0, 2, 0, 0, 1] * 3, 16, 24, preferred_element_type=np.float32),
    "ragged_float8": partial(ragged, 200, [70, 0, 100], 144, 72, E4M3),
    "ragged_odd": partial(ragged, 70, [33, 30], 7, 1, suits_hopper=False),
    "ragged_float32": partial(ragged, 70, [3, 0, 60], 24, 9, np.float32, precision="highest"),
    "general_heads": partial(general, (2, 33, 40), (40, 3, 16), ((2,), (0,))),
    "general_two_contracted": partial(general, (2, 33, 3, 16), (3, 16, 40), ((2, 3), (0, 1))),
    "general_both_transposed": partial(general, (70, 136), (40, 70), ((0,), (1,)), suits_hopper=False),
    "general_interleaved": partial(general, (2, 24, 3, 16), (2, 40, 3, 16), ((3,), (3,)), ((0, 2), (0, 2))),
    "general_crossed": partial(general, (8, 24, 2, 3), (3, 16, 2, 8), ((3, 0), (0, 3)), ((2,), (2,))),
    "general_outer": partial(general, (24,), (2, 8), ((), ())),
}
# Too slow for the interpreter.
LARGE = {
    "depth50257": partial(matmul, (24, 50257), (50257, 16), suits_hopper=False),
    "columns50257": partial(matmul, (24, 16), (16, 50257), bias=(50257,), suits_hopper=False),
    "float32_highest": partial(matmul, (512, 512), (512, 512), np.float32, precision="highest"),
    "float32_highest_deep": partial(matmul, (64, 16384), (16384, 64), np.float32, precision="highest"),
}
# Several tiles for each block, or several blocks for each tile, of each shape that the Hopper kernel has.
HUGE = {
    "waves": partial(matmul, (4200, 2056), (2056, 4104)),
    "waves_of_one_step": partial(matmul, (8200, 40), (40, 2056), bias=(2056,), activation="gelu"),
    "waves_transposed": partial(matmul, (3, 2100, 328), (3, 2056, 328), np.float16, transpose_b=True, b_scale=(2056,)),
    "waves_float32_result": partial(matmul, (4200, 264), (264, 2056), preferred_element_type=np.float32),
    "waves_narrow": partial(matmul, (40000, 264), (264, 104), bias=(104,), activation="silu"),
    "waves_few_rows": partial(matmul, (40, 520), (520, 40008)),
    "waves_float8": partial(
        matmul, (4200, 528), (2056, 528), E4M3, transpose_b=True, a_scale=(4200, 1), b_scale=(2056,)
    ),
    "waves_gated": partial(gated, (4200, 328), (328, 2056)),
    "waves_gated_transposed": lambda: transposed(gated((4200, 328), (328, 2056))),
    "waves_gated_transposed_few_rows": lambda: transposed(gated((40, 200), (200, 20008))),
    "waves_gated_packed": partial(gated, (4200, 328), (328, 2056), packed=True, activation=OF_BOTH),
    "waves_gated_packed_transposed": lambda: transposed(gated((4200, 328), (328, 2056), packed=True)),
    "waves_gated_float16": partial(gated, (4200, 72), (72, 2056), np.float16),
    "waves_gated_few_rows": partial(gated, (40, 200), (200, 20008)),
    "stream_k": partial(matmul, (2176, 4104), (4104, 2048), bias=(2048,)),
    "cluster_k_batched": partial(matmul, (3, 30, 1544), (3, 1544, 200), preferred_element_type=np.float32),
    "cluster_k_gated": partial(gated, (16, 2056), (2056, 520)),
    "cluster_k_gated_packed": partial(gated, (16, 2056), (2056, 520), packed=True),
    "cluster_k_float8": partial(matmul, (5, 4112), (1544, 4112), E4M3, transpose_b=True, a_scale=(5, 1)),
    "cluster_k_all_warps": partial(matmul, (60, 4104), (4104, 3080), np.float16, bias=(3080,), activation="relu"),
    "waves_ragged": partial(ragged, 9000, [3000, 0, 1, 129, 4100, 0, 64, 900], 1032, 1288),
    "waves_ragged_small_groups": partial(ragged, 2000, [*range(60), 0, 7], 264, 520),
}
