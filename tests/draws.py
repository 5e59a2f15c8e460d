"""What the random calls of every op are drawn with."""

import numpy as np

# Of scores or of operands. The NumPy references then take about a second.
MOST_ELEMENTS = 3_000_000


def chance(rng, probability):
    return bool(rng.random() < probability)


def one_of(rng, *choices):
    return choices[rng.integers(len(choices))]


def length(rng, least, most):
    """Each doubling is as likely as any other, and one draw in three is moved to within one of a tile's edge."""
    drawn = int(np.exp(rng.uniform(np.log(least), np.log(most + 1))))
    if drawn > 32 and chance(rng, 1 / 3):
        drawn = 64 * round(drawn / 64) + int(rng.integers(-1, 2))
    return min(max(drawn, least), most)
