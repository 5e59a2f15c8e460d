"""Runs each op's best kernel forward and backward, against float32 XLA."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_hopper.ops.attention.api import attention
from jax_hopper.ops.matmul.api import matmul
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.target import Target

_CALLS: dict[str, tuple[Callable[..., jax.Array], list[tuple[int, ...]]]] = {
    "attention": (functools.partial(attention, is_causal=True), [(2, 384, 4, 128)] * 3),
    "matmul": (matmul, [(384, 256), (256, 512)]),
}


def run(gpu: Target) -> Iterator[dict[str, str]]:
    kernel = "hopper" if gpu.has(Feature.WGMMA) else "portable"
    rng = np.random.default_rng(0)
    for op, (function, shapes) in _CALLS.items():
        arrays = [rng.standard_normal(shape, np.float32).astype(jnp.bfloat16) for shape in shapes]
        got = _with_gradients(functools.partial(function, implementation=kernel), arrays)
        exact = functools.partial(function, implementation="xla", precision="highest")
        want = _with_gradients(exact, [x.astype(np.float32) for x in arrays])
        errors = [np.linalg.norm(x.astype(np.float32) - y) / np.linalg.norm(y) for x, y in zip(got, want, strict=True)]
        yield {"op": op, "kernel": kernel, "passes": "forward and backward", "error": f"{np.max(errors):.1e}"}


def _with_gradients(function: Callable[..., jax.Array], arrays: list[Any]) -> Any:
    def results(*arrays: jax.Array) -> list[jax.Array]:
        output, pullback = jax.vjp(function, *arrays)
        return [output, *pullback(output)]

    return jax.device_get(jax.jit(results, compiler_options={"xla_gpu_autotune_level": 0})(*arrays))
