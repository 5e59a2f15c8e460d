"""Puts a finished cubin into the payload of jax-triton's custom call, so that jaxlib assembles nothing."""

import hashlib
import zlib
from typing import Any

from jaxlib import gpu_triton
from jaxlib.mlir import ir

from jax_hopper.toolchain.compiler import Binary
from jax_hopper.toolchain.target import Target

# Field numbers in jaxlib's triton.proto, whose Python bindings have no setter for the module image.
_KERNEL_CALL, _KERNEL, _MODULE_IMAGE = 1, 1, 11
_OBJECT_FILE, _KERNEL_NAME, _SHARED_MEMORY = 1, 2, 3


def describe(binary: Binary, target: Target, cluster: int) -> Any:
    """jaxlib's record of a kernel. It tells loaded kernels apart by their PTX, so a digest takes that place."""
    digest = f"// cubin {hashlib.sha256(binary.cubin).hexdigest()}"
    blocks = cluster * binary.blocks_per_cluster
    return gpu_triton.TritonKernel(
        binary.name, binary.warps, blocks, binary.shared_memory, digest, "", target.capability
    )


def attach(custom_call: Any, binary: Binary) -> None:
    image = (
        _bytes_field(_OBJECT_FILE, binary.cubin)
        + _bytes_field(_KERNEL_NAME, binary.name.encode())
        + _varint(_SHARED_MEMORY << 3)
        + _varint(binary.shared_memory)
    )
    config = {item.name: item.attr for item in ir.DictAttr(custom_call.attributes["mhlo.backend_config"])}
    # Protobuf merges concatenated messages, so appending sets one nested field and keeps the rest.
    payload = zlib.decompress(ir.StringAttr(config["opaque"]).value_bytes)
    payload += _bytes_field(_KERNEL_CALL, _bytes_field(_KERNEL, _bytes_field(_MODULE_IMAGE, image)))
    config["opaque"] = ir.StringAttr.get(zlib.compress(payload))
    custom_call.attributes["mhlo.backend_config"] = ir.DictAttr.get(config)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _bytes_field(number: int, value: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(value)) + value
