"""The public call for a user's own kernel."""

from typing import Any

import jax

from jax_hopper.toolchain import stack


def triton_call(*args: Any, kernel: Any, grid: Any, out_type: Any = None, **kwargs: Any) -> Any:
    """`jax_triton.triton_call`, with all of its arguments, but the kernel is built here and travels as a cubin.

    It takes Triton and Gluon kernels, autotuned and heuristic ones included. No `ptxas` on the machine is used, and the
    target is that of the devices for which each call is lowered. Give it a gradient with `jax.custom_vjp`.

    Raises:
        ToolchainError: If the GPU lacks a feature that the kernel uses, or has too little shared memory or too few
            threads or blocks for it, or if the driver or a package is of a version that does not work.
    """
    stack.check()
    from jax_hopper.toolchain import custom_call

    parameters = custom_call.innermost(kernel).params
    if kwargs.get("zeroed_outputs") is not None and not callable(kwargs["zeroed_outputs"]):
        kwargs["zeroed_outputs"] = tuple(kwargs["zeroed_outputs"])
    call = custom_call.Call.of(*args, kernel=kernel, grid=grid, out_type=out_type, **kwargs)
    arguments, declared = call.arguments(), len(call.params["out_shapes"])
    if flags := [parameters[path[0]].name for path, x in arguments.items() if isinstance(x, bool)]:
        raise TypeError(f"{flags[0]} is a bool, which jax-triton cannot pass. Make it a constexpr, or pass an int.")

    # A reference is read before the call, updated in place by it, and written back.
    bases = (getattr(x, "base", x) if hasattr(x, "block_shape") else x for x in arguments.values())
    references = {index: x for index, x in enumerate(bases) if isinstance(x, jax.Ref)}
    for index, reference in references.items():
        call.add_result(reference, updates=index)
    call.arrays = [x[...] if isinstance(x, jax.Ref) else x for x in call.arrays]

    # As under Triton's own launcher, so that the kernel's loads are as wide.
    hinted = {x.num for x in parameters if not (x.do_not_specialize or x.do_not_specialize_on_alignment)}
    multiples = tuple(path for path, x in arguments.items() if path[0] in hinted and type(x) is int and x % 16 == 0)

    results = call.run(custom_call.Extras(multiples_of_16=multiples))
    for reference, value in zip(references.values(), results[declared:], strict=True):
        reference[...] = value
    return call.result_tree.unflatten(results[:declared])
