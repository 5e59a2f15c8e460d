"""How keys and values pass round the ring."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.core import extend_axis_env_nd

from jax_hopper.kernels.attention.problem import Inputs, Options
from jax_hopper.ops.ring.layouts import Layout

_TRAVELLING = ("key", "value", "key_segments", "key_noise")

# Takes the state so far or None, the inputs with one device's keys, and by how many places those have just moved.
type Visit[State] = Callable[[State | None, Inputs, int], State]


@dataclasses.dataclass(frozen=True)
class Route:
    axes: tuple[tuple[Hashable, int], ...]  # The names and sizes of those that make up the ring.
    layout: Layout
    # In step `n`, each device holds the keys of the one that is `distances[n]` before it. The first are its own.
    distances: tuple[int, ...]
    has_idle_steps: bool  # In which some device is known to see nothing.

    @classmethod
    def plan(cls, axis_name: Hashable, layout: Layout, options: Options, inputs: Inputs) -> "Route":
        """Leaves out each distance at which the band hides everything from every device."""
        device = np.arange(layout.devices)
        query_starts, queries = layout.slices(device, inputs.query.shape[-3])
        key_starts, keys = layout.slices((device - device[:, None]) % layout.devices, inputs.key.shape[-3])
        # [slice of keys, slice of queries, distance, device]
        gaps = np.array([[key - query for query in query_starts] for key in key_starts])
        behind, ahead = (np.inf if side is None else side for side in (options.behind, options.ahead))
        sees = ((gaps + keys - 1 >= -behind) & (gaps - (queries - 1) <= ahead)).any((0, 1))
        distances = [0, *(distance for distance in range(1, layout.devices) if sees[distance].any())]
        names = axis_name if isinstance(axis_name, tuple | list) else (axis_name,)
        return cls(
            tuple((name, jax.lax.axis_size(name)) for name in names),
            layout,
            tuple(distances),
            not sees[distances[1:]].all(),
        )

    def send[Tree](self, arrays: Tree, hop: int) -> Tree:
        devices = self.layout.devices
        pairs = [(device, (device + hop) % devices) for device in range(devices)]
        return jax.lax.ppermute(arrays, tuple(dict(self.axes)), pairs) if hop % devices else arrays

    def bound(self) -> AbstractContextManager[Any]:
        """Under `vmap`, JAX runs a backward pass with the axis mapped, but no longer known by its name."""
        return extend_axis_env_nd(self.axes)

    def travel[State](self, inputs: Inputs, device: jax.Array, visit: Visit[State]) -> State:
        """The keys' bounds in `inputs` are places in the whole sequence. Those that `visit` gets are its own."""

        def step(hops: tuple[int, int], carry: tuple[Any, Any], distance: Any) -> tuple[Any, None]:
            (arrival, departure), (state, held) = hops, carry
            # Neither depends on the other, so the transfer can overlap the kernel.
            following = self.send(held, departure)
            owner = (device - distance) % self.layout.devices
            bounds: dict[str, Any] = {
                name: self.layout.count_before(getattr(inputs, name), owner, inputs.key.shape[-3])
                for name in ("key_start", "key_stop", "key_length")
            }
            return (visit(state, inputs._replace(**held, **bounds), arrival), following), None

        carry: Any = None, {name: getattr(inputs, name) for name in _TRAVELLING}
        hops = [0, *(after - before for before, after in itertools.pairwise(self.distances)), 0]
        for hop, steps in itertools.groupby(zip(itertools.pairwise(hops), self.distances, strict=True), lambda x: x[0]):
            first, *others = (distance for _, distance in steps)
            if others:
                # A loop, or XLA might fetch all keys at once. Two steps at a time spare it a copy and half the merges.
                distances = jnp.array([first, *others], jnp.int32)
                carry, _ = jax.lax.scan(functools.partial(step, hop), carry, distances, unroll=2)
            else:
                carry, _ = step(hop, carry, first)
        return carry[0]

    def unless_idle[Tree](self, inputs: Inputs, work: Callable[[], Tree], rest: Callable[[], Tree]) -> Tree:
        """Kernels pass over hidden blocks themselves. This spares a whole step, at the price of a wait for the host."""
        if not self.has_idle_steps:
            return work()
        start = 0 if inputs.key_start is None else inputs.key_start
        stop = inputs.key.shape[-3] if inputs.key_stop is None else inputs.key_stop
        return jax.lax.cond(jnp.any(start < stop), work, rest)
