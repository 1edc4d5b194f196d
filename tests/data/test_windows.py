"""Z-scores over moving windows, of plain arrays."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_array_equal

from fastnorm import zscore
from tests.data.exact import noise
from tests.data.rational import assert_within, hard_series, over_windows
from tests.data.test_exact import floats
from tests.support.bounds import assert_same_bits
from tests.support.problems import each

HARD = hard_series(260)


def scored(device, x, *arguments, mask=None, **options):
    mask = mask if mask is None else device.put(mask)
    return device.get(zscore(device.put(np.asarray(x)), *arguments, mask=mask, **options))


@each("name", HARD)
@pytest.mark.parametrize(("window", "center"), [(2, False), (7, True), (100, False)])
def test_each_window_is_exact_alone(name, window, center, device):
    z = scored(device, HARD[name], window=window, center=center)
    assert_within(z, over_windows(HARD[name], window, center))


@given(st.data())
@settings(max_examples=40)
def test_any_values_and_options(device, data):
    x = [value for size in (6, 7) for value in data.draw(floats(size))]
    for at in data.draw(st.sets(st.integers(0, len(x) - 1), max_size=4)):
        x[at] = data.draw(st.sampled_from([nan, nan, inf]))
    window = data.draw(st.integers(1, 30) | st.just("expanding"))
    center = window != "expanding" and data.draw(st.booleans())
    least = data.draw(st.none() | st.integers(0, 5 if window == "expanding" else window))
    ddof, omits = data.draw(st.sampled_from([0, 1, 2.5])), data.draw(st.booleans())
    policy = "omit" if omits else "propagate"
    z = scored(device, x, 0, ddof, policy, window=window, center=center, min_count=least)
    assert_within(z, over_windows(x, window, center, least, ddof, omits))


@each("window", [511, 2048, 2049, 4500, 7000, "expanding"])
@each("name", ["offset", "whole range", "integers"])
def test_windows_longer_than_a_section(window, name, device):
    x, at = hard_series(9000)[name], [0, 2047, 2048, 4499, 4500, 6999, 8999]
    center = window in (2049, 7000)
    z = scored(device, x, window=window, center=center, min_count=1)
    bound = 1e-14 * (len(x) if window == "expanding" else window) / 100
    assert_within(z[at], over_windows(x, window, center, 1, at=at), bound)


@each("window", [1, 4, 5, 300, 2500, 10**30])
@each("center", [False, True])
def test_windows_lie_where_pandas_puts_them(window, center, device):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(noise((5300, 5), np.float64, gaps=0.1))
    least = min(window, 3)
    rolling = frame.rolling(min(window, 10**6), least, center)
    z = scored(
        device, frame.to_numpy(), 0, 1, "omit", window=window, center=center, min_count=least
    )
    assert_within(z, (frame - rolling.mean()) / rolling.std(), 1e-7)


def test_a_nan_spoils_only_its_own_windows(device):
    x = [1, 2, nan, 4, 6, 6]
    assert_array_equal(scored(device, x, window=2), [nan, 1, nan, nan, 1, 0])
    assert_array_equal(scored(device, x, 0, 0, "omit", window=3, min_count=1)[:4], [0, 1, nan, 1])
    with pytest.raises(ValueError, match="holds NaN"):
        scored(device, x, 0, 0, "raise", window=2)


def test_no_value_affects_a_window_that_it_has_left(device):
    x = noise(3000, np.float64)
    before = scored(device, x, window=20)
    for value in (1e300, 1e-300, nan, inf):
        x[1000] = value
        z = scored(device, x, window=20)
        assert_same_bits(np.delete(z, range(1000, 1020)), np.delete(before, range(1000, 1020)))


def test_masked_positions_are_gaps_that_give_0(device):
    x, valid = noise((90, 9), np.float64), noise((90, 1)) > 2.5
    gaps = scored(device, np.where(valid, x, nan), 0, 0, "omit", window=6, min_count=2)
    z = scored(device, np.where(valid, x, inf), window=6, min_count=2, mask=valid.astype(np.int32))
    assert_same_bits(z, np.where(valid, gaps, 0))


@each("window", [3, 700, "expanding"])
def test_windows_run_within_each_group(window, device):
    x = noise((3000, 3), np.float64, gaps=0.05)
    keys = np.random.default_rng(0).geometric(0.3, len(x)).astype(float)
    keys[::17] = nan
    z = scored(device, x, 0, 1, "omit", window=window, min_count=2, by=keys)
    assert np.isnan(z[::17]).all()
    for key in np.unique(keys[keys == keys]):
        alone = scored(device, x[keys == key], 0, 1, "omit", window=window, min_count=2)
        assert_same_bits(z[keys == key], alone)


def test_in_place(device):
    x = device.put(noise((700, 5)))
    expected = device.get(zscore(x, window=9))
    assert zscore(x, window=9, out=x) is x
    assert_same_bits(device.get(x), expected)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"window": 0}, ValueError, "at least 1"),
        ({"window": 2.0}, TypeError, "must be an integer"),
        ({"window": True}, TypeError, "must be an integer"),
        ({"window": "7D"}, ValueError, "count of positions"),
        ({"window": "expanding", "center": True}, ValueError, "no centre"),
        ({"window": 3, "min_count": 4}, ValueError, "min_count is 4"),
        ({"window": 3, "min_count": -1}, ValueError, "min_count is -1"),
        ({"center": True}, TypeError, "window is not"),
        ({"min_count": 1}, TypeError, "window is not"),
        ({"window": 2, "axis": None}, ValueError, "exactly one reduced axis"),
        ({"window": 2, "weights": [1, 1, 1]}, TypeError, "weights and window"),
    ],
)
def test_bad_options_leave_out_as_it_was(options, error, words):
    out = np.full((3, 2), 7.0)
    with pytest.raises(error, match=words):
        zscore(np.ones((3, 2)), out=out, **options)
    assert (out == 7).all()
