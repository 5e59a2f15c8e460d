"""Puts finished cubins into the payload of jax-triton's custom call, so that jaxlib assembles nothing.

The payload is a message of jaxlib's triton.proto, whose Python bindings have no setter for a kernel's module image.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxlib import gpu_triton
from jaxlib.mlir import ir

from jax_hopper.toolchain.compiler import Binary
from jax_hopper.toolchain.target import Target

_CALL, _AUTOTUNED_CALL = 1, 2  # Fields of the payload.
_CONFIG, _CALL_OF_CONFIG = 2, 1
_KERNEL, _MODULE_IMAGE = 1, 11
_OBJECT_FILE, _KERNEL_NAME, _SHARED_MEMORY = 1, 2, 3
_VARINT, _BYTES = 0, 2


def describe(binary: Binary, target: Target, cluster: int) -> Any:
    """jaxlib's record of a kernel. It tells loaded kernels apart by their PTX, so a digest takes that place."""
    digest = f"// cubin {hashlib.sha256(binary.cubin).hexdigest()}"
    sizes = binary.warps, cluster * binary.blocks_per_cluster, binary.shared_memory
    scratch = (binary.scratch, binary.scratch_alignment) if binary.scratch else ()
    return gpu_triton.TritonKernel(binary.name, *sizes, digest, "", target.capability, *scratch)


def attach(custom_call: Any, binaries: Sequence[Binary | None]) -> None:
    """There is a binary for each config of an autotuned kernel, in order. None drops its config."""
    config = {item.name: item.attr for item in ir.DictAttr(custom_call.attributes["mhlo.backend_config"])}
    payload, remaining = zlib.decompress(ir.StringAttr(config["opaque"]).value_bytes), iter(binaries)

    def with_image(message: bytes, call_field: int) -> bytes | None:
        # Protobuf merges concatenated messages, so appending sets one nested field and keeps the rest.
        binary = next(remaining)
        return None if binary is None else message + _field(call_field, _field(_KERNEL, _image(binary)))

    if len(binaries) == 1:
        payload = with_image(payload, _CALL) or b""
    else:
        payload = _edit(payload, _AUTOTUNED_CALL, lambda x: _edit(x, _CONFIG, lambda y: with_image(y, _CALL_OF_CONFIG)))
    config["opaque"] = ir.StringAttr.get(zlib.compress(payload))
    custom_call.attributes["mhlo.backend_config"] = ir.DictAttr.get(config)


def _image(binary: Binary) -> bytes:
    fields = _field(_OBJECT_FILE, binary.cubin) + _field(_KERNEL_NAME, binary.name.encode())
    return _field(_MODULE_IMAGE, fields + _varint(_SHARED_MEMORY << 3 | _VARINT) + _varint(binary.shared_memory))


def _edit(message: bytes, number: int, change: Callable[[bytes], bytes | None]) -> bytes:
    edited = ((own, change(value) if own == number else value) for own, value in fields(message))
    return b"".join(_field(own, value) for own, value in edited if value is not None)


def fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Of a message that holds only strings and other messages."""
    at = 0
    while at < len(message):
        key, at = _read_varint(message, at)
        if key & 7 != _BYTES:
            raise NotImplementedError(f"Field {key >> 3} of jaxlib's payload is new to this version of jax_hopper.")
        length, at = _read_varint(message, at)
        yield key >> 3, message[at : at + length]
        at += length


def _field(number: int, value: bytes) -> bytes:
    return _varint(number << 3 | _BYTES) + _varint(len(value)) + value


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _read_varint(message: bytes, at: int) -> tuple[int, int]:
    if message[at] < 128:
        return message[at], at + 1
    rest, end = _read_varint(message, at + 1)
    return message[at] & 127 | rest << 7, end
