"""The ragged products that ship with JAX, as Mosaic GPU kernels. They have no gradient rule and no default tiles."""

import contextlib
import functools
import importlib
import math
from collections.abc import Callable
from typing import NamedTuple

import jax

# For one result: each choice of tiles, by name, and the program that computes the result with it.
type Candidates = dict[str, Callable[..., jax.Array]]


class Tiles(NamedTuple):
    """Records store its `repr`."""

    block_m: int
    block_n: int
    block_k: int
    max_concurrent_steps: int
    grid_block_n: int


# The largest of those that the kernels' own modules search. Each has `grid_block_n` at its most.
_RAGGED_M_TILES = (Tiles(128, 128, 64, 5, 8), Tiles(192, 128, 64, 4, 16), Tiles(128, 192, 64, 4, 4))
_RAGGED_K_TILES = (Tiles(128, 128, 64, 5, 8), Tiles(128, 128, 128, 2, 16))


def load() -> None:
    """Threads that import at once can meet a module half made. A failure recurs in each program, which reports it."""
    for module in ("ragged_dot_mgpu", "transposed_ragged_dot_mgpu"):
        with contextlib.suppress(Exception):
            importlib.import_module(f"jax.experimental.pallas.ops.gpu.{module}")


def _output(tiles: Tiles, lhs: jax.Array, rhs: jax.Array, _: jax.Array | None, sizes: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    return ragged_dot(lhs, rhs, group_sizes=sizes, **tiles._asdict())


def _lhs_grad(tiles: Tiles, _: jax.Array, rhs: jax.Array, cotangent: jax.Array, sizes: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    return ragged_dot(cotangent, rhs, group_sizes=sizes, transpose_rhs=True, **tiles._asdict())


def _rhs_grad(tiles: Tiles, lhs: jax.Array, _: jax.Array, cotangent: jax.Array, sizes: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

    return transposed_ragged_dot(lhs, cotangent, group_sizes=sizes, **tiles._asdict())


def _fitted(choices: tuple[Tiles, ...], width: int) -> list[Tiles]:
    whole = (x for x in choices if width % x.block_n == 0)
    return [x._replace(grid_block_n=math.gcd(x.grid_block_n, width // x.block_n)) for x in whole]


def candidates(k: int, n: int) -> tuple[Candidates, ...]:
    """For the output and both gradients. Each program takes `lhs`, `rhs`, the cotangent and the group sizes."""

    def fitting(result: Callable[..., jax.Array], choices: tuple[Tiles, ...], width: int) -> Candidates:
        return {f"{result.__name__[1:]} in {x}": functools.partial(result, x) for x in _fitted(choices, width)}

    return (
        fitting(_output, _RAGGED_M_TILES, n),
        fitting(_lhs_grad, _RAGGED_M_TILES, k),
        fitting(_rhs_grad, _RAGGED_K_TILES, n),
    )


def best_tiles(k: int, n: int) -> tuple[Tiles, Tiles, Tiles]:
    """For the output and both gradients, by a rule that gives every winner in the published `matmul` suite."""
    return _fitted(_RAGGED_M_TILES, n)[-1], _fitted(_RAGGED_M_TILES, k)[-1], _fitted(_RAGGED_K_TILES, n)[0]


@jax.custom_vjp
def product(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
    """As `jax.lax.ragged_dot`, with its gradients, in the best tiles."""
    return _output(best_tiles(*rhs.shape[1:])[0], lhs, rhs, None, sizes)


def _pullback(arguments: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    lhs, rhs, sizes = arguments
    _, for_lhs, for_rhs = best_tiles(*rhs.shape[1:])
    return _lhs_grad(for_lhs, lhs, rhs, cotangent, sizes), _rhs_grad(for_rhs, lhs, rhs, cotangent, sizes), None


product.defvjp(lambda *arguments: (product(*arguments), arguments), _pullback)
