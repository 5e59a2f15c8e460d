"""What a traced or a compiled program does."""

import re

from jax.extend import core


def equations(program):
    """Of a jaxpr or an equation: each one inside it, as often as it runs. Of two branches, the true one counts."""
    for equation in getattr(program, "eqns", [program]):
        yield equation
        inner = [x for jaxpr in [*core.jaxprs_in_params(equation.params)][-1:] for x in equations(jaxpr)]
        yield from inner * (equation.params["length"] if equation.primitive.name == "scan" else 1)


def calls(program, primitive):
    return [equation for equation in equations(program) if equation.primitive.name == primitive]


def launches(text, kernel):
    """How many times a compiled program's text calls that kernel."""
    return len(re.findall(rf'triton_kernel_call.*op_name="[^"]*\b{kernel}\b', text))
