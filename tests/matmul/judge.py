"""Runs a product with its gradients, and holds the results to the accuracy rule in docs/matmul.md."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jax_hopper
from tests import accuracy, derivatives
from tests.matmul import reference

_FLOAT32_ERRORS = {None: 2e-3, "high": 1e-4, "highest": 2e-5}
FLOAT8_ERROR = 5e-4


@dataclasses.dataclass
class Call:
    """`arrays` begin with the operands, and all but float8 ones are differentiated. `options` are the rest."""

    function: str
    arrays: dict
    options: dict
    suits_hopper: bool = True

    @property
    def dtype(self):
        return next(iter(self.arrays.values())).dtype

    def __call__(self, implementation, **changes):
        arguments = {**self.arrays, **self.options, **changes}
        if arguments.pop("packed", False):
            pair = arguments["w_gate"], arguments.pop("w_up")
            arguments["w_gate"] = jnp.stack(pair, -3 if arguments.get("transpose_w") else -2)
        return getattr(jax_hopper, self.function)(**arguments, implementation=implementation)


def normal(shape, dtype=jnp.bfloat16, seed=0, spread=1.0):
    rng = np.random.default_rng([seed, *shape])
    return np.asarray(spread * rng.standard_normal(shape, np.float32)).astype(dtype)


def function(call, implementation):
    """A function that gives every result by name, and its arguments."""
    traced = {name: x for name, x in {**call.arrays, **call.options}.items() if isinstance(x, np.ndarray)}
    like = jax.eval_shape(lambda: call("xla"))

    def results(traced, cotangent):
        primals = {name: traced[name] for name, x in call.arrays.items() if x.dtype.itemsize > 1}
        output, pullback = jax.vjp(lambda primals: call(implementation, **traced | primals), primals)
        # With no gradient wanted, a kernel writes less.
        return {"output": output, "inference": call(implementation, **traced), **pullback(cotangent)[0]}

    return results, (traced, normal(like.shape, like.dtype, seed=9))


def check(call, implementation):
    results, (traced, cotangent) = function(call, implementation)
    got = jax.device_get(jax.jit(results)(traced, cotangent))
    narrow = jnp.bfloat16 if call.dtype.itemsize == 1 else call.dtype
    with np.errstate(all="ignore"):
        exact, naive = (
            reference.results(call.function, call.arrays, call.options, cotangent, x) for x in (None, narrow)
        )
    for label, result in got.items():
        name = "output" if label == "inference" else label
        want, is_output = exact[name], name == "output"
        assert result.shape == want.shape, label
        assert result.dtype == (call.options.get("preferred_element_type", narrow) if is_output else traced[name].dtype)
        difference = np.abs(result.astype(np.float64) - want)
        if call.dtype == np.float32:
            error, allowed = (
                np.linalg.norm(difference),
                _FLOAT32_ERRORS[call.options.get("precision")] * np.linalg.norm(want),
            )
        elif is_output:
            error, allowed = _excess_over_one_rounding(call, difference, want, result.dtype)
        else:
            error, allowed = difference.max(initial=0), accuracy.allowed_error(want, naive[name], narrow)
        assert error <= allowed, f"{label} is off by {error:.3g}, where {allowed:.3g} is allowed"


def check_derivatives(call, implementation):
    primals = {name: x for name, x in call.arrays.items() if x.dtype.itemsize > 1}
    like = jax.eval_shape(lambda: call("xla"))
    cotangent = normal(like.shape, like.dtype, seed=9)

    def exact(moved):
        return reference.results(call.function, call.arrays | moved, call.options, cotangent)

    narrow = "bfloat16" if call.dtype.itemsize == 1 else call.dtype.name
    allowed = derivatives.ERRORS["highest" if call.options.get("precision") == "highest" else narrow]
    derivatives.check(lambda x: {"output": call(implementation, **x)}, exact, primals, {"output": cotangent}, allowed)


def _excess_over_one_rounding(call, difference, want, dtype):
    """Each element may be off by half a unit in its own last place, and by the error of the sum behind it."""
    excess = difference - accuracy.last_place(want, dtype) / 2
    return excess.max(initial=0), (FLOAT8_ERROR if call.dtype.itemsize == 1 else 2e-5) * np.abs(want).max(initial=0)
