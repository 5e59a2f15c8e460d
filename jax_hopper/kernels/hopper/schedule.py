"""Which tile a persistent block computes next."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.hopper import counters
from jax_hopper.kernels.hopper.aggregate import aggregate
from jax_hopper.kernels.strided import divide


@aggregate
class Schedule:
    """Hands out `length` tiles for each of `problems` independent problems, to whichever block is free.

    Problems go in cohorts whose operands fit in L2 together. A cohort's tiles go in order of rank, so that a kernel
    which gives its longest tiles the lowest ranks ends on short ones.
    """

    counter: gl.tensor  # Points to a zero.
    problems: gl.tensor
    length: gl.tensor
    cohort: gl.tensor

    @gluon.jit
    def first(self) -> gl.tensor:
        return gl.program_id(0)

    @gluon.jit
    def next(self) -> gl.tensor:
        return gl.num_programs(0) + self.take()

    @gluon.jit
    def take(self) -> gl.tensor:
        """In place of both, where blocks wait for each other: one that has not started must hold no tile."""
        return counters.take_ticket(self.counter)

    @gluon.jit
    def await_approach(self, problem: gl.tensor, lead: gl.tensor) -> None:
        """Returns at least `lead` tickets before the problem's first is given by `take`."""
        cohorts_from_here = divide(self.problems - 1 - problem, self.cohort)[0] + 1
        counters.wait(self.counter, (self.problems - cohorts_from_here * self.cohort) * self.length - lead)

    @gluon.jit
    def holds(self, ticket: gl.tensor) -> gl.tensor:
        return ticket < self.problems * self.length

    @gluon.jit
    def locate(self, ticket: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
        """The problem and the rank."""
        # Counting from the end puts the incomplete cohort first, where its long tiles cannot straggle.
        remaining = self.problems * self.length - 1 - ticket
        cohorts_after, place = divide(remaining, self.cohort * self.length)
        ranks_after, member = divide(place, gl.minimum(self.cohort, self.problems - cohorts_after * self.cohort))
        return self.problems - 1 - (cohorts_after * self.cohort + member), self.length - 1 - ranks_after
