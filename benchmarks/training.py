"""Checks, then times, a whole training step of a Llama, dense or with experts, with our ops and with others."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jax_hopper
from benchmarks import experts, memory, pallas_ragged, timing
from benchmarks.llama import Llama, Ops, Shape
from benchmarks.overrides import CompilePool
from benchmarks.record import OURS, Row

OUR_ATTENTION, CUDNN, FLAX = "Our attention, XLA's products", "cuDNN attention, XLA's products", "Stock Flax"
CHECKPOINTED_FLAX = f"{FLAX}, each layer checkpointed"
BY_HAND = "Experts by hand on ragged_dot_mgpu"
_OPTIMIZER = optax.adamw(1e-4)
_MAX_LOSS_ERROR, _MAX_NORM_ERROR = 2e-3, 5e-2

type State = tuple[Any, Any]  # Parameters, and the optimizer's moments.
type Metrics = dict[str, Any]  # The loss, and the norm of each parameter's gradient.


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape
    length: int
    implementations: Mapping[str, Ops]
    baseline: str  # The implementation that the others are checked and timed against.
    speedup: float = 1.0  # The target.
    memory_saving: float | None = None  # The target, as a share of the baseline's peak.

    def start(self) -> tuple[State, jax.Array]:
        """The first state, and one sequence with a token to spare, since each is the target of the one before."""
        for_params, for_tokens = jax.random.split(jax.random.key(0))
        tokens = jax.random.randint(for_tokens, (1, self.length + 1), 0, self.shape.vocabulary)
        params = Llama(self.shape).init(for_params, tokens[:, :1], tokens[:, 1:2])
        return (params, _OPTIMIZER.init(params)), tokens

    def step(self, ops: Ops, state: State, tokens: jax.Array) -> tuple[State, Metrics]:
        params, moments = state
        loss, grads = jax.value_and_grad(Llama(self.shape, ops).apply)(params, tokens[:, :-1], tokens[:, 1:])
        updates, moments = _OPTIMIZER.update(grads, moments, params)
        norms = {
            jax.tree_util.keystr(path, simple=True, separator="/"): jnp.sqrt(jnp.sum(grad**2))
            for path, grad in jax.tree.leaves_with_path(grads)
        }
        return (optax.apply_updates(params, updates), moments), {"loss": loss, **norms}


def our_ops(implementation: str | None) -> Ops:
    def moe(x: jax.Array, w_gate_up: jax.Array, *others: jax.Array) -> jax.Array:
        return jax_hopper.moe(x, w_gate_up, None, *others, implementation=implementation)

    own = functools.partial(functools.partial, implementation=implementation)
    return Ops(
        own(jax_hopper.attention, is_causal=True),
        own(jax_hopper.gated_matmul),
        own(jax_hopper.dot_general),
        own(jax_hopper.linear_cross_entropy, transpose_w=True, reduction="mean"),
        moe,
    )


def _all() -> Iterator[Workload]:
    ours = our_ops("triton")
    cudnn = Ops(functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn"))
    dense = {OURS: ours, OUR_ATTENTION: Ops(ours.causal_attention), CUDNN: cudnn, FLAX: Ops()}
    yield Workload("Llama 3.2 1B T=8192", Shape(), 8192, dense, CUDNN, speedup=1.2, memory_saving=0.25)
    by_hand = dataclasses.replace(ours, moe=functools.partial(experts.by_hand, pallas_ragged.product))
    shape = Shape(layers=4, hidden=768, vocabulary=32768, experts=64, top_k=8)
    yield Workload("Experts 8 of 64 T=8192", shape, 8192, {OURS: ours, BY_HAND: by_hand}, BY_HAND)


WORKLOADS = list(_all())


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
        raise RuntimeError(f"{name}: the loss or the gradients' norms differ from the baseline's, by {wrong}.")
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
            pool.submit(_compile, workload, types, *implementation)
            for implementation in workload.implementations.items()
        ]
        start = lowered.compile()
    compiled = dict(future.result() for future in futures)
    metrics = {name: x for name, program in compiled.items() if program and (x := _first_metrics(name, program, start))}
    programs = {name: compiled[name] for name in metrics}
    errors = {name: check(name, metrics[name], metrics[workload.baseline]) for name in programs}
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
    if any(x.shape.experts for x in workloads):
        pallas_ragged.load()
    return map(_measure, workloads)
