"""A pass for XLA that keeps unaligned slices from kernels, which need every buffer to start on 16 bytes.

XLA's dynamic-slice fusion hands a custom call the address of a slice, wherever that starts. A barrier before each
operand would stop it, but would also copy each layer of a stacked cache or of stacked weights. Only XLA knows which
operands are slices, so the few fusions that are unaligned are undone after it has made them.
"""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

from jax.extend import xla
from jax_triton import triton_lib
from jaxlib import _hlo, _jax

from jax_hopper.toolchain.protobuf import edit, field, fields

_BITS = 128
# Fields of XLA's hlo.proto.
_COMPUTATION, _SCHEDULE = 3, 7  # Of a module.
_NAME, _INSTRUCTION, _COMPUTATION_ID = 1, 2, 5  # Of a computation.
_OPCODE, _INSTRUCTION_ID = 2, 35  # Of an instruction, whose name also comes first.
_SEQUENCES, _KEY, _VALUE, _IDS = 1, 1, 2, 1  # Of a schedule, which maps computations to sequences of instructions.


def install() -> None:
    # Without the plugin, this process can lower a program for CUDA but cannot compile it.
    if _jax.pjrt_plugin_loaded("cuda"):
        _register()


@functools.cache
def _register() -> None:
    # On a GPU the other stage comes before the fusions are made.
    stage = xla.PipelineStage.POST_SCHEDULER
    xla.register_hlo_module_transformation(_copy_unaligned_slices, name="jax-hopper", stage=stage, platforms="cuda")


def _copy_unaligned_slices(serialized: bytes) -> bytes | None:
    """Turns each such fusion into a plain call of its body, in which a slice has a buffer of its own."""
    if triton_lib.CUSTOM_CALL_TARGET_NAME.encode() not in serialized:
        return None
    module = _hlo.HloModule.from_serialized_hlo_module_proto(serialized)
    bodies = {computation.name: computation for computation in module.computations()}
    fusions = (x for body in module.make_nonfusion_computations() for x in body.instructions() if _is(x, "Fusion"))
    called = {x.name: bodies[_find(r"calls=%([\w.-]+)", x)[1]] for x in fusions}
    unaligned = {name: body.name for name, body in called.items() if _has_unaligned_operand(body)}
    return _as_calls(serialized, unaligned) if unaligned else None


def _as_calls(module: bytes, fusions: Mapping[str, str]) -> bytes:
    """`fusions` has the name of each one's body. Once it is called, a body needs a place in the schedule."""
    callers, bodies = (tuple(field(_NAME, name.encode()) for name in names) for names in (fusions, fusions.values()))

    def as_call(instruction: bytes) -> bytes:
        return instruction + field(_OPCODE, b"call") if instruction.startswith(callers) else instruction

    def in_order(body: bytes) -> bytes:
        ids = (dict(fields(x)).get(_INSTRUCTION_ID, 0) for number, x in fields(body) if number == _INSTRUCTION)
        sequence = b"".join(field(_IDS, x) for x in ids)
        return field(_SEQUENCES, field(_KEY, dict(fields(body)).get(_COMPUTATION_ID, 0)) + field(_VALUE, sequence))

    schedule = b"".join(in_order(x) for number, x in fields(module) if number == _COMPUTATION and x.startswith(bodies))
    return edit(module, _COMPUTATION, lambda x: edit(x, _INSTRUCTION, as_call)) + field(_SCHEDULE, schedule)


def _has_unaligned_operand(body: Any) -> bool:
    instructions = body.instructions()
    if not any(_is(x, "CustomCall") and triton_lib.CUSTOM_CALL_TARGET_NAME in x.to_string() for x in instructions):
        return False
    return not all(_is_aligned(x) for x in instructions if _is(x, "Slice") or _is(x, "DynamicSlice"))


def _is_aligned(slice_: Any) -> bool:
    (bits, whole, minor_to_major), (_, part, _) = _shape(slice_.operands()[0]), _shape(slice_)
    strides = {axis: bits * math.prod(whole[x] for x in minor_to_major[:i]) for i, axis in enumerate(minor_to_major)}
    if _is(slice_, "DynamicSlice"):
        return all(stride % _BITS == 0 for axis, stride in strides.items() if part[axis] != whole[axis])
    starts = re.findall(r"\[(\d+):", _find(r" slice=\{(.*?)\}", slice_)[1])
    return sum(int(start) * strides[axis] for axis, start in enumerate(starts)) % _BITS == 0


def _shape(instruction: Any) -> tuple[int, list[int], list[int]]:
    """The bits of an element, the sizes, and the axes from minor to major."""
    bits, *lists = _find(r" = [a-z]+(\d*)\w*\[([\d,]+)\]\{([\d,]+)", instruction).groups()
    sizes, axes = ([int(number) for number in numbers.split(",")] for numbers in lists)
    return int(bits or 8), sizes, axes


def _is(instruction: Any, opcode: str) -> bool:
    return bool(instruction.opcode == getattr(_hlo.HloOpcode, f"k{opcode}"))


def _find(pattern: str, instruction: Any) -> re.Match[str]:
    if not (found := re.search(pattern, instruction.to_string())):
        raise NotImplementedError(f"XLA prints {instruction.name} in a way that is new to this version of jax_hopper.")
    return found
