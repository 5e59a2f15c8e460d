"""The one form in which every suite states its results: our speed as a multiple of others'."""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping

# Our speed on one workload (a case) as a multiple of each baseline's. It is empty if the case was not measured.
type Speedups = Mapping[str, float]
type NamedRatios = Iterator[tuple[str, "Ratio"]]


@dataclasses.dataclass(frozen=True)
class Ratio:
    """The geometric mean over cases, or the lowest, of the speedup over each case's fastest baseline."""

    cases: Mapping[str, Speedups]
    target: float | None = None
    is_worst_case: bool = False
    is_host_bound: bool = False

    @property
    def value(self) -> float | None:
        """None unless every case was measured, since a mean over some is another quantity."""
        if not self.cases or not all(self.cases.values()):
            return None
        speedups = [min(case.values()) for case in self.cases.values()]
        return min(speedups) if self.is_worst_case or len(speedups) == 1 else statistics.geometric_mean(speedups)

    @property
    def is_met(self) -> bool:
        return self.value is not None and self.target is not None and round(self.value, 9) >= round(self.target, 9)

    @property
    def baselines(self) -> list[str]:
        return list(dict.fromkeys(baseline for case in self.cases.values() for baseline in case))

    def shared_with(self, other: "Ratio") -> "Ratio":
        """Over the cases and the baselines that both have."""
        cases = {
            name: {baseline: speedup for baseline, speedup in case.items() if baseline in other.cases.get(name, ())}
            for name, case in self.cases.items()
        }
        return dataclasses.replace(self, cases={name: case for name, case in cases.items() if case})


def each(cases: Mapping[str, Speedups], suffix: str = "") -> NamedRatios:
    return ((f"{name}{suffix}", Ratio({name: case})) for name, case in cases.items())
