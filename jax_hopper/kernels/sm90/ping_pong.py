"""Ping-pong scheduling: consumers take turns at one part of a step, so that some multiply while others exponentiate."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.sm90.aggregate import aggregate


@aggregate
class PingPong:
    consumer: gl.constexpr
    consumers: gl.constexpr
    is_on: gl.constexpr

    # Named barriers are counted down from 15, since Triton numbers its own up from 0.

    @gluon.jit
    def wait(self) -> None:
        if self.is_on:
            gl.inline_asm(f"bar.sync {15 - self.consumer}, 256;")

    @gluon.jit
    def arrive(self) -> None:
        if self.is_on:
            gl.inline_asm(f"bar.arrive {15 - (self.consumer + 1) % self.consumers}, 256;")

    @gluon.jit
    def start(self) -> None:
        if self.consumer == self.consumers - 1:
            self.arrive()

    @gluon.jit
    def finish(self) -> None:
        if self.consumer == 0:
            self.wait()
