"""Who sees whom: one definition gives the blocks to visit, the blocks that need a mask, and the mask."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_hopper.kernels.hopper import fragments


@gluon.aggregate
class Band:
    """Row `i` sees column `j` if `-behind <= j - i <= ahead` and both exist.

    Rows are queries and columns keys, until it is transposed. Kernels are planned through `blocks` and `sees_all`,
    and only blocks that fail `sees_all` call `hide`.
    """

    rows: gl.tensor
    columns: gl.tensor
    behind: gl.tensor
    ahead: gl.tensor

    @gluon.jit
    def transposed(self) -> "Band":
        return Band(self.columns, self.rows, self.ahead, self.behind)

    @gluon.jit
    def _span(self, row: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
        """Both ends rise with the row, so the first and last row of a tile bound the rest."""
        return gl.maximum(row - self.behind, 0), gl.minimum(row + self.ahead + 1, self.columns)

    @gluon.jit
    def _last_row(self, row: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
        return gl.minimum(row + ROWS, self.rows) - 1

    @gluon.jit
    def blocks(self, row: gl.tensor, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
        """The first block of columns that any of these rows sees, and how many there are.

        Rows that see nothing get one block all the same. It is wholly hidden, and gives them their zeros.
        """
        start = self._span(row)[0]
        stop = self._span(self._last_row(row, ROWS))[1]
        first = gl.where(start < stop, start // COLUMNS, 0)
        return first, gl.where(start < stop, gl.cdiv(stop, COLUMNS) - first, 1)

    @gluon.jit
    def sees_all(self, row: gl.tensor, ROWS: gl.constexpr, column: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
        """Whether each of these rows, as far as they exist, sees each of these columns."""
        return (self._span(self._last_row(row, ROWS))[0] <= column) & (column + COLUMNS <= self._span(row)[1])

    @gluon.jit
    def hide(self, scores: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tensor:
        rows = row + fragments.rows()
        start, stop = self._span(rows)
        stop = gl.where(rows < self.rows, stop, 0)
        return fragments.keep_columns(scores, start - column, stop - column)
