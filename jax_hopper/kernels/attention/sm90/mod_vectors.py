"""Which operands of a `score_mod` and a `mask_mod` come as vectors. A consumer loads the others itself."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from triton.language import constexpr

from jax_hopper.kernels.attention import distances, mods
from jax_hopper.spec.attention.params import Inputs, Mod, Options, axes_of, lengths
from jax_hopper.toolchain.target import Target

_MOST_ON_A_SIDE = 4
# A vector by key is repeated for every sequence and head, which beside few queries would take too much memory.
_MOST_KEYS_FOR_A_QUERY = 16


class Chosen(NamedTuple):
    """Each vector's name, by its operand's. Those by distance travel with the keys."""

    by_query: dict[str, str]
    by_key: dict[str, str]


def takes_vectors(options: Options, inputs: Inputs) -> bool:
    queries, keys = lengths(options, inputs)
    return keys <= _MOST_KEYS_FOR_A_QUERY * queries


def by_distance(options: Options, inputs: Inputs) -> Options:
    """The options that `tabulated` gives."""
    return distances.split(options, inputs)[0] if takes_vectors(options, inputs) else options


def tabulated(target: Target, options: Options, inputs: Inputs) -> tuple[Options, Inputs]:
    return distances.tabulated(target, options, inputs) if takes_vectors(options, inputs) else (options, inputs)


def chosen(options: Options, inputs: Inputs, transposed: bool) -> Chosen:
    """Of options that are `by_distance`."""
    found = Chosen({}, {})
    functions = options.mods
    if options.mask_mod and any("entries" in axes_of(name) for name in options.mask_mod.operands):
        # A mask with a table waits for global memory in any case, and vectors would take the epilogue's room.
        del functions["mask_mod"]
    for name in (name for mod in functions.values() for name in mod.operands):
        axis, own = axes_of(name)[-1], name.replace(" ", ".")
        if axis == distances.AXIS:
            found.by_key[name] = own
        elif axis != "entries" and (array := inputs.given()[name]).itemsize <= 4 and takes_vectors(options, inputs):
            # A single number takes the fewest registers along the rows.
            side = found[transposed if array.shape[-1] == 1 else axis == "keys"]
            if len(side) < _MOST_ON_A_SIDE:
                side[name] = own + ".heads" * (array.shape[-2] > 1)
    return found


def arrays(inputs: Inputs, names: dict[str, str]) -> dict[str, jax.Array]:
    """In 32 bits, which a program casts back."""

    def vector(name: str) -> jax.Array:
        array = inputs.given()[name]
        if array.itemsize < 4:
            array = array.astype(jnp.float32 if jnp.issubdtype(array.dtype, jnp.floating) else jnp.int32)
        return array if names[name].endswith((".heads", distances.AXIS)) else array[..., 0, :]

    return {own: vector(name) for name, own in names.items()}


def without_lookups(function: mods.Function | None, mod: Mod | None, own: Chosen) -> mods.Function | None:
    """An operand that comes as a vector has no array, and has the vector's name for its axis."""
    if function is None or mod is None:
        return None
    staged = {name: mods.Operand(None, constexpr(x)) for name, x in (own.by_query | own.by_key).items()}
    return function._replace(operands=tuple(map(staged.get, mod.operands, function.operands)))
