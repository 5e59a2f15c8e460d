"""Finishes the payload of jax-triton's custom call: its cubins, its scalars, and what autotuning must restore.

The payload is a message of jaxlib's triton.proto, whose Python bindings can neither edit one nor set a module image.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlib import gpu_triton
from jaxlib.mlir import ir

from jax_hopper.toolchain.compiler import Binary
from jax_hopper.toolchain.scalars import Scalar
from jax_hopper.toolchain.target import Target

_CALL, _AUTOTUNED_CALL = 1, 2  # Fields of the payload.
_CONFIG, _ALIAS, _CALL_OF_CONFIG = 2, 3, 1
_INPUT_BUFFER, _OUTPUT_BUFFER, _BUFFER_BYTES = 1, 2, 3
_KERNEL, _PARAMETER, _MODULE_IMAGE = 1, 5, 11
_U32, _U64 = 4, 6
_OBJECT_FILE, _KERNEL_NAME, _SHARED_MEMORY = 1, 2, 3
_VARINT, _BYTES = 0, 2


class Parameter(NamedTuple):
    """A scalar, and its place among the parameters of a launch."""

    place: int
    scalar: Scalar
    replaces: bool  # Whether jax-triton has put a parameter of its own there.


def describe(binary: Binary, target: Target, cluster: int) -> Any:
    """jaxlib's record of a kernel. It tells loaded kernels apart by their PTX, so a digest takes that place."""
    digest = f"// cubin {hashlib.sha256(binary.cubin).hexdigest()}"
    sizes = binary.warps, cluster * binary.blocks_per_cluster, binary.shared_memory
    scratch = (binary.scratch, binary.scratch_alignment) if binary.scratch else ()
    return gpu_triton.TritonKernel(binary.name, *sizes, digest, "", target.capability, *scratch)


def attach(
    custom_call: Any, binaries: Sequence[Binary | None], scalars: Sequence[Parameter], restored: Mapping[int, int]
) -> None:
    """There is a binary for each config of an autotuned kernel, in order. None drops its config.

    `restored` has the size of each buffer that autotuning must leave as it was, by its index among all of the call's.
    """
    config = {item.name: item.attr for item in ir.DictAttr(custom_call.attributes["mhlo.backend_config"])}
    payload, remaining = zlib.decompress(ir.StringAttr(config["opaque"]).value_bytes), iter(binaries)

    def finished(call: bytes) -> bytes:
        binary = next(remaining)
        # Protobuf merges concatenated messages, so appending sets one nested field and keeps the rest.
        return b"" if binary is None else _with_scalars(call, scalars) + _field(_KERNEL, _image(binary))

    def finished_config(message: bytes) -> bytes | None:
        edited = _edit(message, _CALL_OF_CONFIG, finished)
        return edited if dict(fields(edited))[_CALL_OF_CONFIG] else None

    def finished_tuning(message: bytes) -> bytes:
        # jaxlib restores a buffer only if an alias joins it to one at the same address. jax-triton's never do, since
        # it counts results from zero, where jaxlib counts on from the operands.
        aliases = (
            _field(_ALIAS, _field(_INPUT_BUFFER, index) + _field(_OUTPUT_BUFFER, index) + _field(_BUFFER_BYTES, size))
            for index, size in restored.items()
        )
        return _edit(_edit(message, _ALIAS, lambda _: None), _CONFIG, finished_config) + b"".join(aliases)

    payload = _edit(_edit(payload, _CALL, finished), _AUTOTUNED_CALL, finished_tuning)
    config["opaque"] = ir.StringAttr.get(zlib.compress(payload))
    custom_call.attributes["mhlo.backend_config"] = ir.DictAttr.get(config)


def _with_scalars(call: bytes, scalars: Sequence[Parameter]) -> bytes:
    parameters = [value for number, value in fields(call) if number == _PARAMETER]
    for place, scalar, replaces in scalars:
        # jaxlib has no narrower types, but the driver takes only as many of the low bytes as the kernel declares.
        bits = _field(_U64 if len(scalar.bits) == 8 else _U32, int.from_bytes(scalar.bits, "little"))
        parameters[place : place + replaces] = [bits]
    return _edit(call, _PARAMETER, lambda _: None) + b"".join(_field(_PARAMETER, value) for value in parameters)


def _image(binary: Binary) -> bytes:
    fields = _field(_OBJECT_FILE, binary.cubin) + _field(_KERNEL_NAME, binary.name.encode())
    return _field(_MODULE_IMAGE, fields + _field(_SHARED_MEMORY, binary.shared_memory))


def _edit(message: bytes, number: int, change: Callable[[bytes], bytes | None]) -> bytes:
    edited = ((own, change(value) if own == number else value) for own, value in fields(message))
    return b"".join(_field(own, value) for own, value in edited if value is not None)


def fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Of a message that holds only integers, strings and other messages."""
    at = 0
    while at < len(message):
        key, at = _read_varint(message, at)
        if key & 7 not in (_VARINT, _BYTES):
            raise NotImplementedError(f"Field {key >> 3} of jaxlib's payload is new to this version of jax_hopper.")
        number, at = _read_varint(message, at)
        if key & 7 == _VARINT:
            yield key >> 3, number
        else:
            yield key >> 3, message[at : at + number]
            at += number


def _field(number: int, value: bytes | int) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3 | _VARINT) + _varint(value)
    return _varint(number << 3 | _BYTES) + _varint(len(value)) + value


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _read_varint(message: bytes, at: int) -> tuple[int, int]:
    if message[at] < 128:
        return message[at], at + 1
    rest, end = _read_varint(message, at + 1)
    return message[at] & 127 | rest << 7, end
