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
    implementation: str
    products: str
    losses: list[float]
    sample: str


def implementation_in(program: str, kernel: str) -> str:
    """A kernel's name shows in the text of any compiled program that calls it."""
    return next((name for name in ("hopper", "portable") if f"{name}_{kernel}" in program), "xla")


def train(
    steps: int, implementation: str | None = None, report: Callable[[str], None] = print, *, products: bool = False
) -> Run:
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    corpus = np.frombuffer(text, np.uint8).astype(np.int32)
    on_gpu = jax.default_backend() == "gpu"
    batch, context, width, layers = (32, 256, 256, 4) if on_gpu else (8, 128, 128, 2)
    attention_fn = jax_hopper.flax.attention_fn(is_causal=True, implementation=implementation)
    dtype = jnp.bfloat16 if on_gpu else jnp.float32
    config = gpt.Config(128, context, width, width // 64, layers, attention_fn, dtype, passes_mask=False)
    if products:
        dot_general = functools.partial(jax_hopper.dot_general, implementation=implementation)
        config = dataclasses.replace(config, dot_general=dot_general)
    model = gpt.GPT(config)
    optimiser = optax.adamw(optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 10, steps, 3e-4), b2=0.99)

    def loss_of(params: Any, windows: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, windows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()

    def update(params: Any, moments: Any, windows: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, grads = jax.value_and_grad(loss_of)(params, windows)
        changes, moments = optimiser.update(grads, moments, params)
        return optax.apply_updates(params, changes), moments, loss

    starts = np.random.default_rng(0).integers(len(corpus) - context, size=(steps, batch, 1))
    window = np.arange(context + 1)
    params = jax.jit(model.init)(jax.random.key(0), corpus[None, :context])["params"]
    moments = jax.jit(optimiser.init)(params)
    size = sum(x.size for x in jax.tree.leaves(params))
    report(f"Training {size:,} parameters on {len(corpus):,} characters, on {jax.devices()[0].device_kind}.")
    compiled = jax.jit(update).lower(params, moments, corpus[starts[0] + window]).compile()
    used = [implementation_in(compiled.as_text() or "", kernel) for kernel in ("attention_forward", "matmul")]
    report(f"Attention implementation: {used[0]}")
    report(f"Matmul implementation: {used[1]}")

    losses, began, interval = [], time.perf_counter(), max(1, steps // 12)
    for step, start in enumerate(starts, 1):
        params, moments, loss = compiled(params, moments, corpus[start + window])
        losses.append(float(loss))
        if step == 1 or step % interval == 0:
            report(
                f"step {step:4}/{steps}  loss {np.mean(losses[-interval:]):.3f}  {time.perf_counter() - began:5.1f} s"
            )

    prompt = np.frombuffer(_PROMPT.encode(), np.uint8).astype(np.int32)
    sample = bytes(gpt.sample(config, params, prompt, context, 0.6, jax.random.key(1)).tolist()).decode()
    report(f"Sample: {sample}")
    return Run(used[0], used[1], losses, sample)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--implementation", choices=["triton", "hopper", "portable", "xla"])
    parser.add_argument("--products", action="store_true", help="also run every matrix product through jax_hopper")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    train(arguments.steps, arguments.implementation, lambda line: print(line, flush=True), products=arguments.products)


if __name__ == "__main__":
    main()
