"""`ring_attention` in the form of `attention`: on whole sequences, in their own order."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import jax_hopper

LAYOUTS = ("contiguous", "zigzag")


def mesh(devices, kind=jax.sharding.AxisType.Auto):
    return jax.sharding.Mesh(jax.devices("cpu")[:devices], ("ring",), (kind,))


def on_mesh(mesh, layout):
    def spread(function):
        return jax.shard_map(function, mesh=mesh, in_specs=(P(None, "ring"), P()), out_specs=P(None, "ring"))

    return functools.partial(_attend, spread, mesh.size, layout)


def mapped(devices, layout):
    """Under `vmap`, one device plays every part."""

    def spread(function):
        def run(sliced, shared):
            sliced = jax.tree.map(lambda x: x.reshape(len(x), devices, -1, *x.shape[2:]), sliced)
            results = jax.vmap(function, (1, None), 1, axis_name="ring")(sliced, shared)
            return jax.tree.map(lambda x: x.reshape(len(x), -1, *x.shape[3:]), results)

        return run

    return functools.partial(_attend, spread, devices, layout)


def _attend(spread, devices, layout, query, key, value, **options):
    def reordered(arrays, order):
        return jax.tree.map(lambda x: order(x, devices), arrays) if layout == "zigzag" else arrays

    sliced = {"query": query, "key": key, "value": value}
    for name in options.keys() & {"segment_ids", "key_ranges"}:
        sliced[name] = jax.tree.map(lambda x: jnp.broadcast_to(x, query.shape[:2]), options.pop(name))
    shared = {name: options.pop(name) for name in list(options) if hasattr(options[name], "shape")}

    def on_device(sliced, shared):
        return jax_hopper.ring_attention(**sliced, **shared, **options, axis_name="ring", layout=layout)

    return reordered(spread(on_device)(reordered(sliced, jax_hopper.to_zigzag), shared), jax_hopper.from_zigzag)
