"""Checks, then times, float8 attention beside cuDNN's, and quantised caches beside bfloat16 ones."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import jax_hopper
from benchmarks import autotune, looping, timing
from benchmarks.attention_workloads import TOKENS
from benchmarks.overrides import CompilePool
from benchmarks.record import OURS, Row

WIDE, BY_TOKEN, CUDNN = "bfloat16", "Scales for each token", ("cuDNN", "cuDNN, heads first")
CACHES = {"int8": jnp.int8, "float8": jnp.float8_e4m3fn}
# Rounding the operands and the weights to float8 gives about 0.055, and cuDNN's output is float8 too.
_MAX_DIFFERENCE = 0.08
_STEPS, _PAGE_SIZE = 8, 64
_OUTPUT_UNIT = 2.0**-6

# A function that turns the bfloat16 operands into a program's arguments, and the program. Only that is timed.
type Form = tuple[Callable[..., Any], Callable[..., jax.Array]]


def _normals(*shapes: tuple[int, ...]) -> list[jax.Array]:
    """Drawn in bfloat16 they would have so few values that their rounding errors had a mean."""
    return [jax.random.normal(jax.random.key(at), shape).astype(jnp.bfloat16) for at, shape in enumerate(shapes)]


def _by_token(dtype: Any, x: jax.Array) -> jax_hopper.Quantized:
    return jax_hopper.quantize(x.astype(jnp.float32), x.shape[-1:], dtype)


@dataclasses.dataclass(frozen=True)
class Float8:
    size: int
    is_causal: bool
    length: int
    tokens: int = TOKENS
    peers: tuple[str, ...] = CUDNN
    implementation: str | None = "triton"

    @property
    def kind(self) -> str:
        return f"D={self.size}{' causal' * self.is_causal}"

    @property
    def name(self) -> str:
        return f"{self.kind} T={self.length}"

    @property
    def flops(self) -> float:
        return 4 * self.tokens * self.length * 2048 / (1 + self.is_causal)

    def operands(self) -> list[jax.Array]:
        return _normals(*[(self.tokens // self.length, self.length, 2048 // self.size, self.size)] * 3)

    def forms(self) -> dict[str, Form]:
        ours = functools.partial(jax_hopper.attention, is_causal=self.is_causal, implementation=self.implementation)

        def by_tensor(*operands: jax.Array) -> list[jax_hopper.Quantized]:
            return [jax_hopper.quantize(x, x.shape) for x in operands]

        def heads_first(*operands: jax.Array) -> list[jax_hopper.Quantized]:
            return by_tensor(*(x.swapaxes(1, 2) for x in operands))

        layouts = zip(self.peers, (by_tensor, heads_first), ("BTNH", "BNTH"), strict=False)
        return {
            WIDE: (lambda *operands: operands, ours),
            OURS: (by_tensor, ours),
            BY_TOKEN: (lambda *operands: [_by_token(jnp.float8_e4m3fn, x) for x in operands], ours),
            **{name: (prepare, functools.partial(self._cudnn, layout)) for name, prepare, layout in layouts},
        }

    def _cudnn(self, layout: str, *operands: jax_hopper.Quantized) -> jax.Array:
        """Its output is float8, and stays in its layout and in units of `_OUTPUT_UNIT`."""
        scales = {f"descale_{name}": x.scales for name, x in zip("qkv", operands, strict=True)}
        scales |= {"scale_s": 256, "descale_s": 1 / 256, "scale_o": 1 / _OUTPUT_UNIT}
        params: Any = {name: jnp.full((1,) * 4, scales.get(name, 1), jnp.float32) for name in cudnn.fp8_params_keys}
        mask = cudnn.MaskType.CAUSAL if self.is_causal else cudnn.MaskType.NO_MASK
        options: Any = {"scale": self.size**-0.5, "mask_type": mask, "qkv_layout": layout, "use_fp8": True}
        return cudnn.dot_product_attention(*(x.values for x in operands), fp8_params=params, **options)[0]


@dataclasses.dataclass(frozen=True)
class Cache:
    batch: int
    length: int
    queries: int
    implementation: str | None = "triton"

    @property
    def name(self) -> str:
        return f"Cache: B={self.batch} S={self.length} T={self.queries}"

    def operands(self) -> list[jax.Array]:
        pages = self.batch * self.length // _PAGE_SIZE
        table = jax.random.permutation(jax.random.key(0), pages).reshape(self.batch, -1)
        arrays = _normals((self.batch, self.queries, 32, 128), *[(pages, _PAGE_SIZE, 8, 128)] * 2)
        return [*arrays, table, jnp.full(self.batch, self.length)]

    def forms(self) -> dict[str, Form]:
        def stored(dtype: Any, query: jax.Array, key: jax.Array, value: jax.Array, *others: jax.Array) -> Any:
            return query, _by_token(dtype, key), _by_token(dtype, value), *others

        ours = functools.partial(jax_hopper.paged_attention, implementation=self.implementation)
        narrow = {name: (functools.partial(stored, dtype), ours) for name, dtype in CACHES.items()}
        return {WIDE: (lambda *operands: operands, ours), **narrow}


FLOAT8_WORKLOADS = [Float8(D, causal, T) for D in (128, 256) for causal in (False, True) for T in (1024, 4096, 16384)]
CACHE_WORKLOADS = [Cache(16, 32768, 1), Cache(128, 2048, 1), Cache(4, 8192, 512)]
WORKLOADS: list[Float8 | Cache] = [*FLOAT8_WORKLOADS, *CACHE_WORKLOADS]


def _compile(workload: Float8 | Cache, form: Form) -> tuple[Any, Any]:
    draw = jax.jit(lambda: form[0](*workload.operands()))
    return draw.lower().compile(), jax.jit(looping.repeated(form[1], _STEPS)).lower(*jax.eval_shape(draw)).compile()


def _output(name: str, call: Callable[[], jax.Array]) -> jax.Array:
    output = call().astype(jnp.float32) * (_OUTPUT_UNIT if name in CUDNN else 1)
    return output.swapaxes(1, 2) if name == CUDNN[1] else output


def _measure(workload: Float8 | Cache, compiled: dict[str, Any]) -> Row:
    calls = {name: functools.partial(program, *draw()) for name, (draw, program) in compiled.items()}
    want = calls[WIDE]()
    errors = {name: float(autotune.relative_error(_output(name, x), want)) for name, x in calls.items() if name != WIDE}
    if wrong := {name: x for name, x in errors.items() if name not in CUDNN and not x < _MAX_DIFFERENCE}:
        raise RuntimeError(f"{workload.name}: wrong results. They differ from those in bfloat16 by {wrong}.")
    seconds = {name: x / _STEPS for name, x in timing.median_seconds(calls).items()}
    return {"workload": workload.name, "seconds": seconds, "relative_errors": errors}


def measure(workloads: Sequence[Float8 | Cache]) -> Iterator[Row]:
    # All compiling ends before any timing, since XLA tunes its kernels on the GPU.
    with CompilePool() as pool:
        futures = [{name: pool.submit(_compile, x, form) for name, form in x.forms().items()} for x in workloads]
    for workload, own in zip(workloads, futures, strict=True):
        yield _measure(workload, {name: future.result() for name, future in own.items()})
