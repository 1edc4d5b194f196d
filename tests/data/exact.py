"""Z-scores from their definition, in long double, with the errors that docs/accuracy.md allows."""

import numpy as np

from tests.support.bounds import FLOAT32_BOUND, FLOAT64_BOUND, Expected


def noise(shape, dtype=np.float32, mean=3.0, gaps=0.0, seed=0):
    """Normal values, of which the share `gaps` is NaN."""
    rng = np.random.default_rng(seed)
    values = np.asarray(mean + rng.standard_normal(shape))
    values[rng.random(shape) < gaps] = np.nan
    return values.astype(dtype)


def exact_moments(x, axis, valid):
    """Count, mean and biased variance, with the reduced axes kept. NaN where nothing is valid."""
    wide, valid = x.astype(np.float64).astype(np.longdouble), np.broadcast_to(valid, x.shape)
    count = valid.sum(axis, keepdims=True)
    with np.errstate(all="ignore"):
        mean = wide.sum(axis, where=valid, keepdims=True) / count
        return count, mean, np.square(wide - mean).sum(axis, where=valid, keepdims=True) / count


def exact_zscore(x, axis=0, ddof=0, nan_policy="propagate", *, mask=True):
    count, mean, var = exact_moments(x, axis, mask & ((x == x) | (nan_policy != "omit")))
    with np.errstate(all="ignore"):
        rstd = np.where(var == 0, 0, 1 / np.sqrt(var * count / (count - ddof)))
        rstd = np.where(count > ddof, rstd, np.nan)
        z = np.where(mask, (x.astype(np.float64) - mean) * rstd, 0)
        is_double = x.dtype.kind in "fiu" and np.result_type(x.dtype, np.float32) == np.float64
        # The reference's own mean is rounded, to long double.
        rounding = 4 * np.finfo(np.longdouble).eps * abs(mean) * rstd
        bound = FLOAT64_BOUND + rounding if is_double else FLOAT32_BOUND
        return Expected("the z-score", z, bound * (1 + abs(z)))


def exact_standardized(x, mean, std):
    with np.errstate(all="ignore"):
        y = (x.astype(np.float64).astype(np.longdouble) - mean) / np.where(std == 0, 1, std)
    return Expected("the standardized array", y, 1e-15 * abs(y))


def exact_unstandardized(y, mean, std):
    spread = y.astype(np.float64).astype(np.longdouble) * np.where(std == 0, 1, std)
    return Expected("the unstandardized array", spread + mean, 1e-15 * (abs(spread) + abs(mean)))
