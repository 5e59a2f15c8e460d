"""Tile shapes, stages and registers, tuned offline on an H100."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Forward:
    groups: int  # Warpgroups that attend, each for 64 queries.
    keys: int
    query_stages: int
    key_stages: int

    @property
    def queries(self) -> int:
        return 64 * self.groups


@dataclasses.dataclass(frozen=True)
class Backward:
    keys: int
    key_stages: int
    query_stages: int
    grad_stages: int
    eager: bool  # There are registers to compute the scores and the weights' gradient at once.
    keys_in_registers: bool
    worker_registers: tuple[int, int, int]
    queries: int = 64


def forward(size: int, queries: int, span: int) -> Forward:
    """`span` is how many keys a typical query sees."""
    if size == 64:
        # A third warpgroup hides more of the exponentials, but its taller tiles waste more at each edge.
        return Forward(groups=3 if min(queries, span) > 1024 else 2, keys=128, query_stages=2, key_stages=3)
    if size == 128:
        return Forward(groups=2, keys=128, query_stages=2, key_stages=2)
    return Forward(groups=2, keys=64, query_stages=1, key_stages=2)


def backward(size: int) -> Backward:
    return {
        64: Backward(128, 2, 4, 2, True, True, (200, 80, 32)),
        128: Backward(128, 2, 2, 1, False, False, (208, 72, 24)),
        256: Backward(64, 1, 2, 2, True, False, (208, 64, 32)),
    }[size]
