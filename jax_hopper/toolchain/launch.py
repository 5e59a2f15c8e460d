"""Calls a kernel from JAX. jax-triton binds the arguments and emits its custom call; the compiling is ours.

Calls go through a primitive of our own, so nothing in jax-triton is patched and its other users see no change.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax_triton
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax_triton import TensorDescriptor, triton_lib

from jax_hopper.toolchain import compiler, payload, signature
from jax_hopper.toolchain.errors import ToolchainError
from jax_hopper.toolchain.target import Target

__all__ = ["TensorDescriptor", "launch"]

_MAX_BLOCKS = 2**31 - 1


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Unallocated:
    """The base of an output's descriptor. It is no operand, so the descriptor takes the next buffer: a result's."""

    dtype: Any


def launch(
    kernel: Any,
    target: Target,
    *,
    blocks: int,
    outputs: Mapping[str, Any],
    updates: Sequence[str] = (),
    warps: int = 4,
    stages: int = 1,
    cluster: int = 1,
    **arguments: Any,
) -> dict[str, jax.Array]:
    """Runs `kernel` on a grid of one axis, the only one that may pass 65,535 blocks.

    An argument is an array, a descriptor, a number, None, a `constexpr`, or a tuple of these, named or not. `outputs`
    gives the types of the kernel's last run-time parameters: pointers, then descriptors whose base is a type.
    `updates` names arguments whose first array the kernel writes in place. Both come back by name. With
    `cluster`, each of `blocks` becomes so many adjacent ones, which run together and reach each other's shared memory.
    """
    if not 0 < blocks <= _MAX_BLOCKS:
        raise ToolchainError(f"Kernel {kernel.__name__} was given {blocks} blocks; CUDA takes 1 to {_MAX_BLOCKS}.")
    described = {name: x for name, x in outputs.items() if isinstance(x, TensorDescriptor)}
    pointed = {name: x for name, x in outputs.items() if name not in described}
    arguments |= {name: dataclasses.replace(x, base=_Unallocated(x.base.dtype)) for name, x in described.items()}
    names = [parameter.name for parameter in kernel.params if not parameter.is_constexpr]
    passed = {name: signature.run_time_part(arguments[name]) for name in names if name not in pointed}
    # jaxlib hands out the buffers in order: operands, then results.
    if [name for name in names if passed.get(name, True)][-len(outputs) :] != [*pointed, *described]:
        raise TypeError(f"Outputs {[*pointed, *described]} must be the last run-time parameters, in order, of {names}.")

    def call() -> Any:
        return jax_triton.triton_call(
            kernel=kernel,
            out_type=tuple(pointed.values()),
            grid=blocks,
            name=kernel.__name__,
            num_warps=warps,
            num_stages=stages,
            compute_capability=target.capability,
            **(arguments | passed),
        )

    (equation,) = jax.make_jaxpr(call)().eqns
    owners, leaves = zip(*((name, leaf) for name in passed for leaf in jax.tree.leaves(passed[name])), strict=True)
    updated = [owners.index(name) for name in updates]
    types = (*pointed.values(), *(x.base for x in described.values()), *(leaves[index] for index in updated))
    aliases = {index: len(outputs) + order for order, index in enumerate(updated)}
    params = {
        **equation.params,
        "out_shapes": tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types),
        "input_output_aliases": type(equation.params["input_output_aliases"])(aliases),
        "cluster": cluster,
        "outlines": tuple((name, signature.outline(arguments[name])) for name in passed),
    }
    with jax.named_scope(kernel.__name__):
        results = _launch_p.bind(*(leaf for leaf in leaves if isinstance(leaf, jax.Array)), target=target, **params)
    return dict(zip((*pointed, *described, *updates), results, strict=True))


class _Compiler:
    """Stands in for jax-triton's cache of a kernel's builds, which it asks before it compiles anything."""

    binary: compiler.Binary

    def __init__(self, target: Target, outlines: Mapping[str, Any], cluster: int) -> None:
        self.target, self.outlines, self.cluster = target, outlines, cluster

    def get(self, key: tuple[Any, ...]) -> tuple[Any, list[dict[str, Any]]]:
        kernel, passed_kinds, _, parameters, _, options = key
        kinds = dict(passed_kinds)
        constants: dict[signature.Path, Any] = {(kernel.arg_names.index(name),): value for name, value in parameters}
        for name, outline in self.outlines.items():
            kinds[name] = signature.fill(outline, iter(kinds[name]))
            constants |= signature.constants(outline, (kernel.arg_names.index(name),))
        self.binary = compiler.build(compiler.Source(kernel, kinds, constants, dict(options)), self.target)
        return payload.describe(self.binary, self.target, self.cluster), self.binary.descriptors


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: Any, target: Target, fn: Any, outlines: Any, cluster: int, **params: Any
) -> Any:
    kernel = copy.copy(fn)
    kernel._jT_kernel_cache = builds = _Compiler(target, dict(outlines), cluster)
    results = triton_lib.triton_kernel_call_lowering(triton_lib.make_cuda_target, ctx, *operands, fn=kernel, **params)
    payload.attach(results[0].owner, builds.binary)
    return results


def _result_types(*_: Any, out_shapes: Sequence[Any], **__: Any) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(result.shape, result.dtype) for result in out_shapes]


_launch_p = Primitive("jax_hopper_launch")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(_result_types)
mlir.register_lowering(_launch_p, _lower, platform="cuda")
