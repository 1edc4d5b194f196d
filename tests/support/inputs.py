"""Types, memory orders and values for test arrays.

A source of values is a function of (rng, shape). For x and dy the shape is (statistics, length):
each row becomes the values of one statistic.
"""

from functools import cache

import numpy as np

F16, F32, F64 = map(np.dtype, (np.float16, np.float32, np.float64))
try:
    import ml_dtypes
except ImportError:
    BF16 = None
else:
    BF16 = np.dtype(ml_dtypes.bfloat16)


def available(*dtypes):
    return [dtype for dtype in dtypes if dtype is not None]


FLOATS = available(F16, BF16, F32, F64)


def cast(values, dtype):
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(dtype)


def in_order(array, order):
    """A dense copy whose axes lie in memory in this order, outermost first."""
    return array.transpose(order).copy().transpose(np.argsort(order))


def memory_order(array):
    return [a for a in np.argsort([-abs(s) for s in array.strides]) if array.shape[a] > 1]


@cache
def noise(mean=0.0, scale=1.0):
    return lambda rng, shape: mean + scale * rng.standard_normal(shape)


unit_noise = noise()


@cache
def uniform(low, high):
    return lambda rng, shape: rng.uniform(low, high, shape)


def constant(value):
    return noise(value, 0.0)


def varied(rng, shape):
    """Each statistic has its own mean and scale, so that using a neighbour's shows."""
    each = (shape[0], 1)
    return rng.uniform(-4, 4, each) + rng.uniform(0.5, 2, each) * rng.standard_normal(shape)


@cache
def outlier(size, at, mean=0.0):
    """Unit noise, but for the values that `at` picks: an index, or (start, stop, step)."""

    def values(rng, shape):
        x = noise(mean)(rng, shape)
        x[:, slice(*at) if isinstance(at, tuple) else at % shape[1]] = size
        return x

    return values


@cache
def drift(span):
    return lambda rng, shape: np.linspace(0, span, shape[1]) + rng.standard_normal(shape)


@cache
def step(height, after):
    """Unit noise that is `height` higher for the first fraction `after` of its length."""
    return lambda rng, shape: (
        height * (np.arange(shape[1]) < after * shape[1]) + rng.standard_normal(shape)
    )


@cache
def two_valued(common, rare, share):
    """Equal terms round the same way, so that errors in a sum add up and never cancel."""
    return lambda rng, shape: np.where(rng.random(shape) < share, rare, common)


def heavy_tailed(rng, shape):
    return np.minimum(rng.lognormal(0, 2.5, shape), 6e4)


@cache
def mixed(*sources):
    """The statistics take turns among the sources."""

    def values(rng, shape):
        x = np.empty(shape)
        for i, source in enumerate(sources):
            x[i :: len(sources)] = source(rng, x[i :: len(sources)].shape)
        return x

    return values


@cache
def random_mask(varies, share=0.7):
    """A mask that varies along these axes of x and is broadcast along the others."""
    return lambda rng, shape: (
        rng.random([size if i in varies else 1 for i, size in enumerate(shape)]) < share
    )


@cache
def padding(side):
    """The mask of an (N, C, T) batch of sequences of unequal length, padded on one side."""

    def mask(rng, shape):
        lengths = rng.integers(1, shape[2] + 1, (shape[0], 1, 1))
        positions = np.arange(shape[2])
        return (positions if side == "right" else positions[::-1]) < lengths

    return mask
