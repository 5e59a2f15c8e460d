"""How keys and values pass round the ring."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_hopper.ops.attention import arguments
from jax_hopper.ops.ring.layouts import Layout
from jax_hopper.spec.attention.params import Inputs, Options, axes_of

# Adding each step's part to a float32 total would take a tenth of the time. Keeping them all would take the memory.
_STEPS_IN_A_FOLD = 4

# Takes the inputs with one device's keys, what the last step carried over, and by how many places the keys have just
# moved and will move next: zero in the first step, and in the last. Gives a part of the result, and what to carry over.
type Step = Callable[[Inputs, Any, int, int], tuple[Any, Any]]
type Fold = Callable[[list[Any]], Any]


def travelling(arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Those of some inputs, or of their gradients, that have an entry for each key."""
    return {name: x for name, x in arrays.items() if "keys" in axes_of(name)}


@dataclasses.dataclass(frozen=True)
class RingSchedule:
    axes: tuple[tuple[Hashable, int], ...]  # The names and sizes of those that make up the ring.
    layout: Layout
    # In step `n`, each device holds the keys of the one that is `distances[n]` before it. The first are its own.
    distances: tuple[int, ...]
    has_idle_steps: bool  # In which some device is known to see nothing.

    @classmethod
    def plan(cls, axis_name: Hashable, layout: Layout, options: Options, inputs: Inputs) -> "RingSchedule":
        """Leaves out each distance at which the window hides everything from every device."""
        device = np.arange(layout.devices)
        query_starts, queries = layout.slices(device, inputs.query.shape[-3])
        key_starts, keys = layout.slices((device - device[:, None]) % layout.devices, inputs.key.shape[-3])
        # [slice of keys, slice of queries, distance, device]
        gaps = np.array([[key - query for query in query_starts] for key in key_starts])
        left, right = (np.inf if side is None else side for side in (options.window_left, options.window_right))
        sees = ((gaps + keys - 1 >= -left) & (gaps - (queries - 1) <= right)).any((0, 1))
        distances = [0, *(distance for distance in range(1, layout.devices) if sees[distance].any())]
        names = axis_name if isinstance(axis_name, tuple | list) else (axis_name,)
        axes = tuple((name, jax.lax.axis_size(name)) for name in names)
        return cls(axes, layout, tuple(distances), not sees[distances[1:]].all())

    def send[Tree](self, arrays: Tree, hop: int) -> Tree:
        devices = self.layout.devices
        pairs = [(device, (device + hop) % devices) for device in range(devices)]
        return jax.lax.ppermute(arrays, tuple(dict(self.axes)), pairs) if hop % devices else arrays

    def run(self, inputs: Inputs, device: jax.Array, step: Step, fold: Fold) -> tuple[Any, Any]:
        """The total of all parts, and what the last step carried over.

        The keys' bounds in `inputs` are places in the whole sequence. Those that `step` gets are among its own keys.
        Only the first step gets any sinks.
        """

        def steps(hops: tuple[int, ...], carry: tuple[Any, Any, Any], first: Any) -> tuple[Any, None]:
            (total, carried, held), owner = carry, device - first
            parts: list[Any] = []
            for arrival, departure in itertools.pairwise(hops):
                # Neither depends on the other, so the transfer can overlap the kernel.
                following = self.send(held, departure)
                block = self._among_keys_of(owner, inputs.updated(held))
                part, carried = step(block._replace(sinks=None) if arrival else block, carried, arrival, departure)
                # Or XLA might fetch all keys at once, make every step's masks, or keep every part to the end.
                state = total, [*parts, part], carried, following, owner - departure
                total, parts, carried, held, owner = jax.lax.optimization_barrier(state)
            return (fold(parts if total is None else [total, *parts]), carried, held), None

        carry: Any = None, None, travelling(inputs.given())
        hops = (0, *(after - before for before, after in itertools.pairwise(self.distances)), 0)
        starts = range(0, len(self.distances), _STEPS_IN_A_FOLD)
        for own_hops, alike in itertools.groupby(starts, lambda start: hops[start : start + _STEPS_IN_A_FOLD + 1]):
            first, *others = (self.distances[start] for start in alike)
            if others:
                carry, _ = jax.lax.scan(functools.partial(steps, own_hops), carry, np.array([first, *others], np.int32))
            else:
                carry, _ = steps(own_hops, carry, first)
        return carry[:2]

    def _among_keys_of(self, owner: jax.Array, inputs: Inputs) -> Inputs:
        bounds: dict[str, Any] = {
            name: self.layout.count_before(getattr(inputs, name), owner % self.layout.devices, inputs.key.shape[-3])
            for name in ("key_start", "key_stop", "key_length")
        }
        return arguments.with_int32_ids(inputs._replace(**bounds))

    def unless_idle[Tree](
        self, inputs: Inputs, work: Callable[[], Tree], nothing: Callable[[Tree], Tree] = lambda zeros: zeros
    ) -> Tree:
        """Kernels pass over empty blocks themselves. This spares a whole step, at the price of a wait for the host.

        `nothing` turns zeros of the right types into what an idle step gives.
        """
        if not self.has_idle_steps:
            return work()
        start = 0 if inputs.key_start is None else inputs.key_start
        stop = inputs.key.shape[-3] if inputs.key_stop is None else inputs.key_stop

        traced_once = jax.jit(work, inline=True)

        def rest() -> Tree:
            # Only for its types, sharding and all. XLA drops the work itself.
            return nothing(jax.tree.map(jnp.zeros_like, traced_once()))

        return jax.lax.cond(jnp.any(start < stop), traced_once, rest)
