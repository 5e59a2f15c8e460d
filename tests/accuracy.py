"""The parts of the accuracy rule that every op shares."""

import jax
import jax.numpy as jnp
import numpy as np


def last_place(values, dtype):
    with np.errstate(divide="ignore"):
        return 2.0 ** np.floor(np.log2(np.abs(values))) * float(jnp.finfo(dtype).eps)


def allowed_error(want, naive, dtype, factor=2):
    """Where the naive program overflows, it earns no allowance."""
    naive_error = np.nan_to_num(np.abs(naive - want), nan=0, posinf=0).max(initial=0)
    return factor * naive_error + last_place(np.abs(want).max(initial=0), dtype)


def gradients(function):
    def of_all(*arrays):
        return jax.grad(lambda arrays: (function(*arrays).astype(jnp.float32) ** 2).sum())(arrays)

    return of_all


def assert_close(got, want):
    """For two 16-bit programs, where a fault would be a wrong route through JAX and not a wrong rounding."""
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        assert np.linalg.norm(ours - theirs) <= 1.5e-2 * np.linalg.norm(theirs)
