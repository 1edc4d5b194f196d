"""Z-scores of float64, 64-bit integers and times, against rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

from fastnorm import moments, mvn, standardize, zscore
from tests.data.exact import noise
from tests.support.bounds import FLOAT64_BOUND, assert_same_bits

EDGE = 1.5**0.5
EPOCH = 1_700_000_000_000_000_000
BIGGEST, LEAST = np.finfo(float).max, np.finfo(float).smallest_normal


def rational_zscore(values, ddof=0):
    """Of Python numbers. Only the last square root is rounded."""
    exact = [Fraction(value) for value in values]
    mean = sum(exact) / len(exact)
    var = sum((value - mean) ** 2 for value in exact) / (len(exact) - ddof)
    signs = [(value > mean) - (value < mean) for value in exact]
    return [
        sign and sign * math.sqrt((v - mean) ** 2 / var)
        for sign, v in zip(signs, exact, strict=True)
    ]


def assert_exact(z, columns, ddof=0):
    """`z` has a column for each list of values."""
    expected = np.array([rational_zscore(column, ddof) for column in columns]).T
    assert_allclose(np.asarray(z).reshape(expected.shape), expected, FLOAT64_BOUND, FLOAT64_BOUND)


@st.composite
def floats(draw, size):
    """Anything at all, or a cluster that is a few steps of any width about any centre."""
    finite = st.floats(allow_nan=False, allow_infinity=False)
    if draw(st.integers(0, 3)) == 0:
        return draw(st.lists(finite, min_size=size, max_size=size))
    centre = math.ldexp(draw(st.floats(-1.9, 1.9)), draw(st.integers(-1021, 1022)))
    step = math.ulp(centre) * 2.0 ** draw(st.integers(0, 48))
    steps = draw(st.lists(st.integers(-9, 9), min_size=size, max_size=size))
    return [centre + step * each for each in steps]


@st.composite
def integers(draw, size, low=-(2**63), high=2**63 - 1):
    centre, reach = draw(st.integers(low, high)), 2 ** draw(st.integers(0, 64))
    near = st.integers(max(low, centre - reach), min(high, centre + reach))
    return draw(st.lists(near, min_size=size, max_size=size))


KINDS = {"f8": floats, "i8": integers, "u8": lambda size: integers(size, 0, 2**64 - 1)}


@st.composite
def tables(draw):
    """An array, and its columns as Python numbers."""
    kind, size = draw(st.sampled_from(list(KINDS))), draw(st.integers(2, 12))
    columns = draw(st.lists(KINDS[kind](size), min_size=1, max_size=3))
    return np.array(np.array(columns, kind).T, order=draw(st.sampled_from("CF"))), columns


HARD = {
    "neighbours": ([0.1 + 0.2, 0.3], "f8"),
    "small": ([1e-200, 2e-200, 3e-200], "f8"),
    "small about 0": ([-1e-200, 1e-200], "f8"),
    "large": ([1e200, 2e200, 3e200], "f8"),
    "the whole range": ([-BIGGEST, BIGGEST, BIGGEST, LEAST], "f8"),
    "largest": ([BIGGEST, np.nextafter(BIGGEST, 0), BIGGEST], "f8"),
    "largest constant": ([BIGGEST] * 3, "f8"),
    "least": ([LEAST, np.nextafter(LEAST, 1), LEAST], "f8"),
    "nanoseconds": ([EPOCH, EPOCH + 100, EPOCH + 200], "i8"),
    "astride a rounding": ([EPOCH + 128, EPOCH + 129, EPOCH + 128], "i8"),
    "all of int64": ([-(2**63), 2**63 - 1, 2**63 - 2], "i8"),
    "largest uint64": ([2**64 - 1, 2**64 - 2], "u8"),
    "int32": ([2**31 - 1, 2**31 - 2, 2**31 - 2], "i4"),
}
each_hard = pytest.mark.parametrize(("values", "dtype"), HARD.values(), ids=HARD)


@each_hard
def test_hard_values(device, values, dtype):
    x = device.put(np.array(values, dtype))
    z = device.get(zscore(x))
    assert_exact(z, [values])
    assert_allclose(device.get(zscore(x, dtype="float32")), z, 1e-7, 1e-14)
    if dtype == "f8":
        assert_same_bits(device.get(zscore(x, out=x)), z)


def test_any_finite_values(device):
    @settings(max_examples=10 if device.slow else 150)
    @given(tables(), st.integers(0, 1))
    def check(table, ddof):
        x, columns = table
        assert_exact(device.get(zscore(device.put(x), ddof=ddof)), columns, ddof)

    check()


@settings(max_examples=60)
@given(tables(), st.integers(1, 5))
def test_any_finite_values_in_any_chunks(table, rows):
    x, columns = table
    lazy = pytest.importorskip("dask.array").from_array(x, (rows, 2))
    assert_exact(zscore(lazy).compute(scheduler="sync"), columns)


@each_hard
def test_hard_values_in_chunks_of_one(values, dtype):
    lazy = pytest.importorskip("dask.array").from_array(np.array(values, dtype), 1)
    assert_exact(zscore(lazy).compute(scheduler="sync"), [values])
    assert (moments(lazy).std() == 0) == (len(set(values)) == 1)


@pytest.mark.large
@pytest.mark.parametrize("mean", [19, 21, 1e3, 1e15])
def test_long_columns(device, mean):
    """Whole steps, so that the exact sums are quick. 19 and 21 lie about where doubt begins."""
    steps = np.rint(2.0**20 * noise((300_000, 2), float, mean=0)).astype(np.int64)
    steps[:, 1] = np.arange(len(steps)) == 7  # one value apart from all the others
    step = max(2.0**-20, math.ulp(mean))
    z = device.get(zscore(device.put(mean + step * steps)))
    for column, whole in zip(z.T, steps.T, strict=True):
        size, total, squares = len(whole), int(whole.sum()), int((whole**2).sum())
        expected = (size * whole - total) / math.sqrt(size * squares - total**2)
        assert_allclose(column, expected, FLOAT64_BOUND, FLOAT64_BOUND)


def test_gaps_and_masked_values_play_no_part(device):
    for scale in (1, 2.0**-900, 2.0**900):
        x = np.array([0.1 + 0.2, nan, 0.3, 0, 0]) * scale
        x[3:] = np.inf, 1
        x, mask = device.put(x), device.put(np.arange(5) < 3)
        assert_allclose(device.get(zscore(x, 0, 0, "omit", mask=mask)), [1, nan, -1, 0, 0], 1e-15)
        assert_array_equal(device.get(zscore(x, mask=mask)), [nan, nan, nan, 0, 0])


@pytest.mark.cpu_only
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
@pytest.mark.parametrize("hard_samples", [1, 5])
def test_a_sample_has_the_same_bits_alone_beside_hard_ones_and_in_place(
    device, order, hard_samples
):
    x = np.ascontiguousarray(noise((8, 70, 3), float).transpose(order)).transpose(np.argsort(order))
    x[:hard_samples, :, 0] += 1e9
    x[6, :, 1] *= 1e200
    x[7, 5, 2] = nan
    mask = noise((8, 70, 1), seed=1) > 2
    z = zscore(x, 1, 1, mask=mask)
    assert np.isfinite(z[:7]).all()
    for at in range(8):
        assert_same_bits(zscore(x[at : at + 1], 1, 1, mask=mask[at : at + 1]), z[at : at + 1])
    assert_same_bits(zscore(x, 1, 1, mask=mask, out=np.empty(x.shape, order="F")), z)
    assert_same_bits(zscore(x, 1, 1, mask=mask, out=x), z)


def test_out_may_overlap_x_in_any_way():
    x = np.array([0.1 + 0.2, 0.3, 0.3, 0.3])
    assert_allclose(zscore(x, out=x[::-1]), rational_zscore([1, 0, 0, 0]), 1e-15)
    whole = EPOCH + np.array([0, 100, 200])
    assert_allclose(zscore(whole, out=whole.view(float)), [-EDGE, 0, EDGE], 1e-15)


@pytest.mark.parametrize("kind", ["M8[ns]", "m8[ns]", ">M8[s]"])
def test_times(kind):
    x = np.array([EPOCH, EPOCH + 100, "NaT", EPOCH + 200], object).astype(kind)
    for form in (x, list(x), np.ma.array(x)):
        assert_allclose(zscore(form, nan_policy="omit"), [-EDGE, 0, nan, EDGE], 1e-15)
    assert np.isnan(zscore(x)).all()
    with pytest.raises(TypeError, match=r"x is in .*, a unit that the result would lose"):
        moments(x)
    lazy = pytest.importorskip("dask.array").from_array(x, 1)
    assert_allclose(zscore(lazy, nan_policy="omit").compute(), [-EDGE, 0, nan, EDGE], 1e-15)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_tables_of_several_types(library):
    pd, module = pytest.importorskip("pandas"), pytest.importorskip(library)
    whole = [EPOCH, None, EPOCH + 100, EPOCH + 200]
    times = pd.to_datetime(pd.array(whole, "Int64"), utc=True)
    frame = pd.DataFrame(
        {
            "whole": pd.array(whole, "Int64"),
            "near": pd.array([float(EPOCH)] * 4, "Float64"),
            "unsigned": pd.array([2**64 - 3, None, 2**64 - 2, 2**64 - 1], "UInt64"),
            "when": times,
            "since": times - times[0],
        }
    )

    def form(columns):
        if library == "pandas":
            return frame[columns]
        table = pytest.importorskip("pyarrow").table(frame[columns])
        return module.from_arrow(table) if library == "polars" else table

    z = zscore(form(list(frame)), nan_policy="omit")
    for name in ("whole", "unsigned", "when", "since"):
        assert_allclose(np.asarray(z[name]), [-EDGE, nan, 0, EDGE], 1e-15)
    across = zscore(form(["whole", "near"]), axis=1, nan_policy="omit")
    assert_array_equal(np.asarray(across["whole"]), [0, nan, 1, 1])
    y = standardize(form(["whole"]), EPOCH + 100, 100)
    assert_array_equal(np.asarray(y["whole"]), [-1, nan, 0, 1])
    with pytest.raises(TypeError, match=r"column 'when'.*cannot be pooled"):
        zscore(form(list(frame)), axis=1)


def test_large_integers_and_an_integer_mean(device):
    x = device.put(EPOCH + np.array([0, 100, 200]))
    for mean in (EPOCH + 100, device.put(np.array([EPOCH + 100]))):
        assert device.get(standardize(x, mean, 100)).tolist() == [-1, 0, 1]
    assert device.get(standardize(x, float(EPOCH), 100)).tolist() == [0, 1, 2]
    assert device.get(standardize(device.put(np.array([float(EPOCH)])), EPOCH + 1, 1)) == -1
    assert device.get(standardize(x, np.ma.array([EPOCH + 100]), 100)).tolist() == [-1, 0, 1]
    assert_allclose(device.get(moments(x).std()), 100 / EDGE, 1e-15)


@pytest.mark.parametrize("scale", [1e-200, 1e-160, 1e200, 1.7e308])
def test_moments_that_float64_cannot_hold_give_nan(device, scale):
    x = device.put(np.array([scale, -scale]))
    halves = [moments(device.put(np.array([value]))) for value in (scale, -scale)]
    for found in (moments(x), sum(halves)):
        assert np.isnan(device.get(found.std()))
        assert np.isnan(device.get(standardize(x, found.mean, found.std()))).all()
        assert np.isnan(device.get(mvn(x, axis=0, moments=found, eps=0))).all()


def test_a_shard_whose_variance_underflows_does_not_spoil_the_others():
    assert (moments([1e-200, -1e-200]) + moments([2.0, -2.0])).std() == 2**0.5
