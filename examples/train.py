"""Trains a small GPT, character by character, on the text of Python's own reference manual."""

import argparse
import dataclasses
import functools
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_hopper
from examples import gpt

_PROMPT = "The value of "


class Run(NamedTuple):
    program: str  # The text of the compiled step.
    losses: list[float]
    params: Any


def implementation_in(program: str, kernel: str) -> str:
    """A kernel's name shows in the text of any compiled program that calls it."""
    return next((name for name in ("hopper", "portable") if f"{name}_{kernel}" in program), "xla")


def configure(implementation: str | None, products: bool, experts: int = 0, float8: bool = False) -> gpt.Config:
    on_gpu = jax.default_backend() == "gpu"
    context, width, layers = (256, 256, 4) if on_gpu else (128, 128, 2)
    attention_fn = jax_hopper.flax.attention_fn(is_causal=True, implementation=implementation)
    dtype = jnp.bfloat16 if on_gpu or float8 else jnp.float32
    config = gpt.Config(128, context, width, width // 64, layers, attention_fn, dtype, passes_mask=False)
    config = dataclasses.replace(config, experts=experts, implementation=implementation)
    dot_general = functools.partial(
        (jax_hopper.float8 if float8 else jax_hopper).dot_general, implementation=implementation
    )
    return dataclasses.replace(config, dot_general=dot_general) if products or float8 else config


def initial_params(config: gpt.Config) -> Any:
    return jax.jit(gpt.GPT(config).init)(jax.random.key(0), np.zeros((1, config.context), np.int32))["params"]


def fit(config: gpt.Config, params: Any, steps: int, report: Callable[[str], None], batch_sharding: Any = None) -> Run:
    """The parameters, and the optimiser's moments with them, stay sharded as they are given."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    corpus = np.frombuffer(text, np.uint8).astype(np.int32)
    optimiser = optax.adamw(optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 10, steps, 3e-4), b2=0.99)

    def loss_of(params: Any, windows: jax.Array) -> jax.Array:
        return gpt.GPT(config).apply({"params": params}, windows[:, :-1], labels=windows[:, 1:])

    def update(state: Any, windows: jax.Array) -> tuple[Any, jax.Array]:
        params, moments = state
        loss, grads = jax.value_and_grad(loss_of)(params, windows)
        changes, moments = optimiser.update(grads, moments, params)
        return (optax.apply_updates(params, changes), moments), loss

    def windows(start: np.ndarray) -> jax.Array:
        return jax.device_put(corpus[start + np.arange(config.context + 1)], batch_sharding)

    batch = 32 if jax.default_backend() == "gpu" else 8
    starts = np.random.default_rng(0).integers(len(corpus) - config.context, size=(steps, batch, 1))
    state = params, optimiser.init(params)
    size = sum(x.size for x in jax.tree.leaves(params))
    report(f"Training {size:,} parameters on {len(corpus):,} characters, on {jax.devices()[0].device_kind}.")
    shardings = jax.tree.map(lambda x: x.sharding if x.committed else None, state)
    compiled = (
        jax.jit(update, donate_argnums=0, out_shardings=(shardings, None)).lower(state, windows(starts[0])).compile()
    )
    program = compiled.as_text() or ""
    report(f"Attention implementation: {implementation_in(program, 'attention_forward')}")
    report(f"Matmul implementation: {implementation_in(program, 'matmul')}")

    losses, began, interval = [], time.perf_counter(), max(1, steps // 12)
    for step, start in enumerate(starts, 1):
        state, loss = compiled(state, windows(start))
        losses.append(float(loss))
        if step == 1 or step % interval == 0:
            report(
                f"step {step:4}/{steps}  loss {np.mean(losses[-interval:]):.3f}  {time.perf_counter() - began:5.1f} s"
            )
    return Run(program, losses, state[0])


def train(
    steps: int,
    implementation: str | None = None,
    report: Callable[[str], None] = print,
    *,
    products: bool = False,
    experts: int = 0,
    float8: bool = False,
) -> Run:
    config = configure(implementation, products, experts, float8)
    run = fit(config, initial_params(config), steps, report)
    prompt = np.frombuffer(_PROMPT.encode(), np.uint8).astype(np.int32)
    sample = gpt.sample(config, run.params, prompt, config.context, 0.6, jax.random.key(1))
    report(f"Sample: {bytes(sample.tolist()).decode()}")
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--implementation", choices=["triton", "hopper", "portable", "xla"])
    parser.add_argument("--products", action="store_true", help="also run the dense layers through jax_hopper")
    parser.add_argument("--float8", action="store_true", help="run the dense layers in float8")
    parser.add_argument("--experts", type=int, default=0, metavar="N", help="replace each MLP with N experts, top-2")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    if arguments.experts and arguments.experts < 2:
        parser.error(f"--experts must be at least 2, or 0 for a dense model, got {arguments.experts}")
    report = functools.partial(print, flush=True)
    options = {name: getattr(arguments, name) for name in ("products", "experts", "float8")}
    train(arguments.steps, arguments.implementation, report, **options)


if __name__ == "__main__":
    main()
