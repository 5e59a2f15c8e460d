"""The one form in which every suite states its results: our speed as a multiple of others'."""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping

type Leads = Mapping[str, float]  # Our speed as a multiple of each peer's. It is empty for what was not measured.
type NamedRatios = Iterator[tuple[str, "Ratio"]]


@dataclasses.dataclass(frozen=True)
class Ratio:
    """The geometric mean over cells, or the lowest, of the lead over each cell's fastest peer."""

    cells: Mapping[str, Leads]
    bar: float | None = None
    takes_lowest: bool = False
    is_host_bound: bool = False

    @property
    def figure(self) -> float | None:
        """None unless every cell was measured, since a mean over some is another quantity."""
        if not self.cells or not all(self.cells.values()):
            return None
        leads = [min(cell.values()) for cell in self.cells.values()]
        return min(leads) if self.takes_lowest or len(leads) == 1 else statistics.geometric_mean(leads)

    @property
    def peers(self) -> list[str]:
        return list(dict.fromkeys(peer for cell in self.cells.values() for peer in cell))

    def shared_with(self, other: "Ratio") -> "Ratio":
        """Over the cells and the peers that both have."""
        cells = {
            name: {peer: lead for peer, lead in cell.items() if peer in other.cells.get(name, ())}
            for name, cell in self.cells.items()
        }
        return dataclasses.replace(self, cells={name: cell for name, cell in cells.items() if cell})


def each(cells: Mapping[str, Leads], suffix: str = "") -> NamedRatios:
    return ((f"{name}{suffix}", Ratio({name: cell})) for name, cell in cells.items())
