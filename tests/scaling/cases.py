"""Sharded calls, each with the collectives that it may take and the operands that a device should get."""

import collections
import contextlib
import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_hopper
from tests.attention.cases import coin, documents, dropout

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
# The kinds of the axes "data" and "model", and those that a `shard_map` round the call makes manual.
STYLES = {
    "Auto": ((AUTO, AUTO), ()),
    "Auto without set_mesh": ((AUTO, AUTO), ()),
    "Explicit": ((EXPLICIT, EXPLICIT), ()),
    "shard_map": ((EXPLICIT, EXPLICIT), ("data", "model")),
    "Explicit and Auto": ((EXPLICIT, AUTO), ()),
    "manual and Auto": ((AUTO, AUTO), ("data",)),
    "manual and Explicit": ((EXPLICIT, EXPLICIT), ("data",)),
}
HEADS, QUERIES, ANY = P("data", None, "model"), P("data", "model"), None


@dataclasses.dataclass
class Case:
    function: object  # Takes the arrays and `implementation` by name.
    grid: tuple
    arrays: dict  # An array and its spec, by name. The result is sharded as the first, or as `result`.
    shard: tuple  # The sizes of the first two operands on one device.
    forward: set | None = frozenset()
    backward: set | None = frozenset()
    result: P | None = None

    reference = "xla"

    def results(self, function, primals, others):
        output, pullback = jax.vjp(lambda primals: function({**primals, **others}), primals)
        return output, pullback(output)[0]

    def split(self, arrays):
        floats = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        return floats, {name: x for name, x in arrays.items() if name not in floats}

    @functools.cached_property
    def on_one_device(self):
        results = functools.partial(self.results, lambda arrays: self.function(**arrays, implementation=self.reference))
        return jax.jit(results)(*self.split({name: x for name, (x, _) in self.arrays.items()}))

    @contextlib.contextmanager
    def sharded(self, style, implementation=None, devices=None):
        """The jitted forward pass, both passes, and their arguments."""
        kinds, manual = STYLES[style]
        devices = (devices or jax.devices("cpu"))[: np.prod(self.grid)]
        grid = self.grid if len(devices) > 1 else (1, 1)
        mesh = jax.sharding.Mesh(np.reshape(devices, grid), ("data", "model"), kinds)
        specs = {name: spec for name, (_, spec) in self.arrays.items()}
        result = self.result or next(iter(specs.values()))

        def function(arrays):
            says = {"out_sharding": result} if self.result and style == "Explicit" else {}
            return self.function(**arrays, **says, implementation=implementation)

        if manual:
            ins, out = jax.tree.map(lambda spec: P(*(x if x in manual else None for x in spec)), (specs, result))
            function = jax.shard_map(function, mesh=mesh, axis_names=set(manual), in_specs=(ins,), out_specs=out)
        placed = self.split({name: place(x, NamedSharding(mesh, spec)) for name, (x, spec) in self.arrays.items()})
        like = NamedSharding(mesh, result), {name: x.sharding for name, x in placed[0].items()}
        with contextlib.nullcontext() if "without" in style else jax.set_mesh(mesh):
            forward = jax.jit(lambda primals, others: function({**primals, **others}), out_shardings=like[0])
            yield forward, jax.jit(functools.partial(self.results, function), out_shardings=like), placed


def place(array, sharding):
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def collectives(compiled):
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return collections.Counter(re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text()))


def normal(*shape, spread=1.0, dtype=jnp.bfloat16, seed=0):
    return (spread * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def _attention(heads, key_heads, query_spec, key_spec, **more):
    shapes = {"query": (heads, query_spec), "key": (key_heads, key_spec), "value": (key_heads, key_spec)}
    return {name: (normal(4, 24, n, 64, seed=len(name) + ord(name[0])), s) for name, (n, s) in shapes.items()} | more


def _product(left_spec, right_spec, **more):
    return {"a": (normal(4, 16, 32), left_spec), "b": (normal(32, 64, spread=0.2), right_spec), **more}


def _flat_heads(query, **options):
    """Four shards of two heads: XLA then splits one mesh axis between the heads and their columns."""
    return jax_hopper.attention(*[query.reshape(4, 24, 2, 64)] * 3, **options).reshape(query.shape)


def _mapped(query, key, value, **options):
    attend = functools.partial(jax_hopper.attention, **options)
    return jax.vmap(attend, (0, None, None))(query, key[0], value[0])


def _with_mods(table, gates, **arguments):
    def score_mod(score, b, h, q, k):
        return score * jax.nn.sigmoid(gates[b, k] + gates[b, q]) + table[h, k - q]

    return jax_hopper.attention(**arguments, score_mod=score_mod, mask_mod=lambda b, h, q, k: k <= q + 2 * h - b)


def _captured(table_spec, gates_spec):
    return {
        "table": (normal(4, 47, dtype=np.float32), table_spec),
        "gates": (normal(4, 24, dtype=np.float32), gates_spec),
    }


CAUSAL = functools.partial(jax_hopper.attention, is_causal=True)
GELU = functools.partial(jax_hopper.matmul, activation="gelu")
SUM = {"all-reduce"}
_IDS = np.stack([documents(*lengths) for lengths in ((24,), (5, 19), (10, 10, -4), (-1, 23))])
_LENGTHS = np.array([24, 5, 13, 0], np.int32)
_EXPERTS = {"lhs": (normal(48, 32), P("data")), "rhs": (normal(3, 32, 64, spread=0.2), P(None, None, "model"))}

CASES = {
    "batch and heads": Case(CAUSAL, (2, 2), _attention(4, 2, HEADS, HEADS), ((2, 24, 2, 64), (2, 24, 1, 64))),
    "masks and segments": Case(
        CAUSAL,
        (4, 2),
        _attention(4, 2, HEADS, HEADS, mask=(coin(4, 4, 24, 24), P("data", "model")), segment_ids=(_IDS, P("data"))),
        ((1, 24, 2, 64), (1, 24, 1, 64)),
    ),
    "wide segment ids": Case(
        CAUSAL,
        (2, 2),
        _attention(2, 2, HEADS, HEADS, segment_ids=(_IDS.astype(np.uint32), P("data"))),
        ((2, 24, 1, 64), (2, 24, 1, 64)),
    ),
    "one key head": Case(
        CAUSAL, (2, 4), _attention(4, 1, HEADS, P("data")), ((2, 24, 1, 64), (2, 24, 1, 64)), backward=SUM
    ),
    "fewer key heads than shards": Case(
        CAUSAL, (2, 4), _attention(8, 2, HEADS, P("data")), ((2, 24, 2, 64), (2, 24, 1, 64)), backward=SUM
    ),
    "shards that cut groups of heads": Case(
        CAUSAL, (2, 2), _attention(12, 3, HEADS, P("data")), ((2, 24, 6, 64), (2, 24, 3, 64)), backward=SUM
    ),
    "key heads on fewer axes": Case(
        CAUSAL,
        (2, 4),
        _attention(8, 2, P(None, None, ("data", "model")), P(None, None, "data")),
        ((4, 24, 1, 64), (4, 24, 1, 64)),
        backward=SUM,
    ),
    "replicated bias, sinks and scale": Case(
        jax_hopper.attention,
        (4, 1),
        _attention(
            *(2, 2, P("data"), P("data")),
            bias=(normal(2, 24, 24), P()),
            sinks=(normal(2, dtype=np.float32), P()),
            scale=(np.array(0.2, np.float32), P()),
        ),
        ((1, 24, 2, 64), (1, 24, 2, 64)),
        backward=SUM,
    ),
    "dropout": Case(
        functools.partial(jax_hopper.attention, **dropout(broadcast_dropout=False)),
        (2, 2),
        _attention(2, 2, HEADS, HEADS),
        ((2, 24, 1, 64), (2, 24, 1, 64)),
    ),
    "vmap": Case(
        _mapped,
        (2, 2),
        _attention(2, 2, HEADS, P(None, None, "model")),
        ((2, 24, 1, 64), (1, 24, 1, 64)),
        backward=SUM,
    ),
    "queries beside whole keys": Case(
        functools.partial(CAUSAL, local_window_size=(9, 0), **dropout(broadcast_dropout=False)),
        (2, 2),
        _attention(
            2, 1, QUERIES, P("data"), bias=(normal(24, 24), P("model")), query_seq_lengths=(_LENGTHS, P("data"))
        ),
        ((2, 12, 2, 64), (2, 24, 1, 64)),
        backward=SUM,
    ),
    "functions": Case(
        _with_mods,
        (2, 2),
        _attention(4, 2, HEADS, HEADS, **_captured(P("model"), P("data"))),
        ((2, 24, 2, 64), (2, 24, 1, 64)),
        backward=SUM,
    ),
    "functions of sharded queries": Case(
        _with_mods,
        (2, 2),
        _attention(4, 2, QUERIES, P("data"), **_captured(P(), P("data"))),
        ((2, 12, 4, 64), (2, 24, 2, 64)),
        backward=SUM,
    ),
    "sequence and head size": Case(
        CAUSAL,
        (2, 2),
        _attention(2, 2, P(None, "data", None, "model"), HEADS),
        ((4, 12, 1, 64), (4, 24, 1, 64)),
        ANY,
        ANY,
    ),
    "part of a mesh axis": Case(
        _flat_heads, (2, 4), {"query": (normal(4, 24, 128, spread=0.3), HEADS)}, ((2, 24, 1, 64),) * 2, ANY, ANY
    ),
    "rows": Case(
        GELU,
        (2, 2),
        _product(P("data", "model"), P(), bias=(normal(64), P())),
        ((2, 8, 32), (32, 64)),
        backward=SUM,
    ),
    "columns": Case(
        GELU,
        (2, 4),
        _product(P("data"), P(None, "model"), b_scale=(normal(64, dtype=np.float32), P("model"))),
        ((2, 16, 32), (32, 16)),
        backward=SUM,
        result=HEADS,
    ),
    "depth": Case(
        jax_hopper.matmul, (2, 2), _product(HEADS, P("model")), ((2, 16, 16), (16, 64)), SUM, SUM, result=P("data")
    ),
    "depth before a bias and an activation": Case(
        GELU,
        (2, 4),
        _product(HEADS, P("model"), bias=(normal(64), P())),
        ((2, 16, 8), (8, 64)),
        *(SUM, SUM, P("data")),
    ),
    "depth before a gate": Case(
        lambda a, b, up, **options: jax_hopper.gated_matmul(a, b, up, **options),
        (2, 2),
        _product(HEADS, P("model"), up=(normal(32, 64, spread=0.2, seed=1), P("model"))),
        ((2, 16, 16), (16, 64)),
        *(SUM, SUM, P("data")),
    ),
    "depth of packed weights before a function": Case(
        functools.partial(jax_hopper.gated_matmul, activation=lambda gate, up: jax.nn.softplus(gate) * (up + 1)),
        (2, 2),
        {"x": (normal(4, 16, 32), HEADS), "w_gate": (normal(32, 2, 64, spread=0.2), P("model"))},
        ((2, 16, 16), (16, 2, 64)),
        *(SUM, SUM, P("data")),
    ),
    "columns of packed weights": Case(
        functools.partial(jax_hopper.gated_matmul, transpose_w=True),
        (2, 2),
        {"x": (normal(4, 16, 32), P("data")), "w_gate": (normal(2, 64, 32, spread=0.2), P(None, "model"))},
        ((2, 16, 32), (2, 32, 32)),
        backward=SUM,
        result=HEADS,
    ),
    "weights sharded on the batch's axis": Case(
        jax_hopper.matmul,
        (2, 2),
        _product(P("data"), P("data", "model")),
        ((2, 16, 32), (32, 32)),
        *({"all-gather"}, ANY, HEADS),
    ),
    "ragged rows and columns": Case(
        jax_hopper.ragged_dot,
        (4, 2),
        _EXPERTS | {"group_sizes": (np.array([9, 0, 33], np.int32), P())},
        ((12, 32), (3, 32, 32)),
        backward=SUM,
        result=P("data", "model"),
    ),
}
_IN_SHARD_MAP = ("batch and heads", "masks and segments", "one key head", "replicated bias, sinks and scale", "columns")
PAIRS = [
    *((name, style) for name in CASES for style in ("Auto", "Explicit") if name != "part of a mesh axis"),
    *((name, "shard_map") for name in (*_IN_SHARD_MAP, "rows")),
    *(("batch and heads", style) for style in STYLES if " " in style),
    ("part of a mesh axis", "Auto"),
    ("replicated bias, sinks and scale", "Explicit and Auto"),
    ("fewer key heads than shards", "manual and Explicit"),
]
