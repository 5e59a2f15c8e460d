"""Calls one of our own kernels, whose arguments may be richer than jax-triton can pass."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax_triton import TensorDescriptor

from jax_hopper.toolchain import custom_call, signature
from jax_hopper.toolchain.target import Target

__all__ = ["TensorDescriptor", "launch"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Unallocated:
    """The base of an output's descriptor. It is no operand, so the descriptor takes the next buffer: a result's."""

    dtype: Any


def launch(
    kernel: Any,
    target: Target,
    *,
    ctas: int,
    outputs: Mapping[str, Any],
    updates: Sequence[str] = (),
    warps: int = 4,
    stages: int = 1,
    cluster: int = 1,
    is_self_tested: bool = False,
    **arguments: Any,
) -> dict[str, jax.Array]:
    """Runs `kernel` on a grid of one axis, the only one that may pass 65,535 CTAs.

    An argument is an array, a descriptor, a number, None, a `constexpr`, or a tuple of these, named or not. `outputs`
    gives the types of the kernel's last run-time parameters: pointers, then descriptors whose base is a type.
    `updates` names arguments whose first array or descriptor the kernel writes in place. Both come back by name.
    With `cluster`, each of `ctas` becomes so many, which run together and reach each other's shared memory.
    `is_self_tested` is as in `compiler.Source`.
    """
    described = {name: x for name, x in outputs.items() if isinstance(x, TensorDescriptor)}
    pointed = {name: x for name, x in outputs.items() if name not in described}
    arguments |= {name: dataclasses.replace(x, base=_Unallocated(x.base.dtype)) for name, x in described.items()}
    names = [parameter.name for parameter in kernel.params if not parameter.is_constexpr]
    passed = {name: signature.run_time_part(arguments[name]) for name in names if name not in pointed}
    # jaxlib hands out the buffers in order: operands, then results.
    if outputs and [name for name in names if passed.get(name, True)][-len(outputs) :] != [*pointed, *described]:
        raise TypeError(f"Outputs {[*pointed, *described]} must be the last run-time parameters, in order, of {names}.")

    call = custom_call.Call.of(
        kernel=kernel,
        out_type=tuple(pointed.values()),
        grid=ctas,
        name=kernel.__name__,
        num_warps=warps,
        num_stages=stages,
        **(arguments | passed),
    )
    for output in described.values():
        call.add_result(output.base)
    owners = [kernel.arg_names[path[0]] for path in call.arguments()]
    for name in updates:
        first = passed[name][0]
        call.add_result(first.base if isinstance(first, TensorDescriptor) else first, updates=owners.index(name))
    outlines = tuple((name, signature.outline(arguments[name])) for name in passed)
    extras = custom_call.Extras(target, outlines, cluster=cluster, is_self_tested=is_self_tested, is_fixed=True)
    with jax.named_scope(kernel.__name__):
        results = call.run(extras)
    return dict(zip((*pointed, *described, *updates), results, strict=True))
