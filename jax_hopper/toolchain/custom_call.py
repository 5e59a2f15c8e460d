"""The primitive behind every kernel. jax-triton binds the arguments and emits its custom call; the compiling is ours.

Nothing in jax-triton is patched, so its other users see no change. This is the one place that knows its insides.
"""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax_triton
import numpy as np
import triton
from jax._src import dispatch, ffi
from jax.extend.core import Literal, Primitive
from jax.interpreters import ad, batching, mlir
from jax_triton import triton_lib
from jaxlib.mlir.dialects import stablehlo

from jax_hopper.toolchain import alignment, assembler, compiler, limits, payload, scalars, signature
from jax_hopper.toolchain import target as targets
from jax_hopper.toolchain.errors import ToolchainError

_WRAPPERS = (triton.runtime.Autotuner, triton.runtime.Heuristics)


@dataclasses.dataclass(frozen=True)
class Extras:
    """What jax-triton has no argument for."""

    target: targets.Target | None = None  # By default, that of the devices for which the call is lowered.
    outlines: tuple[tuple[str, Any], ...] = ()
    multiples_of_16: tuple[signature.Path, ...] = ()
    cluster: int = 1
    is_self_tested: bool = False
    is_fixed: bool = False


@dataclasses.dataclass
class Call:
    """The arrays and the parameters that jax-triton makes of a call."""

    arrays: list[Any]
    params: dict[str, Any]
    result_tree: Any

    @classmethod
    def of(cls, *args: Any, kernel: Any, **kwargs: Any) -> "Call":
        names = itertools.chain(innermost(kernel).arg_names, itertools.repeat(None))
        run_time = {parameter.name for parameter in innermost(kernel).params if not parameter.is_constexpr}
        args = tuple(_static(x) if name in run_time else x for x, name in zip(args, names, strict=False))
        kwargs = {name: _static(x) if name in run_time else x for name, x in kwargs.items()} | {"kernel": kernel}
        traced, results = jax.make_jaxpr(lambda: jax_triton.triton_call(*args, **kwargs), return_shape=True)()
        (equation,), values = traced.eqns, dict(zip(traced.constvars, traced.consts, strict=True))
        arrays = [x.val if isinstance(x, Literal) else values[x] for x in equation.invars]
        return cls(arrays, dict(equation.params), jax.tree.structure(results))

    def arguments(self) -> dict[signature.Path, Any]:
        """Each array, descriptor and number that is passed, by its place among all of the kernel's parameters."""
        return {path: x for path, x in self._leaves().items() if not isinstance(x, triton_lib._OutputPlaceholder)}

    def _leaves(self) -> dict[signature.Path, Any]:
        places = [parameter.num for parameter in innermost(self.params["fn"]).params if not parameter.is_constexpr]
        kinds = (triton_lib._StaticArg, triton_lib._OutputPlaceholder, jax_triton.TensorDescriptor)
        tree = self.params["in_tree"].unflatten(self.arrays)
        return {
            (places[path[0].idx], *(key.idx for key in path[1:])): x.value if isinstance(x, kinds[0]) else x
            for path, x in jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, kinds))
        }

    def _scalars(self) -> Iterator[tuple[signature.Path, payload.Parameter]]:
        """The numbers that are passed at run time."""
        kernel, place = innermost(self.params["fn"]), 0
        for path, x in self._leaves().items():
            if isinstance(x, int | float):
                is_left_out = x == 1 and len(path) == 1  # By jax-triton.
                if is_left_out and scalars.is_constant(x, kernel.params[path[0]]):
                    continue
                yield path, payload.Parameter(place, scalars.typed(x, kernel.params[path[0]]), not is_left_out)
            elif isinstance(x, jax_triton.TensorDescriptor):
                limits.check_descriptor(kernel.__name__, x.shape)
                place += 2 * len(x.shape)  # Its shape and its strides follow it.
            place += 1

    def add_result(self, like: Any, updates: int | None = None) -> None:
        """One that has no parameter of its own. `updates` is the index, among `arguments`, of the array it replaces."""
        aliases = self.params["input_output_aliases"]
        if updates is not None:
            self.params["input_output_aliases"] = type(aliases)({**aliases, updates: len(self.params["out_shapes"])})
        self.params["out_shapes"] += (jax.ShapeDtypeStruct(like.shape, like.dtype),)

    def run(self, extras: Extras) -> Sequence[jax.Array]:
        return _call_p.bind(*self.arrays, extras=extras, numbers=tuple(self._scalars()), **self.params)


def _static(argument: Any) -> Any:
    """Wraps numbers as jax-triton would, but before it asks JAX for their types, which fails past 32 bits."""

    def wrapped(x: Any) -> Any:
        x = x.item() if isinstance(x, np.generic) else x
        return triton_lib._StaticArg(x) if isinstance(x, int | float) else x

    return jax.tree.map(wrapped, argument)


def innermost(kernel: Any) -> Any:
    for wrapper in _WRAPPERS:
        kernel = kernel.fn if isinstance(kernel, wrapper) else kernel
    if not isinstance(kernel, triton.JITFunction):
        raise TypeError(
            "kernel must be a triton.jit or gluon.jit function, inside at most triton.heuristics and then "
            f"triton.autotune, got {type(kernel).__name__}."
        )
    return kernel


class _Builds:
    """Stands in for jax-triton's cache of a kernel's builds, which it asks before it compiles anything."""

    def __init__(self, target: targets.Target, extras: Extras, scalar_kinds: Mapping[signature.Path, str]) -> None:
        self.target, self.extras, self.scalar_kinds = target, extras, scalar_kinds
        self.binaries: list[compiler.Binary] = []
        self.grid: Sequence[int] = ()  # Of the config that is asked for next.

    def get(self, key: tuple[Any, ...]) -> tuple[Any, list[dict[str, Any]]]:
        kernel, passed_kinds, _, parameters, _, options = key
        if unknown := [name for name, _ in parameters if name not in kernel.arg_names]:
            raise TypeError(f"Kernel {kernel.__name__} has no parameter {unknown[0]}. It has {kernel.arg_names}.")
        limits.check_grid(kernel.__name__, self.grid, self.extras.cluster * dict(options)["num_ctas"])
        kinds = dict(passed_kinds)
        if missing := [name for name in kernel.arg_names if name not in kinds]:
            raise TypeError(f"Kernel {kernel.__name__} was given no value for {missing[0]}.")
        paths: dict[str, signature.Path] = {name: (kernel.arg_names.index(name),) for name in kinds}
        kinds = {name: signature.replace(kind, paths[name], self.scalar_kinds) for name, kind in kinds.items()}
        constants = {paths[name]: value for name, value in parameters if paths[name] not in self.scalar_kinds}
        for name, outline in self.extras.outlines:
            kinds[name] = signature.fill(outline, iter(kinds[name]))
            constants |= signature.constants(outline, paths[name])
        hints = self.extras.multiples_of_16, self.extras.is_self_tested, self.extras.is_fixed
        binary = compiler.build(compiler.Source(kernel, kinds, constants, dict(options), *hints), self.target)
        self.binaries.append(binary)
        return payload.kernel_record(binary, self.target, self.extras.cluster), binary.descriptors

    def those_that_fit(self) -> list[compiler.Binary | None]:
        """As Triton's own autotuner does, passes over a config that needs too much while another is left."""
        kept: list[compiler.Binary | None] = []
        for binary in self.binaries:
            try:
                limits.check_memory(binary.name, binary.shared_memory, binary.tensor_memory, self.target)
                kept.append(binary)
            except ToolchainError:
                kept.append(None)
                if len(kept) == len(self.binaries) and not any(kept):
                    raise
        return kept


def _with_builds(kernel: Any, builds: _Builds) -> Any:
    """A copy, since jax-triton writes to both a kernel and its autotuner."""
    kernel = copy.copy(kernel)
    if isinstance(kernel, _WRAPPERS):
        kernel.fn = _with_builds(kernel.fn, builds)
    else:
        kernel._jT_kernel_cache = builds
    return kernel


def _lower(
    ctx: mlir.LoweringRuleContext, *arrays: Any, extras: Extras, numbers: Any, fn: Any, grid: Any, **params: Any
) -> Any:
    devices = getattr(ctx.module_context.axis_context, "device_assignment", None)
    target = extras.target or targets.resolve(devices, params["compute_capability"])
    assembler.check(target)
    alignment.install()
    builds = _Builds(target, extras, {path: x.scalar.kind for path, x in numbers})

    def noted_grid(constants: Any) -> Any:
        builds.grid = triton_lib.normalize_grid(grid, constants)
        return builds.grid

    results = triton_lib.triton_kernel_call_lowering(
        lambda *_: compiler.gpu(target), ctx, *arrays, fn=_with_builds(fn, builds), grid=noted_grid, **params
    )
    # A call with no results is known only as the last operation so far.
    operation = results[0].owner if results else mlir.ir.InsertionPoint.current.block.operations[-1]
    # Every result, and not only those updated in place: jaxlib 0.11 tunes before the program starts, when a result's
    # buffer may still hold a donated argument.
    restored = {len(arrays) + i: x.size * x.dtype.itemsize for i, x in enumerate(params["out_shapes"]) if x.size}
    payload.attach(operation, builds.those_that_fit(), [x for _, x in numbers], restored)
    return _behind_barriers(operation, ctx.module_context.lowering_parameters.for_export)


def _behind_barriers(operation: Any, is_exported: bool) -> list[Any]:
    """The results of a custom call that XLA can fuse only with slices that it reads, and if exported with none.

    XLA would otherwise write a result over an operand that is still being read, update a slice of an array that others
    need, or run the kernel again for a second result. A barrier copies nothing where there is no slice or update.
    """
    updated = [stablehlo.OutputOperandAlias(x).operand_index for x in operation.attributes["output_operand_aliases"]]
    with mlir.ir.InsertionPoint(operation):
        # An exported program may be compiled where `alignment` is not installed.
        for index in range(len(operation.operands)) if is_exported else updated:
            operation.operands[index] = stablehlo.optimization_barrier([operation.operands[index]])
    return [stablehlo.optimization_barrier([result]) for result in operation.results]


def _refuse_platform(ctx: mlir.LoweringRuleContext, *_: Any, fn: Any, **__: Any) -> Any:
    platform = (ctx.platforms or ctx.module_context.platforms)[0]
    raise ToolchainError(
        f"Kernel {innermost(fn).__name__} needs an NVIDIA GPU, and this call is for {platform}.",
        "Run python -m jax_hopper doctor to learn why JAX uses none.",
    )


def _result_types(*arrays: Any, out_shapes: Sequence[Any], has_side_effect: bool, **_: Any) -> Any:
    # Inside `shard_map`, a result varies wherever an operand does.
    varying = jax.sharding.ManualAxisType(varying=frozenset().union(*(x.manual_axis_type.varying for x in arrays)))
    whole = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    results = [jax.core.ShapedArray(x.shape, x.dtype, sharding=whole, manual_axis_type=varying) for x in out_shapes]
    return results, {ffi._FfiEffect} if has_side_effect else set()


_call_p = Primitive("jax_hopper_triton_call")
_call_p.multiple_results = True
_call_p.def_impl(functools.partial(dispatch.apply_primitive, _call_p))
_call_p.def_effectful_abstract_eval(_result_types)
dispatch.prim_requires_devices_during_lowering.add(_call_p)
ad.primitive_jvps[_call_p] = triton_lib.triton_kernel_call_raise_on_jvp
batching.primitive_batchers[_call_p] = triton_lib.triton_kernel_call_raise_on_vmap
mlir.register_lowering(_call_p, _refuse_platform)
mlir.register_lowering(_call_p, _lower, platform="cuda")
