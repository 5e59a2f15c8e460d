"""Products with quantised weights, and their true values in NumPy. A new fault gets a case here."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_hopper
from tests import accuracy
from tests.layers import cases as layers
from tests.matmul import cases, reference
from tests.matmul.judge import FLOAT8_ERROR, normal

BF16, F16, F32 = jnp.bfloat16, np.float16, np.float32
I8, I4, U4, E2M1, E8M0 = jnp.int8, jnp.int4, jnp.uint4, jnp.float4_e2m1fn, jnp.float8_e8m0fnu
E4M3, E5M2 = cases.E4M3, cases.E5M2


def every_value(dtype):
    bits = jax.dtypes.itemsize_bits(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return (np.arange(2**bits) + jnp.iinfo(dtype).min).astype(dtype)
    return np.arange(2**bits, dtype=np.uint8).view(dtype)


def weights(shape, dtype, block_shape=None, scales=BF16, zero_points=None, *, size=0.1, seed=0):
    """Scales differ widely between blocks, so that one taken for another shows. With no blocks it is a plain array."""
    rng, choices = np.random.default_rng([seed, *shape]), every_value(dtype)
    choices = choices[np.abs(choices.astype(F32)) <= 448]
    values = choices[rng.integers(len(choices), size=shape)]
    if block_shape is None:
        return values
    whole = (1,) * (len(shape) - len(block_shape)) + block_shape
    counts = tuple(-(-length // own) for length, own in zip(shape, whole, strict=True)) if block_shape else ()
    factors = np.asarray(size / choices.astype(F32).std() * 2 ** rng.uniform(-2, 1, counts)).astype(scales)
    zeros = None
    if zero_points is not None:
        zeros = np.asarray(choices[rng.integers(len(choices), size=counts)]).astype(F32)
        zeros = np.asarray(zeros + 0.3 * (zero_points == F32)).astype(zero_points)
    return jax_hopper.Quantized(values, factors, zeros, block_shape or None)


def true_values(weights):
    if not isinstance(weights, jax_hopper.Quantized):
        return np.asarray(weights).astype(F32)

    def spread(entries):
        entries, given = np.asarray(entries).astype(F32), weights.block_shape or ()
        for axis, count in enumerate(entries.shape, -entries.ndim):
            own = given[axis] if -axis <= len(given) else weights.shape[axis] // count
            entries = np.take(entries, np.arange(weights.shape[axis]) // own, axis)
        return entries

    zero_points = 0 if weights.zero_points is None else spread(weights.zero_points)
    return (np.asarray(weights.values).astype(F32) - zero_points) * spread(weights.scales)


@dataclasses.dataclass
class Call:
    """`arrays` begin with the input. Those that are not quantised are differentiated."""

    function: str
    arrays: dict
    options: dict
    kernel: str = "narrow"  # That of its forward pass on Hopper.

    def __call__(self, implementation, arrays=None):
        arguments = self.arrays | (arrays or {}) | self.options
        if arguments.pop("packed", False):
            axis = -3 if arguments.get("transpose_w") else -2
            both = jax.tree.map(lambda *x: jnp.stack(x, axis), arguments["w_gate"], arguments.pop("w_up"))
            arguments["w_gate"] = jax_hopper.Quantized(both.values, both.scales, both.zero_points)
        return getattr(jax_hopper, self.function)(**arguments, implementation=implementation)

    def program(self, implementation):
        def results(arrays, cotangent):
            moving = {name: x for name, x in arrays.items() if not _is_narrow(x)}
            output, pullback = jax.vjp(lambda moving: self(implementation, arrays | moving), moving)
            return {"output": output, "inference": self(implementation, arrays), **pullback(cotangent)[0]}

        like = jax.eval_shape(lambda: self("xla"))
        return results, (self.arrays, normal(like.shape, like.dtype, seed=9))

    def check(self, implementation):
        """Holds the result and the gradients to the accuracy rule in docs/quantization.md."""
        results, (arrays, cotangent) = self.program(implementation)
        with jax.default_matmul_precision("highest"):
            got = jax.device_get(jax.jit(results)(arrays, cotangent))
        first, true = next(iter(arrays.values())), {name: true_values(x) for name, x in arrays.items()}
        dtype = BF16 if _is_narrow(first) else first.dtype
        rounded = true | {name: x.astype(dtype) for name, x in true.items() if _is_narrow(arrays[name])}
        if _is_narrow(first) and self.kernel == "narrow":
            # XLA dequantises such an input before the product.
            true |= {name: rounded[name] for name in [*arrays][:1]}
        exact, of_rounded, naive = (
            reference.results(self.function, own, self.options, cotangent, steps)
            for own, steps in ((true, None), (rounded, None), (rounded, dtype))
        )
        for label, result in got.items():
            name = "output" if label == "inference" else label
            assert result.shape == exact[name].shape, label
            assert (
                result.dtype == arrays.get(name, np.empty(0, self.options.get("preferred_element_type", dtype))).dtype
            )
            if name == "output" or dtype == F32:
                error = min(_excess(result, want[name]) for want in (exact, of_rounded))
                allowed = (FLOAT8_ERROR if _is_narrow(first) else 2e-5) * np.abs(exact[name]).max()
            else:
                error = np.abs(result.astype(np.float64) - exact[name]).max()
                allowed = accuracy.allowed_error(exact[name], naive[name], dtype)
            assert error <= allowed, f"{label} is off by {error:.3g}, where {allowed:.3g} is allowed"


class ExpertsInFloat8(layers.Call):
    @classmethod
    def of(cls, *arguments, **options):
        return cls(**vars(layers.moe(*arguments, float8=True, **options)))

    def check(self, implementation):
        """Near the true results, but not as near as bfloat16 would be."""
        function, (arrays, cotangents) = self.program(implementation)
        want, got = self.reference(arrays, self.options, cotangents), jax.jit(function)(arrays, cotangents)
        errors = {name: relative_error(x, want[name]) for name, x in got.items() if name != "b_down"}
        assert all(0.01 < error < 0.08 for error in errors.values()), errors


def relative_error(got, want):
    return np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(want)


def _is_narrow(array):
    return isinstance(array, jax_hopper.Quantized) or array.dtype.itemsize == 1


def _excess(result, want):
    return (np.abs(result.astype(np.float64) - want) - accuracy.last_place(want, result.dtype) / 2).max()


def _inputs(shape, dtype):
    """A few features are a hundred times the rest, as in a language model."""
    return (normal(shape, F32, 1, 0.3) * np.where(np.arange(shape[-1]) % 61 == 5, 30, 0.3)).astype(dtype)


def matmul(left, right, *format, inputs=BF16, kernel="narrow", terms=(), **options):
    """A term is given as its shape."""
    arrays = {"a": _inputs(left, inputs), "b": weights(right, *format, size=left[-1] ** -0.5)}
    arrays |= {name: 1 + normal(shape, F32, 3, 0.3) for name, shape in dict(terms).items()}
    return Call("matmul", arrays, options, kernel)


def gated(left, right, *format, **options):
    each = {name: weights(right, *format, size=left[-1] ** -0.5, seed=len(name)) for name in ("w_gate", "w_up")}
    return Call("gated_matmul", {"x": _inputs(left, BF16), **each}, options)


def ragged(left, sizes, right, *format, inputs=BF16, **options):
    arrays = {"lhs": _inputs(left, inputs), "rhs": weights((len(sizes), *right), *format, size=left[-1] ** -0.5)}
    return Call("ragged_dot", arrays, options | {"group_sizes": np.asarray(sizes, np.int32)})


def general(left, right, contracting, *format, kernel="narrow"):
    arrays = {"lhs": _inputs(left, BF16), "rhs": weights(right, *format)}
    return Call("dot_general", arrays, {"dimension_numbers": (contracting, ((), ()))}, kernel)


def in_float8(call, block_shape, dtype=E4M3, kernel="hopper"):
    """The same call, with its input quantised too."""
    name, x = next(iter(call.arrays.items()))
    return Call(
        call.function, call.arrays | {name: weights(x.shape, dtype, block_shape, F32, size=1)}, call.options, kernel
    )


NK = {"transpose_b": True}
CASES = {
    "int8_columns": partial(matmul, (5, 200), (200, 272), I8, (200, 1)),
    "int8_columns_transposed": partial(matmul, (2, 9, 272), (264, 272), I8, (1, 272), F32, **NK),
    "int8_plain": partial(matmul, (33, 72), (72, 48), I8, terms={"a_scale": (33, 1)}),
    "int8_zero_points": partial(matmul, (130, 192), (192, 80), I8, (64, 1), BF16, I8),
    "int8_float16": partial(matmul, (17, 160), (72, 160), I8, (1, 32), F32, I8, inputs=F16, **NK),
    "int4_groups": partial(matmul, (1, 384), (384, 288), I4, (128, 1)),
    "int4_groups_transposed": partial(matmul, (32, 384), (264, 384), I4, (1, 128), BF16, I4, **NK),
    "awq": partial(matmul, (16, 256), (256, 160), U4, (128, 1), F16, U4, inputs=F16, terms={"bias": (160,)}),
    "awq_in_bfloat16": partial(matmul, (70, 256), (256, 96), U4, (64, 1), F16, U4),
    "float_zero_points": partial(matmul, (8, 128), (128, 64), U4, (128, 1), F32, F32, activation="gelu"),
    "mxfp4": partial(matmul, (260, 160), (136, 160), E2M1, (1, 32), E8M0, **NK),
    "float4_float16": partial(matmul, (8, 96), (96, 64), E2M1, (32, 1), E8M0, inputs=F16),
    "deepseek": partial(matmul, (40, 320), (200, 320), E4M3, (128, 128), F32, **NK),
    "float8_scalar": partial(matmul, (8, 64), (64, 48), E5M2, (), F32, inputs=F16, preferred_element_type=F32),
    "float8_plain": partial(matmul, (8, 64), (64, 48), E4M3),
    "batched": partial(matmul, (3, 20, 128), (3, 128, 64), I4, (32, 2)),
    "deep": partial(matmul, (4, 4224), (4224, 64), I4, (96, 1), terms={"bias": (64,)}, activation="silu"),
    "small_blocks": partial(matmul, (9, 72), (72, 64), I4, (16, 1), kernel="hopper"),
    "odd_rows": partial(matmul, (9, 64), (64, 40), I4, (32, 1), kernel="hopper"),
    "float32": partial(matmul, (9, 70), (70, 33), I8, (32, 4), F32, I8, inputs=F32, kernel="xla"),
    "gated": partial(gated, (5, 128), (128, 96), I4, (64, 1)),
    "gated_packed": partial(gated, (70, 128), (128, 48), I8, (128, 1), packed=True, activation=cases.OF_BOTH),
    "gated_packed_transposed": partial(gated, (5, 128), (64, 128), E4M3, (32, 64), packed=True, transpose_w=True),
    "ragged": partial(ragged, (260, 128), [0, 1, 129, 0, 70], (128, 80), I8, (128, 1)),
    "ragged_transposed": partial(ragged, (9, 96), [0, 2, 0, 1] * 3, (72, 96), E2M1, (1, 32), E8M0, transpose_rhs=True),
    "general_heads": partial(general, (2, 9, 64), (64, 3, 16), ((2,), (0,)), I8, (32, 3, 1)),
    "general_two_contracted": partial(general, (9, 2, 64), (2, 64, 48), ((1, 2), (0, 1)), I8, (2, 32, 1)),
    "blocks": lambda: in_float8(matmul((2, 70, 384), (264, 384), E4M3, (128, 128), F32, **NK), (1, 128)),
    "blocks_by_column": lambda: in_float8(
        matmul((130, 256), (256, 72), E5M2, (128, 1), terms={"bias": (72,)}, activation="gelu"), (2, 256)
    ),
    "blocks_few_rows": lambda: in_float8(matmul((5, 2048), (256, 2048), E4M3, (128, 128), E8M0, **NK), (1, 128), E5M2),
    "blocks_of_one_operand": lambda: in_float8(matmul((9, 144), (144, 40), E4M3, (), F32), None),
    "blocks_ragged": lambda: in_float8(
        ragged((260, 256), [0, 1, 129, 0, 70], (256, 256), E4M3, (128, 128), F32, transpose_rhs=True), (1, 128)
    ),
    "blocks_both_transposed": lambda: in_float8(general((256, 24), (256, 40), ((0,), (0,)), E4M3, (128, 1)), (128, 1)),
    "int8_input": lambda: in_float8(matmul((9, 64), (64, 48), I8, (64, 1)), (1, 32), I8, kernel="narrow"),
}
# Several tiles for each CTA, and more steps than stages.
HUGE = {
    "int8_prefill": partial(matmul, (2100, 1032), (1032, 2064), I8, (1032, 1)),
    "int4_prefill": partial(matmul, (2100, 1024), (1024, 2080), U4, (128, 1), BF16, U4),
    "int4_prefill_transposed": partial(matmul, (2100, 1024), (2056, 1024), I4, (1, 128), **NK),
    "int8_decode": partial(matmul, (30, 1032), (1032, 40016), I8, (1032, 1)),
    "blocks": lambda: in_float8(matmul((2176, 4096), (2048, 4096), E4M3, (128, 128), F32, **NK), (1, 128)),
    "blocks_by_column": lambda: in_float8(matmul((4200, 768), (2056, 768), E4M3, (1, 128), F32, **NK), (1, 128)),
    "int4_decode": partial(matmul, (1, 1792), (1792, 40032), I4, (128, 1)),
    "mxfp4_decode": partial(matmul, (60, 1056), (36008, 1056), E2M1, (1, 32), E8M0, **NK),
    "ragged": partial(ragged, (2000, 384), [*range(60), 0, 7], (520, 384), E4M3, (128, 128), F32, transpose_rhs=True),
}
