"""Calls a kernel from JAX. jax-triton binds the arguments and emits its custom call; the compiling is ours.

Calls go through a primitive of our own, so nothing in jax-triton is patched and its other users see no change.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax_triton
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax_triton import TensorDescriptor, triton_lib

from jax_hopper.toolchain import compiler, payload
from jax_hopper.toolchain.errors import ToolchainError
from jax_hopper.toolchain.target import Target

__all__ = ["TensorDescriptor", "launch"]

_MAX_BLOCKS = 2**31 - 1


def launch(
    kernel: Any,
    target: Target,
    *,
    blocks: int,
    outputs: Mapping[str, jax.ShapeDtypeStruct],
    updates: Sequence[str] = (),
    warps: int = 4,
    **arguments: Any,
) -> dict[str, jax.Array]:
    """Runs `kernel` on a grid of one axis, the only one that may pass 65,535 blocks.

    `outputs` describes the kernel's last run-time parameters, and `updates` names arguments that it writes in place.
    Both come back by name. Pass sizes inside a tuple: jax-triton builds another cubin for a bare integer equal to 1.
    """
    if not 0 < blocks <= _MAX_BLOCKS:
        raise ToolchainError(f"Kernel {kernel.__name__} was given {blocks} blocks; CUDA takes 1 to {_MAX_BLOCKS}.")
    names = [parameter.name for parameter in kernel.params if not parameter.is_constexpr]
    inputs = names[: len(names) - len(outputs)]
    if names[len(inputs) :] != list(outputs):
        raise TypeError(f"Outputs {list(outputs)} must be the last run-time parameters, in order, of {names}.")

    def call() -> Any:
        return jax_triton.triton_call(
            kernel=kernel,
            out_type=tuple(outputs.values()),
            grid=blocks,
            name=kernel.__name__,
            num_warps=warps,
            compute_capability=target.capability,
            **arguments,
        )

    (equation,) = jax.make_jaxpr(call)().eqns
    leaves = [(name, leaf) for name in inputs for leaf in jax.tree.leaves(arguments[name])]
    updated = [[name for name, _ in leaves].index(name) for name in updates]
    params = {
        **equation.params,
        "out_shapes": (*outputs.values(), *(jax.ShapeDtypeStruct.like(leaves[index][1]) for index in updated)),
        "input_output_aliases": type(equation.params["input_output_aliases"])(
            {index: len(outputs) + order for order, index in enumerate(updated)}
        ),
    }
    results = _launch_p.bind(*(leaf for _, leaf in leaves if isinstance(leaf, jax.Array)), target=target, **params)
    return dict(zip((*outputs, *updates), results, strict=True))


class _Compiler:
    """Stands in for jax-triton's cache of a kernel's builds, which it asks before it compiles anything."""

    binary: compiler.Binary

    def __init__(self, target: Target) -> None:
        self.target = target

    def get(self, key: tuple[Any, ...]) -> tuple[Any, list[dict[str, Any]]]:
        kernel, signature, _, constants, _, options = key
        source = compiler.Source(kernel, dict(signature), dict(constants), dict(options))
        self.binary = compiler.build(source, self.target)
        return payload.describe(self.binary, self.target), self.binary.descriptors


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, target: Target, fn: Any, **params: Any) -> Any:
    kernel = copy.copy(fn)
    kernel._jT_kernel_cache = builds = _Compiler(target)
    results = triton_lib.triton_kernel_call_lowering(triton_lib.make_cuda_target, ctx, *operands, fn=kernel, **params)
    payload.attach(results[0].owner, builds.binary)
    return results


def _result_types(*_: Any, out_shapes: Sequence[Any], **__: Any) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(result.shape, result.dtype) for result in out_shapes]


_launch_p = Primitive("jax_hopper_launch")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(_result_types)
mlir.register_lowering(_launch_p, _lower, platform="cuda")
