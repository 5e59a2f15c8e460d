"""Serves a model in Llama's format with continuous batching: each step mixes decoding with chunks of prefill."""

import argparse
import collections
import dataclasses
import functools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_hopper
from examples import llama

PAGE_SIZE = 16
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
PROMPTS = ["What is the capital of France?", "Name three primary colours.", "Why is the sky blue?", "Write a haiku."]


def empty_pools(config: llama.Config, pages: int, dtype: Any) -> Any:
    """For the keys and for the values. In int8, each token of each head has a scale."""
    shape = pages * config.layers, PAGE_SIZE, config.key_heads

    def pool() -> Any:
        values = jnp.empty((*shape, config.head_size), dtype)
        return jax_hopper.Quantized(values, jnp.empty((*shape, 1), jnp.float32)) if dtype == jnp.int8 else values

    return pool(), pool()


def extend(
    config: llama.Config, params: Any, pools: Any, tokens: Any, positions: Any, table: Any, lengths: Any, counts: Any
) -> tuple[jax.Array, Any]:
    """Each token's last hidden state, and the pools with these tokens' keys and values in them."""

    def attend(pools: Any, layer: jax.Array, query: jax.Array, *new: jax.Array) -> tuple[jax.Array, Any]:
        # The layers take turns in one pool. An unused entry, -1, stays negative.
        places = table * config.layers + layer, lengths, counts
        pools = tuple(jax_hopper.append_pages(pool, x, *places) for pool, x in zip(pools, new, strict=True))
        return jax_hopper.ragged_paged_attention(query, *pools, *places), pools

    return llama.hidden(config, params, tokens, positions, attend, pools)


@functools.partial(jax.jit, static_argnames="config", donate_argnames="pools")
def step(config: llama.Config, params: Any, pools: Any, *batch: Any) -> tuple[jax.Array, Any]:
    """As `extend`, but it gives each sequence's likeliest next token."""
    x, pools = extend(config, params, pools, *batch)
    return llama.logits(config, params, x[jnp.cumsum(batch[-1]) - 1]).argmax(-1), pools


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    most_tokens: int
    answer: list[int] = dataclasses.field(default_factory=list)
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0  # How many of its tokens the pages hold.

    @property
    def pages_needed(self) -> int:
        return -(-(len(self.prompt) + self.most_tokens) // PAGE_SIZE)


class Server:
    """A step takes up to `rows` tokens from up to `slots` requests, each of which is at most `context` tokens long."""

    def __init__(
        self,
        config: llama.Config,
        params: Any,
        slots: int,
        rows: int,
        context: int,
        pages: int,
        cache_dtype: Any = None,
    ) -> None:
        self.config, self.params, self.slots, self.rows = config, params, slots, rows
        self.columns, self.free = min(-(-context // PAGE_SIZE), pages), list(range(pages))
        self.pools = empty_pools(config, pages, cache_dtype or params["embedding"].dtype)
        self._advance([])  # The only compilation.

    def serve(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yields each request once it is answered."""
        waiting, running = collections.deque(requests), list[Request]()
        if any(not x.prompt or x.most_tokens < 1 or x.pages_needed > self.columns for x in waiting):
            raise ValueError(f"A request needs a prompt and an answer that fit in {self.columns * PAGE_SIZE} tokens.")
        while waiting or running:
            # A request gets all its pages at once, so that none is ever stopped for lack of them.
            while waiting and len(running) < self.slots and waiting[0].pages_needed <= len(self.free):
                running.append(waiting.popleft())
                running[-1].pages = [self.free.pop() for _ in range(running[-1].pages_needed)]
            self._advance(running)
            for request in [x for x in running if self._is_answered(x)]:
                running.remove(request)
                self.free += request.pages
                yield request

    def _is_answered(self, request: Request) -> bool:
        return len(request.answer) == request.most_tokens or bool({*request.answer[-1:]} & {*self.config.stop_tokens})

    def _advance(self, running: list[Request]) -> None:
        """The oldest requests come first, so those that are decoding never wait for a prefill."""
        (tokens, positions), (lengths, counts) = np.zeros((2, self.rows), np.int32), np.zeros((2, self.slots), np.int32)
        table, row = np.full((self.slots, self.columns), -1, np.int32), 0
        for slot, request in enumerate(running):
            new = (request.prompt + request.answer)[request.cached :][: self.rows - row]
            tokens[row : row + len(new)], positions[row : row + len(new)] = new, request.cached + np.arange(len(new))
            row, request.cached = row + len(new), request.cached + len(new)
            table[slot, : len(request.pages)], lengths[slot], counts[slot] = request.pages, request.cached, len(new)
        drawn, self.pools = step(self.config, self.params, self.pools, tokens, positions, table, lengths, counts)
        for request, token in zip(running, drawn.tolist(), strict=False):
            if request.cached == len(request.prompt) + len(request.answer):
                request.answer.append(token)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="each is put in SmolLM2's chat format")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="the most to generate for each prompt")
    parser.add_argument("--slots", type=int, default=8, help="the most requests in a step")
    parser.add_argument("--rows", type=int, default=32, help="the most tokens in a step")
    parser.add_argument("--int8", action="store_true", help="quantise the layers' weights and the cache")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.slots, arguments.rows) < 1:
        parser.error("--tokens, --slots and --rows must be at least 1")
    config, params, tokenizer = llama.load(arguments.model)
    params = llama.in_int8(params) if arguments.int8 else params
    requests = [Request(tokenizer.encode(CHAT.format(text)).ids, arguments.tokens) for text in arguments.prompts]
    each = max(request.pages_needed for request in requests)
    sizes = arguments.slots, arguments.rows, each * PAGE_SIZE, each * arguments.slots
    server = Server(config, params, *sizes, jnp.int8 if arguments.int8 else None)
    start = time.perf_counter()
    for request in server.serve(requests):
        print(tokenizer.decode(request.prompt + request.answer), end="\n\n")
    generated, seconds = sum(len(request.answer) for request in requests), time.perf_counter() - start
    print(f"{generated / seconds:.0f} tokens a second on {jax.devices()[0].device_kind}, over {generated} tokens")


if __name__ == "__main__":
    main()
