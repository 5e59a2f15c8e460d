"""What a caller asks of the dispatch. It is fixed while tracing, and read when the call is lowered."""

from typing import Any, NamedTuple


class Request(NamedTuple):
    function: str  # The public one that was called.
    implementation: str | None
    overrides: tuple[tuple[str, Any], ...] = ()  # From `ops.tuning`.
    derivative: str | None = None  # What the call computes, if not the function itself.

    @property
    def label(self) -> str:
        return self.function if self.derivative is None else f"{self.function} {self.derivative}"

    # No choice that changes the order of a query's sums may then depend on the call's other queries, or on its shapes.
    batch_invariant: bool = False
