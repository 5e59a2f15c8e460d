"""Which positions of a sequence each device holds."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_hopper.ops import checks
from jax_hopper.ops.transforms.meshes import typed

_SLICES_EACH = {"contiguous": 1, "zigzag": 2}


@dataclasses.dataclass(frozen=True)
class Layout:
    """A device's `length` positions rise, so those in any range of the whole sequence are a range of its own."""

    name: str
    devices: int

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in _SLICES_EACH:
            raise ValueError(f"layout must be one of {list(_SLICES_EACH)}, got {self.name!r}.")

    def slices(self, device: Any, length: int) -> tuple[list[Any], int]:
        """Where each of the device's slices starts, and their size."""
        size, odd = divmod(length, _SLICES_EACH[self.name])
        if odd:
            raise ValueError(f'layout="zigzag" needs an even number of positions on each device, got {length}.')
        return [device * size, (2 * self.devices - 1 - device) * size][: _SLICES_EACH[self.name]], size

    def positions(self, device: jax.Array, length: int) -> jax.Array:
        starts, size = self.slices(device, length)
        return jnp.concatenate([start + jnp.arange(size, dtype=jnp.int32) for start in starts])

    def count_before(self, position: jax.Array | None, device: jax.Array, length: int) -> jax.Array | None:
        """Turns a bound in the whole sequence into one among the device's own positions."""
        if position is None:
            return None
        (first, *others), size = self.slices(device, length)
        return sum((jnp.clip(position - start, 0, size) for start in others), jnp.clip(position - first, 0, size))


def to_zigzag(array: ArrayLike, devices: int, axis: int = 1) -> Any:
    """Reorders a whole sequence so that sharding `axis` over `devices` gives `ring_attention`'s zigzag layout.

    Apply it to tokens, positions, segment ids and targets alike. A NumPy array stays one.
    """
    return _reordered(array, _order(devices), axis)


def from_zigzag(array: ArrayLike, devices: int, axis: int = 1) -> Any:
    """Undoes `to_zigzag`."""
    return _reordered(array, np.argsort(_order(devices)), axis)


def _order(devices: int) -> np.ndarray:
    if checks.whole_number("devices", devices) < 1:
        raise ValueError(f"devices must be at least 1, got {devices}.")
    return np.stack(Layout("zigzag", devices).slices(np.arange(devices), 2)[0], 1).ravel()


def _reordered(given: Any, order: np.ndarray, axis: int) -> Any:
    array: Any = given if isinstance(given, np.ndarray) else checks.array("array", given, np.generic, "numbers")
    if not -array.ndim <= checks.whole_number("axis", axis) < array.ndim:
        raise ValueError(f"axis must be one of the axes of an array of shape {array.shape}, got {axis}.")
    if array.shape[axis] % len(order):
        raise ValueError(f"The length must be a multiple of 2 * devices = {len(order)}, got {array.shape[axis]}.")

    def reorder(module: Any, whole: Any) -> Any:
        slices = module.split(whole, len(order), axis)
        return module.concatenate([slices[index] for index in order], axis)

    if isinstance(array, np.ndarray):
        return reorder(np, array)
    spec = jax.typeof(array).sharding.spec
    unsplit = jax.P(*(None if at == axis % array.ndim else entry for at, entry in enumerate(spec)))
    return typed.shard_like(reorder(jnp, typed.shard_like(array, unsplit)), spec)
