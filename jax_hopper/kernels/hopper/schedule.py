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
    which gives its longest tiles the lowest ranks ends on short ones. The last cohort, the finale, may be larger.
    """

    counter: gl.tensor  # Points to a zero.
    problems: gl.tensor
    length: gl.tensor
    cohort: gl.tensor
    finale: gl.tensor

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
        later, members = self._cohort_at(self.problems - 1 - problem)
        counters.wait(self.counter, (self.problems - later - members) * self.length - lead)

    @gluon.jit
    def holds(self, ticket: gl.tensor) -> gl.tensor:
        return ticket < self.problems * self.length

    @gluon.jit
    def locate(self, ticket: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
        """The problem and the rank."""
        remaining = self.problems * self.length - 1 - ticket
        later, members = self._cohort_at(divide(remaining, self.length)[0])
        ranks_after, member = divide(remaining - later * self.length, members)
        return self.problems - 1 - (later + member), self.length - 1 - ranks_after

    @gluon.jit
    def _cohort_at(self, from_end: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
        """How many problems come after a problem's cohort, and how many are in it.

        Counting from the end puts the incomplete cohort first, where its long tiles cannot straggle.
        """
        later, members = gl.to_tensor(0), self.finale
        if from_end >= self.finale:
            later = from_end - divide(from_end - self.finale, self.cohort)[1]
            members = gl.minimum(self.cohort, self.problems - later)
        return later, members
