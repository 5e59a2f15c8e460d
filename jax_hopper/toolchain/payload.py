"""Finishes the payload of jax-triton's custom call: its cubins, its scalars, and what autotuning must restore.

The payload is a message of jaxlib's triton.proto, whose Python bindings can neither edit one nor set a module image.
"""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxlib import gpu_triton
from jaxlib.mlir import ir

from jax_hopper.toolchain.compiler import Binary
from jax_hopper.toolchain.protobuf import edit, field, fields
from jax_hopper.toolchain.scalars import Scalar
from jax_hopper.toolchain.target import Target

_CALL, _AUTOTUNED_CALL = 1, 2  # Fields of the payload.
_CONFIG, _ALIAS, _CALL_OF_CONFIG = 2, 3, 1
_INPUT_BUFFER, _OUTPUT_BUFFER, _BUFFER_BYTES = 1, 2, 3
_KERNEL, _PARAMETER, _MODULE_IMAGE = 1, 5, 11
_U32, _U64 = 4, 6
_OBJECT_FILE, _KERNEL_NAME, _SHARED_MEMORY = 1, 2, 3


class Parameter(NamedTuple):
    """A scalar, and its place among the parameters of a launch."""

    place: int
    scalar: Scalar
    replaces: bool  # Whether jax-triton has put a parameter of its own there.


def kernel_record(binary: Binary, target: Target, cluster: int) -> Any:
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
        return b"" if binary is None else _with_scalars(call, scalars) + field(_KERNEL, _image(binary))

    def finished_config(message: bytes) -> bytes | None:
        edited = edit(message, _CALL_OF_CONFIG, finished)
        return edited if dict(fields(edited))[_CALL_OF_CONFIG] else None

    def finished_tuning(message: bytes) -> bytes:
        # jaxlib restores a buffer only if an alias joins it to one at the same address. jax-triton's never do, since
        # it counts results from zero, where jaxlib counts on from the operands.
        aliases = (
            field(_ALIAS, field(_INPUT_BUFFER, index) + field(_OUTPUT_BUFFER, index) + field(_BUFFER_BYTES, size))
            for index, size in restored.items()
        )
        return edit(edit(message, _ALIAS, lambda _: None), _CONFIG, finished_config) + b"".join(aliases)

    payload = edit(edit(payload, _CALL, finished), _AUTOTUNED_CALL, finished_tuning)
    config["opaque"] = ir.StringAttr.get(zlib.compress(payload))
    custom_call.attributes["mhlo.backend_config"] = ir.DictAttr.get(config)


def _with_scalars(call: bytes, scalars: Sequence[Parameter]) -> bytes:
    parameters = [value for number, value in fields(call) if number == _PARAMETER]
    for place, scalar, replaces in scalars:
        # jaxlib has no narrower types, but the driver takes only as many of the low bytes as the kernel declares.
        bits = field(_U64 if len(scalar.bits) == 8 else _U32, int.from_bytes(scalar.bits, "little"))
        parameters[place : place + replaces] = [bits]
    return edit(call, _PARAMETER, lambda _: None) + b"".join(field(_PARAMETER, value) for value in parameters)


def _image(binary: Binary) -> bytes:
    image = field(_OBJECT_FILE, binary.cubin) + field(_KERNEL_NAME, binary.name.encode())
    return field(_MODULE_IMAGE, image + field(_SHARED_MEMORY, binary.shared_memory))
