"""The matrix products to time, each with the programs that compute it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_hopper
from benchmarks import looping, pallas_ragged
from benchmarks.record import OURS

XLA, CUBLAS, PALLAS, DENSE = "XLA", "XLA, cuBLASLt only", "ragged_dot_mgpu", "Dense"
# It accumulates in about 14 bits, so it is shown but is not a baseline. Records store this name.
FAST_ACCUMULATION = "cuBLASLt, quick sums"
# These leave every product to cuBLASLt, whose fused epilogues and float8 XLA otherwise passes over.
COMPILER_OPTIONS = {name: {"xla_gpu_enable_triton_gemm": False} for name in (CUBLAS, FAST_ACCUMULATION)}

TOKENS = 8192
LLAMA = {"QKV": (4096, 6144), "output": (4096, 4096), "up": (4096, 14336), "down": (14336, 4096)}
_SHAPES = {"8192³": (8192, 8192, 8192), **{f"Llama {name}": (TOKENS, *sizes) for name, sizes in LLAMA.items()}}


@dataclasses.dataclass(frozen=True)
class Workload:
    kind: str  # Its row in the summary.
    shape: str
    flops: float
    types: tuple[Any, ...]
    programs: dict[str, Callable[..., Any]]
    # Of the arguments and a program's result: pairs of a part of that result and its float32 value.
    check: Callable[..., list[tuple[jax.Array, jax.Array]]]
    sizes: Any = None  # Passed as the last argument, if there are groups.
    candidates: tuple[pallas_ragged.Candidates, ...] = ()  # For each result, of the baseline `PALLAS`.
    forward_only: bool = False  # It is the forward pass of the workload of the same name.
    calls: int = 1  # The products in one timed program, all of which `flops` counts.

    @property
    def name(self) -> str:
        return f"{self.kind}: {self.shape}"

    @property
    def row_key(self) -> dict[str, str]:
        """What tells its row in a record from the others."""
        return {"workload": self.name} | ({"pass": "forward"} if self.forward_only else {})

    def arguments(self) -> list[Any]:
        keys = jax.random.split(jax.random.key(0), len(self.types))
        drawn = [jax.random.normal(key, x.shape).astype(x.dtype) for key, x in zip(keys, self.types, strict=True)]
        return drawn if self.sizes is None else [*drawn, jnp.asarray(self.sizes)]


def _types(*shapes: tuple[int, ...], dtype: Any = jnp.bfloat16) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)


def _ours(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return functools.partial(function, implementation="triton", **options)


def _in_float32(function: Callable[..., Any], *arrays: jax.Array) -> Any:
    with jax.default_matmul_precision("highest"):
        return function(*(x.astype(jnp.float32) for x in arrays))


def _against(function: Callable[..., Any]) -> Callable[..., Any]:
    def pairs(arguments: list[Any], result: Any) -> list[Any]:
        return list(zip(jax.tree.leaves(result), jax.tree.leaves(_in_float32(function, *arguments)), strict=True))

    return pairs


def _with_gradients(function: Callable[..., Any], a: Any, b: Any, cotangent: Any, *rest: Any) -> tuple[Any, ...]:
    output, pullback = jax.vjp(lambda a, b: function(a, b, *rest), a, b)
    return output, *pullback(cotangent)


def _each(function: Callable[..., Any], arity: int) -> Callable[..., Any]:
    return lambda *arrays: [function(*own) for own in itertools.batched(arrays, arity)]


def _plain() -> Iterator[Workload]:
    def one(function: Callable[..., Any], which: int) -> Callable[..., Any]:
        return lambda *arrays: _with_gradients(function, *arrays)[which]

    for shape, (m, k, n) in {"4096³": (4096, 4096, 4096), **_SHAPES}.items():
        for which, kind in enumerate(("Product", "Gradient of a", "Gradient of b")):
            programs = {OURS: one(_ours(jax_hopper.matmul), which), XLA: one(jnp.matmul, which)}
            yield Workload(
                kind, shape, 2 * m * k * n, _types((m, k), (k, n), (m, n)), programs, _against(programs[XLA])
            )


def _fused() -> Iterator[Workload]:
    def gelu(a: Any, b: Any, bias: Any) -> Any:
        return jax.nn.gelu(a @ b + bias)

    def gated(x: Any, w_gate: Any, w_up: Any) -> Any:
        return jax.nn.silu(x @ w_gate) * (x @ w_up)

    m, theirs = TOKENS, _each(gelu, 3)
    # One of the smaller products is shorter than its dispatch, so a call holds eight, each with operands of its own.
    for k, n, count in ((768, 3072, 8), (4096, 16384, 1)):
        programs = {OURS: _each(_ours(jax_hopper.matmul, activation="gelu"), 3), XLA: theirs, CUBLAS: theirs}
        types = _types((m, k), (k, n), (n,)) * count
        yield Workload(
            "Bias and GELU", f"{k}→{n}", 2 * m * k * n * count, types, programs, _against(theirs), calls=count
        )
    for k, n in ((2048, 8192), (4096, 14336)):
        programs = {OURS: _ours(jax_hopper.gated_matmul), XLA: gated, CUBLAS: gated}
        yield Workload(
            "Gated SiLU", f"{k}→{n}", 4 * m * k * n, _types((m, k), (k, n), (k, n)), programs, _against(gated)
        )


def _float8() -> Iterator[Workload]:
    def ours(a: Any, b: Any, a_scale: Any, b_scale: Any) -> Any:
        return _ours(jax_hopper.matmul)(a, b, a_scale=a_scale, b_scale=b_scale, transpose_b=True)

    def theirs(precision: str, a: Any, b: Any, a_scale: Any, b_scale: Any) -> Any:
        """The pattern that XLA turns into one scaled float8 product. "highest" turns fast accumulation off."""
        lhs, rhs = a.astype(a_scale.dtype) * a_scale, b.astype(b_scale.dtype) * b_scale
        return jax.lax.dot_general(lhs, rhs, (((1,), (1,)), ((), ())), precision)

    programs = {
        OURS: ours,
        CUBLAS: functools.partial(theirs, "highest"),
        FAST_ACCUMULATION: functools.partial(theirs, "default"),
    }
    for shape, (m, k, n) in _SHAPES.items():
        types = _types((m, k), (n, k), dtype=jnp.float8_e4m3fn) + _types((), ())
        yield Workload("Float8", shape, 2 * m * k * n, types, programs, _against(programs[CUBLAS]))


def _ragged() -> Iterator[Workload]:
    def dense(lhs: Any, rhs: Any, cotangent: Any, _: Any) -> Any:
        return _with_gradients(jnp.matmul, lhs, rhs[0], cotangent)

    def last_group(rows: int, arguments: list[Any], results: Any) -> Any:
        lhs, rhs, cotangent, _ = arguments
        want = _in_float32(functools.partial(_with_gradients, jnp.matmul), lhs[-rows:], rhs[-1], cotangent[-rows:])
        return list(zip((x[-rows:] if x.ndim == 2 else x[-1] for x in results), want, strict=False))

    def forward(lhs: Any, rhs: Any, _: Any, sizes: Any) -> Any:
        return (_ours(jax_hopper.ragged_dot)(lhs, rhs, sizes),)

    programs = {
        OURS: functools.partial(_with_gradients, _ours(jax_hopper.ragged_dot)),
        XLA: functools.partial(_with_gradients, jax.lax.ragged_dot),
        DENSE: dense,
    }
    for m, groups, k, n in ((16384, 8, 4096, 14336), (131072, 128, 2048, 768)):
        # Sizes vary by about 70% of their mean.
        rng = np.random.default_rng(0)
        sizes = rng.multinomial(m, rng.dirichlet(np.full(groups, 2.0))).astype(np.int32)
        types, check = _types((m, k), (groups, k, n), (m, n)), functools.partial(last_group, int(sizes[-1]))
        shape, candidates = f"{m} rows, {groups} of {k}→{n}", pallas_ragged.candidates(k, n)
        yield Workload("Ragged", shape, 6 * m * k * n, types, programs, check, sizes, candidates)
        yield Workload(
            "Ragged", shape, 2 * m * k * n, types, {OURS: forward}, check, sizes, candidates[:1], forward_only=True
        )


def _others() -> Iterator[Workload]:
    """A call holds several products where one would be shorter than its dispatch, or would stay in L2."""

    def several(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda a, *weights: [function(a, b) for b in weights]

    for shape, (m, k, n), count, dtype, precision in (
        ("16 rows, 4096→4096", (16, 4096, 4096), 32, jnp.bfloat16, None),
        ("16 rows, 4096→14336", (16, 4096, 14336), 16, jnp.bfloat16, None),
        ("256 rows, 4096→4096", (256, 4096, 4096), 32, jnp.bfloat16, None),
        ("1024³", (1024, 1024, 1024), 64, jnp.bfloat16, None),
        ("768 rows, 32768→768", (768, 32768, 768), 8, jnp.bfloat16, None),
        ("8192 rows, 768→50257", (8192, 768, 50257), 1, jnp.bfloat16, None),
        ("4096³ float32", (4096, 4096, 4096), 1, jnp.float32, None),
        ("4096³ float32, highest", (4096, 4096, 4096), 1, jnp.float32, "highest"),
    ):
        theirs = several(functools.partial(jnp.matmul, precision=precision))
        # XLA takes minutes to tune its own float32 kernels.
        programs = {
            OURS: several(_ours(jax_hopper.matmul, precision=precision)),
            CUBLAS if dtype == jnp.float32 else XLA: theirs,
        }
        types = _types((m, k), *[(k, n)] * count, dtype=dtype)
        yield Workload(
            "Other", shape, 2 * m * k * n * count, types, programs, _against(several(jnp.matmul)), calls=count
        )


def by_default(kind: str, m: int, k: int, n: int, count: int, steps: int = 1) -> Workload:
    """`count` products through our default call, in each of so many steps of a loop.

    None shares an operand, or XLA would merge it with another.
    """
    theirs, types = _each(jnp.matmul, 2), _types((m, k), (k, n)) * count
    once = {OURS: _each(jax_hopper.matmul, 2), XLA: theirs, CUBLAS: theirs}
    programs, calls = {name: looping.repeated(x, steps) for name, x in once.items()}, count * steps
    return Workload(kind, f"M={m} {k}→{n}", 2 * m * k * n * calls, types, programs, _against(theirs), calls=calls)


WORKLOADS = [*_plain(), *_fused(), *_float8(), *_ragged(), *_others()]
