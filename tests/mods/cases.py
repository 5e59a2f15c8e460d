"""Calls with a `score_mod` or a `mask_mod`. Each is a function, so that collecting the tests draws no arrays."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.mods.judge import Case

EXACT = {"dtype": np.float32, "precision": "highest"}


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(dtype)


def causal(b, h, q, k):
    return q >= k


def learned(slopes, table, gates, gain):
    """Arrays by head, by distance, by key and by query, and a single number."""

    def score_mod(score, b, h, q, k):
        gated = score * jax.nn.sigmoid(gates[b, k]) * jax.nn.softplus(gates[b, q] * gain)
        return gated - slopes[h] * jnp.abs(q - k) / 64 + table[h, jnp.clip(k - q, -40, 40) + 40]

    return {"score_mod": score_mod, "mask_mod": lambda b, h, q, k: (k <= q + 20 * h) & (k > q - 70 - b)}


def relative(table):
    def score_mod(score, b, h, q, k):
        return score + table[h, k - q + table.shape[1] // 2]

    return {"score_mod": score_mod, "mask_mod": lambda b, h, q, k: q + 90 >= k}


def learned_arrays(batch=2, heads=2, length=150):
    return {"slopes": normal(heads), "table": normal(heads, 81), "gates": normal(batch, length), "gain": normal()}


def _with_padding():
    """The function alone hides the NaN, in partial blocks and in empty ones."""
    lengths, call = np.array([70, 131]), {"T": 140, "S": 200}

    def mods(lengths):
        return {"mask_mod": lambda b, h, q, k: (k < lengths[b]) & (k % 50 != 7) & (q != 3)}

    case = Case(mods, {"lengths": lengths}, call)
    for name in ("key", "value"):
        case.primals[name][(np.arange(200) >= lengths[:, None]) | (np.arange(200) % 50 == 7)] = np.nan
    case.primals["query"][:, 3] = case.cotangents["output"][:, 3] = np.nan
    return case


def _undefined_where_hidden(factors):
    return {"score_mod": lambda score, b, h, q, k: score * jnp.sqrt(q - k + 1.0) / factors[q] / 8}


def _out_of_range(table, rows):
    """Negative indices count from the end. Others are clamped, or filled where JAX fills."""

    def score_mod(score, b, h, q, k):
        filled = jnp.take(table, q - 2 * k, fill_value=0.5)
        return score + filled + jnp.take(table, (q - k) * 40_000, mode="clip") + rows[b + 7][1:][jnp.clip(k - q, -3, 2)]

    return {"score_mod": score_mod}


def _by_way_of_arrays(ends, points):
    def score_mod(score, b, h, q, k):
        gain, _ = points[b, h]
        return score * gain + jnp.linalg.norm(points[b, q]) * jnp.cumsum(points[b, :, 0])[k] / 9

    def mask_mod(b, h, q, k):
        return (jnp.searchsorted(ends, q, side="right") == (k >= ends).sum()) | jnp.isin(k, ends)

    return {"score_mod": score_mod, "mask_mod": mask_mod}


def shifting_whole_rows(**options):
    """Every pair reads the table's last entry."""

    def mods(table):
        return {"score_mod": lambda s, b, h, q, k: s + table[jnp.clip(q - k + 70, 0, 2)]}

    return Case(mods, {"table": normal(3)}, {"batch": (1,), "T": 70, "S": 66, **options})


CASES = {
    "arrays for each position": lambda: Case(
        _by_way_of_arrays, {"ends": np.array([9, 30, 50]), "points": normal(2, 50, 2)}, {"T": 50, **EXACT}
    ),
    "learned": lambda: Case(learned, learned_arrays(length=70), {"T": 70, "K": 1, "return_residual": True}),
    "a term so large that rows are shifted": lambda: Case(
        relative, {"table": normal(2, 512) + np.float32([[4096], [0]])}, {"batch": (1,), "T": 256, "K": 1}
    ),
    "learned, float32": lambda: Case(learned, learned_arrays(1, length=90), {"batch": (), "T": 90, **EXACT}),
    "with every other option": lambda: Case(
        lambda: {
            "score_mod": lambda s, b, h, q, k: 3 * jnp.tanh(s / 3) + (q - k) % 3,
            "mask_mod": lambda b, h, q, k: (q + k) % 5 > 0,
        },
        call={
            **{
                "batch": (1,),
                "T": 70,
                "S": 130,
                "query_offset": np.array([50]),
                "local_window_size": (60, 5),
                "softcap": 4.0,
            },
            **{"bias": normal(2, 70, 130), "sinks": normal(2), "scale": np.array(0.3, np.float32)},
            **{"mask": normal(70, 130) > -1, "key_value_seq_lengths": np.array([120]), **EXACT},
        },
    ),
    "bias by key, two batch axes": lambda: Case(
        lambda gains: {"score_mod": lambda s, b, h, q, k: s * gains[h, b]},
        {"gains": normal(1, 6)},
        {"batch": (2, 3), "N": 1, "T": 40, "bias": normal(40), **EXACT},
    ),
    "chosen blocks": lambda: Case(
        lambda chosen: {"mask_mod": lambda b, h, q, k: chosen[b, h, q // 64, k // 32]},
        {"chosen": normal(2, 2, 3, 6) > 0.3},
        {"T": 192, "dtype": np.float16},
    ),
    "padding": _with_padding,
    "undefined where hidden": lambda: Case(
        _undefined_where_hidden,
        {"factors": 1 + normal(100) ** 2},
        {"batch": (1,), "N": 1, "T": 100, "is_causal": True, "query_seq_lengths": np.array([100]), **EXACT},
    ),
    "indices out of range": lambda: Case(
        _out_of_range, {"table": normal(9), "rows": normal(2, 4)}, {"batch": (1,), "N": 1, "T": 70, **EXACT}
    ),
    "masks by its score": lambda: Case(
        lambda: {"score_mod": lambda s, b, h, q, k: jnp.where(q > k, s * 2, -jnp.inf)},
        call={"batch": (1,), "T": 70, "return_residual": True},
    ),
    "shifts whole rows": shifting_whole_rows,
    "shifts whole rows, beside sinks": lambda: shifting_whole_rows(sinks=normal(2), return_residual=True),
    "constant results": lambda: Case(
        lambda: {"score_mod": lambda *_: 1.0, "mask_mod": lambda *_: True}, call={"batch": (1,), "T": 70}
    ),
    "shared table, custom derivative": lambda: Case(
        lambda steps: {"score_mod": lambda s, b, h, q, k: jax.nn.relu(s) + _straight_through(steps[(q > k) * 1] * s)},
        {"steps": normal(2, dtype=jnp.bfloat16)},
        {"batch": (1,), "T": 70},
    ),
    "a term beside a custom derivative that reads the score": lambda: Case(
        lambda: {"score_mod": lambda s, b, h, q, k: _damped(s) + 0.1 * (k - q)}, call={"batch": (1,), "T": 70, **EXACT}
    ),
    "a term whose own custom derivative reads the score": lambda: Case(
        lambda terms: {"score_mod": lambda s, b, h, q, k: _gated_sum(s, terms[k])},
        {"terms": normal(70)},
        {"batch": (1,), "T": 70, **EXACT},
    ),
}

_damped = jax.custom_jvp(lambda x: x)
_damped.defjvps(lambda tangent, _, x: tangent * (1 - jnp.tanh(x) ** 2))
_gated_sum = jax.custom_jvp(lambda x, y: x + y)
_gated_sum.defjvps(lambda tangent, *_: tangent, lambda tangent, _, x, y: tangent * jnp.tanh(x))


@jax.custom_jvp
def _straight_through(x):
    return x * 0.5


_straight_through.defjvps(lambda tangent, *_: tangent)
