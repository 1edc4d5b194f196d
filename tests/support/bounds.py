"""Judges of a result against an exact value: per element, or in the 2-norm."""

from dataclasses import dataclass

import numpy as np

try:
    from ml_dtypes import finfo
except ImportError:
    from numpy import finfo

FLOAT32_BOUND = 1e-6
FLOAT64_BOUND = 1e-14


def unexcused_error(actual, exact):
    """|actual - exact|, less what every bound allows: one rounding, and float32's underflow.

    It is infinite where just one of the two is NaN.
    """
    info = finfo(actual.dtype)
    wide = np.longdouble if actual.dtype == np.float64 else exact.dtype.type
    with np.errstate(all="ignore"):
        value, exact = actual.astype(wide), exact.astype(wide, copy=False)
        if (infinite := np.isinf(value)).any():
            # Rounding overflows as if infinity were the next power of two.
            limit = np.ldexp(wide(1), info.maxexp)
            value = np.clip(value, -limit, limit)
            exact = np.where(infinite, np.clip(exact, -limit, limit), exact)
        # Below a power of two the gap is halved, so take the gap on the exact value's side.
        beside = np.maximum(abs(np.nextafter(value, exact)), wide(info.smallest_normal))
        excused = np.ldexp(wide(1), np.frexp(beside)[1] - info.nmant - 2)
        if actual.dtype.name in ("float32", "bfloat16"):
            excused += np.finfo(np.float32).smallest_normal
        error = np.maximum(abs(value - exact) - excused, 0)
        if np.isnan(error).any():
            agree = (np.isnan(value) & np.isnan(exact)) | (value == exact)
            error = np.where(agree, 0, np.where(np.isnan(error), np.inf, error))
    return error


def two_norm(values):
    largest = abs(values).max(initial=0)
    if not 0 < largest < np.inf:
        return largest
    return largest * np.sqrt(np.square(values / largest).sum())


@dataclass(frozen=True)
class Expected:
    """An exact value, and the error that each of its elements may have."""

    name: str
    value: np.ndarray
    slack: np.ndarray

    def check(self, actual):
        __tracebackhide__ = True
        actual = np.asarray(actual)
        assert actual.shape == self.value.shape, (
            f"{self.name} has shape {actual.shape}, not {self.value.shape}"
        )
        with np.errstate(all="ignore"):
            if actual.itemsize > 2 and self.allows(abs(actual - self.value)):
                return  # No excuse is needed, and this is much quicker.
        self.judge(actual, unexcused_error(actual, self.value))

    def allows(self, error):
        return np.all(error <= self.slack) and np.all(np.isfinite(error))

    def judge(self, actual, error):
        __tracebackhide__ = True
        slack = np.where(np.isfinite(self.slack), self.slack, 0)
        if (wrong := error > slack).any():
            with np.errstate(all="ignore"):
                ratio = np.where(wrong, error / slack, 0)
            raise AssertionError(
                f"{self.name}: {wrong.sum()} of {wrong.size} values are out of bounds, by up to "
                f"{ratio.max():.3g} times; {self.worst(actual, ratio)}"
            )

    def worst(self, actual, error):
        at = tuple(map(int, np.unravel_index(error.argmax(), error.shape)))
        return f"at {at} it is {float(actual[at])!r}, not {float(self.value[at])!r}"


class ExpectedInNorm(Expected):
    """An exact value, and the 2-norm that its error may have."""

    def allows(self, error):
        return super().allows(two_norm(error))

    def judge(self, actual, error):
        __tracebackhide__ = True
        if not self.allows(error):
            with np.errstate(all="ignore"):
                ratio = two_norm(error) / self.slack
            raise AssertionError(
                f"{self.name}: the error is {ratio:.3g} times its bound; "
                f"{self.worst(actual, error)}"
            )


def assert_same_bits(actual, expected, name="the result"):
    __tracebackhide__ = True
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    bits = f"u{actual.itemsize}"
    if (differs := actual.view(bits) != expected.view(bits)).any():
        at = tuple(map(int, np.argwhere(differs)[0]))
        raise AssertionError(
            f"{name}: {differs.sum()} of {differs.size} values differ; "
            f"at {at} it is {float(actual[at])!r}, not {float(expected[at])!r}"
        )
