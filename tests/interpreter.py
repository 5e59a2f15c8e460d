"""Runs the portable kernels on a CPU, through Triton's interpreter, behind the public call.

Only the launch is exchanged: the host code, the masks' summaries and the kernels' source are those that a GPU gets.
"""

import dataclasses
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from jax_hopper.ops import dispatch
from jax_hopper.ops.transforms.platform import Platform
from jax_hopper.toolchain import launch, target

_one_at_a_time = threading.Lock()
_NARROW = {tl.bfloat16: jnp.bfloat16, tl.float8e4nv: jnp.float8_e4m3fn, tl.float8e5: jnp.float8_e5m2}


def install():
    launch.launch = _launch
    run = dispatch.run

    def as_if_on_gpu(op, request, spec, platform, inputs):
        is_kernel = request.implementation in ("portable", "triton")
        return run(op, request, spec, Platform("cuda", None) if is_kernel else platform, inputs)

    dispatch.run = as_if_on_gpu
    # So few multiprocessors that small cases both do and do not split their sums.
    target.resolve = lambda devices=None: target.Target(89, multiprocessors=4)
    _teach_bfloat16()
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(
        builder.options, sanitize_overflow=False, allowed_dot_input_precisions=("tf32", "tf32x3", "bf16x3")
    )
    # It takes a comparison's result for the type of its operands, and so would splat a flag as an integer.
    type(builder).create_splat = lambda _, kind, x: interpreter.TensorHandle(
        np.full(kind.shape, x.data[0]), x.dtype.scalar
    )
    _speed_up()


def _speed_up():
    # The interpreter patches the language anew in every call of a helper, which takes most of its time.
    interpreter._patch_lang(_launch)
    interpreter._patch_lang(tl.standard.cdiv.fn)
    interpreter._patch_lang = lambda _: None
    # It also builds a table of dtypes for each one that it looks up.
    look_up, known = interpreter._get_np_dtype, functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: (known if type(kind) is tl.dtype else look_up)(kind)


def _teach_bfloat16():
    """The interpreter truncates to bfloat16 where a GPU rounds, and multiplies its bits as integers."""
    builder = interpreter.InterpreterBuilder
    cast = builder.cast_impl

    def widened(handle):
        if handle.dtype.scalar not in _NARROW:
            return handle
        return interpreter.TensorHandle(handle.data.view(_NARROW[handle.dtype.scalar]).astype(np.float32), tl.float32)

    def cast_impl(self, source, to):
        source = widened(source)
        if to.scalar == tl.bfloat16:
            return interpreter.TensorHandle(source.data.astype(jnp.bfloat16).view(np.uint16), tl.bfloat16)
        if to.scalar.is_fp8():
            return interpreter.TensorHandle(source.data.astype(_NARROW[to.scalar]).view(np.uint8), to.scalar)
        return cast(self, source, to)

    def create_dot(self, left, right, sums, *_):
        # In float64, so that a product and its transpose agree to the bit, as they do on tensor cores.
        product = widened(left).data.astype(np.float64) @ widened(right).data.astype(np.float64)
        return interpreter.TensorHandle((product + sums.data).astype(np.float32), tl.float32)

    builder.cast_impl = cast_impl
    builder.create_fp_to_fp = lambda self, source, to, rounding: cast_impl(self, source, to)
    builder.create_dot = create_dot


def _as_triton(leaf):
    if isinstance(leaf, np.ndarray):
        names = {"bool": "int1", "float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}
        kind = getattr(tl, names.get(leaf.dtype.name, leaf.dtype.name))
        pointer = tl.pointer_type(kind)
        return tl.tensor(interpreter.TensorHandle(np.array([leaf.ctypes.data], np.uint64), pointer), pointer)
    if isinstance(leaf, float):
        return tl.tensor(interpreter.TensorHandle(np.array([leaf], np.float32), tl.float32), tl.float32)
    return leaf if isinstance(leaf, tl.constexpr) else interpreter._implicit_cvt(leaf)


def _launch(kernel, _, *, ctas, outputs, updates=(), warps=4, stages=1, **arguments):
    constants = {name: arguments.pop(name) for name in list(arguments) if name.isupper()}
    leaves, tree = jax.tree.flatten(arguments)
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    types = {**outputs, **{name: jax.ShapeDtypeStruct.like(arguments[name]) for name in updates}}

    def run(*values):
        values = iter(values)
        given = tree.unflatten([np.array(next(values), order="C") if isinstance(x, jax.Array) else x for x in leaves])
        # Poisoned, so that an element which the kernel leaves unwritten shows.
        for name, like in outputs.items():
            given[name] = np.full(like.shape, np.nan if jnp.issubdtype(like.dtype, jnp.floating) else -1, like.dtype)
        body = functools.partial(kernel.rewrite(), **jax.tree.map(_as_triton, given), **constants)
        with _one_at_a_time, np.errstate(all="ignore"):
            interpreter.interpreter_builder.set_grid_dim(ctas, 1, 1)
            for cta in range(ctas):
                interpreter.interpreter_builder.set_grid_idx(cta, 0, 0)
                body()
        return {name: given[name] for name in types}

    return jax.pure_callback(run, types, *arrays)
