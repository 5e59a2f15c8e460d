"""What `explain` reports of a call. While it traces, the dispatch leaves each record in the jaxpr."""

import dataclasses
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_hopper.spec.request import Request

IS_EXPLAINING = ContextVar("is_explaining", default=False)


@dataclasses.dataclass(frozen=True)
class Record:
    op: str
    shapes: dict[str, jax.ShapeDtypeStruct] = dataclasses.field(hash=False)
    kernel: str
    reasons: tuple[str, ...]  # Why each faster kernel was not taken.
    config: Any
    source: str = ""


def noted(inputs: Any, request: Request, kernel: str, refusals: Sequence[Any], config: Any = None) -> Any:
    """The record rides on the first input, so that JAX keeps, repeats or drops it with the call."""
    if not IS_EXPLAINING.get():
        return inputs
    reasons = [getattr(refusal, "cause", str(refusal)) for refusal in refusals]
    if request.implementation in ("portable", "xla") and kernel != "decode":
        reasons.append(f"implementation={request.implementation!r} asks for it.")
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in inputs.given().items()}
    record = Record(request.label, shapes, kernel, tuple(reasons), config)
    return inputs._make((note_p.bind(inputs[0], record=record), *inputs[1:]))


# An identity.
note_p = Primitive("jax_hopper_note")
note_p.def_impl(lambda x, record: x)
note_p.def_abstract_eval(lambda x, record: x)
ad.primitive_jvps[note_p] = lambda primals, tangents, record: (note_p.bind(*primals, record=record), *tangents)
ad.primitive_transposes[note_p] = lambda cotangent, _, record: [cotangent]
batching.defvectorized(note_p)
mlir.register_lowering(note_p, lambda _, x, record: [x])
