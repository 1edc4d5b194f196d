"""Z-scores within groups and windows, from their definition, in rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
from numpy.testing import assert_allclose


def score_among(value, others, weights=None, ddof=0):
    """Only the last square root is rounded."""
    pairs = [(x, w) for x, w in zip(others, weights or [1] * len(others), strict=True) if w]
    count = sum(Fraction(w) for _, w in pairs)
    if count <= ddof or not all(math.isfinite(x) for x in [value, *(x for x, _ in pairs)]):
        return math.nan
    mean = sum(Fraction(x) * Fraction(w) for x, w in pairs) / count
    var = sum((Fraction(x) - mean) ** 2 * Fraction(w) for x, w in pairs) / (count - Fraction(ddof))
    gap = Fraction(value) - mean
    return math.copysign(math.sqrt(gap**2 / var), (gap > 0) - (gap < 0)) if var else 0.0


def by_groups(x, keys=None, weights=None, ddof=0, omits=False):
    x = np.asarray(x).tolist()
    keys = [0] * len(x) if keys is None else np.asarray(keys).tolist()
    weights = [1] * len(x) if weights is None else np.asarray(weights).tolist()
    z = []
    for value, key in zip(x, keys, strict=True):
        own = [at for at, k in enumerate(keys) if k == key and (x[at] == x[at] or not omits)]
        z.append(score_among(value, [x[at] for at in own], [weights[at] for at in own], ddof))
    return np.array(z)


def over_windows(x, window, center=False, min_count=None, ddof=0, omits=False, at=None):
    """`at` picks the positions to score."""
    x, is_expanding = np.asarray(x).tolist(), window == "expanding"
    least = min_count if min_count is not None else 1 if is_expanding else window
    after = (window - 1) // 2 if center else 0
    z = []
    for place in range(len(x)) if at is None else at:
        stop = place + after + 1
        own = x[0 if is_expanding else max(stop - window, 0) : stop]
        own = [value for value in own if value == value or not omits]
        z.append(score_among(x[place], own, None, ddof) if len(own) >= least else math.nan)
    return np.array(z)


def assert_within(z, exact, bound=1e-14):
    assert_allclose(np.asarray(z, float), exact, bound, bound)


def hard_series(length, seed=0):
    """By name. Each is float64, or of 64-bit integers."""
    rng = np.random.default_rng(seed)
    noise, at = rng.standard_normal(length), np.arange(length)
    return {
        "noise": noise,
        "offset": 1e12 + noise,
        "spikes": np.where(at % 50 == 0, 1e9, noise),
        "spikes over a trend": np.where(at % 100 == 0, 1e15, at * 0.1),
        "fading": noise * np.geomspace(1e6, 1e-3, length),
        "stuck": np.where(at % 100 < 3, noise, 0.1),
        "neighbours": 0.3 + np.spacing(0.3) * rng.integers(0, 2, length),
        "whole range": noise * np.geomspace(1e-307, 1e307, length),
        "huge": np.finfo(float).max * rng.uniform(-1, 1, length),
        "zeros and tiny": np.where(at % 7 == 0, 3e-308, 0.0),
        "integers": 2**62 + rng.integers(0, 5, length),
        "unsigned": np.uint64(2**64 - 9) + rng.integers(0, 5, length).astype(np.uint64),
    }
