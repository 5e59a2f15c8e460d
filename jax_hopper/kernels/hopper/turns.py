"""Warpgroups take turns at one part of a step, so that some multiply while others exponentiate."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.hopper.aggregate import aggregate


@aggregate
class Turns:
    group: gl.constexpr
    groups: gl.constexpr

    # Named barriers are counted down from 15, since Triton numbers its own up from 0.

    @gluon.jit
    def wait(self) -> None:
        gl.inline_asm(f"bar.sync {15 - self.group}, 256;")

    @gluon.jit
    def pass_on(self) -> None:
        gl.inline_asm(f"bar.arrive {15 - (self.group + 1) % self.groups}, 256;")

    @gluon.jit
    def open(self) -> None:
        if self.group == self.groups - 1:
            self.pass_on()

    @gluon.jit
    def close(self) -> None:
        if self.group == 0:
            self.wait()
