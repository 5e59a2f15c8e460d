"""Checks, then times, a whole training step of a Llama with our ops and with others."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jax_hopper
from benchmarks import memory, timing
from benchmarks.llama import Llama, Ops, Shape
from benchmarks.overrides import CompilePool
from benchmarks.record import OURS, Row

OUR_ATTENTION, CUDNN, FLAX = "Our attention, XLA's products", "cuDNN attention, XLA's products", "Stock Flax"
CHECKPOINTED_FLAX = f"{FLAX}, each layer checkpointed"
_OPTIMIZER = optax.adamw(1e-4)
_MAX_LOSS_ERROR, _MAX_NORM_ERROR = 2e-3, 5e-2

type State = tuple[Any, Any]  # Parameters, and the optimizer's moments.
type Metrics = dict[str, Any]  # The loss, and the norm of each parameter's gradient.


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape
    length: int

    def start(self) -> tuple[State, jax.Array]:
        """The first state, and one sequence with a token to spare, since each is the target of the one before."""
        for_params, for_tokens = jax.random.split(jax.random.key(0))
        tokens = jax.random.randint(for_tokens, (1, self.length + 1), 0, self.shape.vocabulary)
        params = Llama(self.shape).init(for_params, tokens[:, :1])
        return (params, _OPTIMIZER.init(params)), tokens

    def step(self, ops: Ops, state: State, tokens: jax.Array) -> tuple[State, Metrics]:
        def loss_of(params: Any) -> jax.Array:
            logits = Llama(self.shape, ops).apply(params, tokens[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        params, moments = state
        loss, grads = jax.value_and_grad(loss_of)(params)
        updates, moments = _OPTIMIZER.update(grads, moments, params)
        norms = {
            jax.tree_util.keystr(path, simple=True, separator="/"): jnp.sqrt(jnp.sum(grad**2))
            for path, grad in jax.tree.leaves_with_path(grads)
        }
        return (optax.apply_updates(params, updates), moments), {"loss": loss, **norms}


WORKLOADS = [Workload("Llama 3.2 1B T=8192", Shape(), 8192)]


def implementations() -> dict[str, Ops]:
    attention = functools.partial(jax_hopper.attention, is_causal=True, implementation="triton")
    products = (
        functools.partial(op, implementation="triton") for op in (jax_hopper.gated_matmul, jax_hopper.dot_general)
    )
    return {
        OURS: Ops(attention, *products),
        OUR_ATTENTION: Ops(attention),
        CUDNN: Ops(functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")),
        FLAX: Ops(),
    }


def _compile(workload: Workload, types: Any, name: str, ops: Ops) -> tuple[str, Any]:
    """Stock Flax alone may change its name, or have no program, for lack of memory."""

    def lower(ops: Ops) -> Any:
        return jax.jit(functools.partial(workload.step, ops), donate_argnums=0).lower(*types)

    lowered = lower(ops)
    if name == FLAX and not memory.fits(lowered):
        name, lowered = CHECKPOINTED_FLAX, lower(dataclasses.replace(ops, checkpoints_layers=True))
    program = lowered.compile()
    return name, None if name == CHECKPOINTED_FLAX and memory.peak_bytes(program) > memory.limit() else program


def _first_metrics(name: str, program: Any, start: Any) -> Metrics | None:
    """None if stock Flax runs out of memory after all. The state is made anew, so that only one copy is ever held."""
    try:
        return {key: float(x) for key, x in jax.block_until_ready(program(*start()))[1].items()}
    except jax.errors.JaxRuntimeError as error:
        if name.startswith(FLAX) and memory.is_exhausted(error):
            return None
        raise


def check(name: str, got: Metrics, want: Metrics) -> float:
    errors = {key: abs(got[key] / want[key] - 1) for key in want}
    wrong = {key: x for key, x in errors.items() if not x < (_MAX_LOSS_ERROR if key == "loss" else _MAX_NORM_ERROR)}
    if wrong:
        raise RuntimeError(f"{name}: the loss or the gradients' norms differ from those with cuDNN, by {wrong}.")
    return max(errors.values())


def _seconds_per_step(programs: dict[str, Any], start: Any) -> dict[str, float]:
    """All programs advance the same state, so that only one copy is held."""
    state, tokens = start()

    def advance(program: Any) -> Metrics:
        nonlocal state
        state, metrics = program(state, tokens)
        return metrics

    return timing.median_seconds({name: functools.partial(advance, program) for name, program in programs.items()})


def _measure(workload: Workload) -> Row:
    lowered = jax.jit(workload.start).lower()
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), lowered.out_info)
    # All compiling ends before any timing, since XLA tunes its kernels on the GPU.
    with CompilePool() as pool:
        futures = [
            pool.submit(_compile, workload, types, *implementation) for implementation in implementations().items()
        ]
        start = lowered.compile()
    compiled = dict(future.result() for future in futures)
    metrics = {name: program and _first_metrics(name, program, start) for name, program in compiled.items()}
    programs = {name: program for name, program in compiled.items() if metrics[name]}
    errors = {name: check(name, metrics[name], metrics[CUDNN]) for name in programs}
    return {
        "workload": workload.name,
        "tokens": workload.length,
        "seconds": _seconds_per_step(programs, start),
        "peak_bytes": {name: memory.peak_bytes(program) for name, program in programs.items()},
        "loss": metrics[OURS]["loss"],
        "relative_errors": errors,
        "out_of_memory": [name for name in compiled if name not in programs],
    }


def measure(workloads: Sequence[Workload]) -> Iterator[Row]:
    # A step's temporaries are one block of half the GPU, which a pool that grew piece by piece may not have.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    return map(_measure, workloads)
