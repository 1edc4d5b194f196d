"""Z-scores within groups and with weights, of plain arrays."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import fastnorm
from fastnorm import Moments, moments, standardize, unstandardize, zscore
from fastnorm._data.sorting import sorted_by
from tests.data.exact import exact_zscore, noise
from tests.data.rational import assert_within, by_groups, hard_series, score_among
from tests.data.test_exact import floats
from tests.kernels.test_same_bits import restored_threads  # noqa: F401
from tests.support.bounds import assert_same_bits
from tests.support.problems import each

HARD = hard_series(120)
KEYS = np.random.default_rng(0).integers(0, 5, 120)
WAYS = {
    "by": lambda n: {"by": np.arange(n) * 7 % 5},
    "few big groups": lambda n: {"by": np.arange(n) * 7 % 2},
    "weights": lambda n: {"weights": np.arange(n) % 4 / 3},
    "window": lambda n: {"window": 5, "center": True, "min_count": 2},
    "long window": lambda n: {"window": 2100, "min_count": 2, "by": np.arange(n) % 2},
}


def scored(device, x, *arguments, **options):
    return device.get(zscore(device.put(np.asarray(x)), *arguments, **options))


@each("name", HARD)
@pytest.mark.parametrize("keys", [KEYS, np.arange(120) // 9], ids=["shuffled", "sorted"])
def test_each_group_is_exact_alone(name, keys, device):
    assert_within(scored(device, HARD[name], 0, 1, by=keys), by_groups(HARD[name], keys, ddof=1))


@each("name", HARD)
@each("unit", [1, 1e-300, 1e270])
def test_weights_of_any_size_are_exact(name, unit, device):
    weights = np.random.default_rng(1).uniform(0.1, 9, 120) * unit
    z = scored(device, HARD[name], weights=weights, by=np.arange(120) // 30)
    assert_within(z, by_groups(HARD[name], np.arange(120) // 30, weights))


@each("name", hard_series(1))
def test_groups_in_many_stretches_are_exact(name, device):
    x, at = hard_series(10_000)[name], [0, 1, 4999, 9998, 9999]
    keys = np.arange(len(x)) % 2
    exact = [score_among(x[i].item(), x[i % 2 :: 2].tolist()) for i in at]
    assert_within(scored(device, x, by=keys)[at], exact)


@given(st.data())
@settings(max_examples=40)
def test_any_values_and_options(device, data):
    x = [value for size in (5, 4) for value in data.draw(floats(size))]
    for at in data.draw(st.sets(st.integers(0, 8), max_size=2)):
        x[at] = nan
    keys = data.draw(st.permutations([0] * 5 + [1] * 4) | st.just([0] * 5 + [-7] * 3 + [2**60]))
    weights = data.draw(st.none() | st.lists(st.floats(0.01, 50), min_size=9, max_size=9))
    ddof, omits = data.draw(st.sampled_from([0, 1]) if weights is None else st.just(0)), True
    z = scored(device, x, 0, ddof, "omit", by=keys, weights=weights)
    assert_within(z, by_groups(x, keys, weights, ddof, omits))


@each("length", [1, 5000])
@pytest.mark.parametrize(
    ("values", "weights"),
    [([0, 1e-100], [1, 1e-130]), ([0, 1e-10], [1, 1e-305]), ([1e130, 1.1e130], [1e10, 1e-290])],
)
def test_a_variance_too_small_to_hold_gives_nan(values, weights, length, device):
    x, weights = np.repeat(values, length), np.repeat(weights, length)
    assert np.isnan(scored(device, x, weights=weights)).all()
    assert np.isnan(device.get(moments(device.put(x), weights=weights).std()))


def test_weights_count_as_repeats(device):
    x, repeats = noise((30, 4), np.float64), np.arange(30) % 4
    repeated = x.repeat(repeats, 0)
    expected = (x - repeated.mean(0)) / repeated.std(0, ddof=1)
    assert_within(scored(device, x, 0, 1, weights=repeats), expected, 1e-13)
    found = moments(device.put(x), axis=0, weights=device.put(repeats))
    assert_same_bits(device.get(found.count), np.full(4, float(repeats.sum())))
    assert_allclose(device.get(found.std(1)), repeated.std(0, ddof=1), 1e-14)


def test_a_value_of_weight_0_is_scored_but_affects_nothing(device):
    x, weights = np.array([1, 3, 5, nan, inf, 1e300]), [2, 2, 0, 0, 0, 0]
    assert_array_equal(scored(device, x, weights=weights), [-1, 1, 3, nan, inf, 1e300])
    assert np.isnan(scored(device, x, weights=np.zeros(6))).all()


@each("repeats", [1, 3000])
def test_a_value_of_weight_0_may_dwarf_all_that_count(repeats, device):
    def last(*x):
        return scored(device, np.repeat(x, repeats), weights=np.repeat([1, 1, 0], repeats))[-1]

    assert last(1e-130, 3e-130, -1e140) == pytest.approx(-1e270, rel=1e-14)
    assert last(1e-130, 3e-130, 1e200) == inf
    assert last(0, 0, 1e300) == 0


@each("axis", [None, (0, 2), (1, 2), 1])
@each("shape", [(1, 7, 1), (6, 7, 600)])
def test_weights_broadcast_over_any_axes(axis, shape, device):
    x, weights = noise((6, 7, 600), np.float64, mean=280), noise(shape) ** 2
    full = np.broadcast_to(weights, x.shape).astype(np.longdouble)
    mean = np.average(x, axis, full, keepdims=True)
    var = np.average((x - mean) ** 2, axis, full, keepdims=True)
    assert_within(scored(device, x, axis, weights=weights), (x - mean) / var**0.5, 1e-13)
    found = moments(device.put(x), axis=axis, weights=weights, keepdims=True)
    assert_allclose(device.get(found.var), var.astype(float), 1e-13, strict=True)


@pytest.mark.parametrize(
    "keys",
    [
        ["a", "b", "a", None, "b", nan],
        np.array([0.0, 1.5, -0.0, nan, 1.5, nan]),
        np.array(["2020", "2021", "2020", "NaT", "2021", "NaT"], "M8[Y]"),
        np.ma.masked_equal([-128, 127, -128, 0, 127, 0], 0).astype(np.int8),
        np.ma.masked_equal(np.array([2**64 - 1, 2**64 - 2] * 3, np.uint64)[[0, 1, 0, 0, 1, 0]], 5)
        * np.ma.masked_equal([1, 1, 1, 0, 1, 0], 0).astype(np.uint64),
        [np.array([0, 0, 0, 1, 0, nan]), ["x", "y", "x", None, "y", "z"]],
    ],
    ids=["text", "floats", "times", "masked", "unsigned", "several"],
)
def test_a_missing_key_gives_nan(keys):
    assert_array_equal(zscore([1, 10, 3, 4, 30, 5], by=keys), [-1, -1, 1, nan, 1, nan])


@each("way", WAYS)
@each("dtype", ["f2", "f4", ">f8", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "?"])
def test_every_type_gives_what_its_values_do(way, dtype, device):
    if dtype == ">f8" and device.kind != "cpu":
        dtype = "f8"
    x = (noise((140, 9), mean=5) * 9 // 20).astype(dtype)
    wide, kind = scored(device, x.astype(float), **WAYS[way](140)), zscore(x).dtype
    for wanted in (None, "f2"):
        z = scored(device, x, dtype=wanted, **WAYS[way](140))
        assert_array_equal(z, wide.astype(wanted or kind), strict=True)


@each("way", WAYS)
def test_every_layout_has_the_same_bits(way, device):
    x, options = noise((3, 150, 17), gaps=0.1), WAYS[way](150) | {"nan_policy": "omit"}
    expected = scored(device, x, 1, **options)
    flipped = x[::-1, ::-1].copy()[::-1, ::-1]
    for same in (np.asfortranarray(x), x.repeat(2, 2)[..., ::2], flipped):
        assert_array_equal(scored(device, same, 1, **options), expected)
    assert_array_equal(scored(device, x[1, :, 3], **options), expected[1, :, 3])


@each("way", WAYS)
@each("shape", [(0,), (0, 3), (4, 0)])
def test_empty_input(way, shape, device):
    assert scored(device, np.zeros(shape), **WAYS[way](shape[0])).shape == shape


@pytest.mark.cpu_only
@pytest.mark.usefixtures("restored_threads")
@each("way", WAYS)
def test_any_number_of_threads(way, device):
    x, options = noise((20_011, 7), np.float64, gaps=0.01), WAYS[way](20_011)
    results = []
    for threads in (1, 2, 3, 7):
        fastnorm.set_num_threads(threads)
        results.append(scored(device, x, nan_policy="omit", **options))
        assert_same_bits(results[-1], results[0])


@each("way", WAYS)
def test_working_memory_is_that_of_the_codes(way):
    x, options = noise((100_000, 40)), WAYS[way](100_000)
    out = np.empty_like(x)
    tracemalloc.start()
    zscore(x, out=out, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_unused_codes_take_no_memory():
    x = noise((50_000, 40))
    tracemalloc.start()
    zscore(x, by=np.arange(len(x)) % 2 * 24_000, out=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2


def test_a_mask_and_writing_in_place(device):
    x, valid = noise((120, 6)), noise((120, 6), seed=1) > 2
    own = device.put(np.where(valid, x, nan).astype(x.dtype))
    assert zscore(own, by=KEYS, mask=device.put(valid), out=own) is own
    for key in range(5):
        exact_zscore(x[key == KEYS], mask=valid[key == KEYS]).check(device.get(own)[key == KEYS])


@each("axis", [0, 1])
def test_shards_with_different_codes_add_up_and_are_applied(axis, device):
    x, codes = noise((9, 9), np.float64), np.array([0, 2, 2, 0, 0, 4, 2, 4, 0])
    shards = [(slice(None),) * axis + (part,) for part in (slice(4), slice(4, 9), slice(0))]
    fit = sum(moments(device.put(x[at]), axis=axis, by=codes[at[-1]]) for at in shards)
    assert_array_equal(device.get(fit.count).take(0, 1 - axis), [4, 0, 3, 0, 2])
    assert fit.count.dtype == moments(device.put(x)).count.dtype

    known = {"mean": fit.mean, "std": fit.std(), "channel_axis": axis}
    z = standardize(device.put(x), by=codes, **known)
    assert_within(device.get(z), scored(device, x, axis, by=codes), 1e-12)
    assert_within(device.get(unstandardize(z, by=codes, **known)), x)
    unseen = device.get(standardize(device.put(x), by=[0, 1, 2, 3, 4, 5, 6, 7, 99], **known))
    assert_array_equal(np.isnan(unseen).all(1 - axis), [0, 1, 0, 1, 0, 1, 1, 1, 1])


def test_keyed_moments_are_stored_and_stay_apart_from_others():
    fit = pickle.loads(pickle.dumps(moments([1, 3, 8], by=[1, 1, 0])))
    assert_array_equal((fit + moments([5], by=[2])).mean, [8, 2, 5])
    assert_array_equal(standardize([9, 3], fit.mean, 1, by=[0, 1]), [1, 1])
    with pytest.raises(ValueError, match="some have none"):
        fit + moments([[1, 2]], axis=0)


def test_fractional_counts_are_taken_wherever_moments_are(device):
    x, weights = noise((8, 3), np.float64), np.full(8, 0.3)
    halves = [moments(device.put(x[at::2]), axis=0, weights=weights[::2]) for at in (0, 1)]
    whole = halves[0] + halves[1]
    assert_allclose(device.get(whole.count), 2.4)
    running = {"running_mean": device.put(np.zeros(3)), "running_var": device.put(np.zeros(3))}
    y = fastnorm.batch_norm(
        device.put(x), moments=whole, eps=0, training=True, momentum=1, **running
    )
    assert_within(device.get(y), zscore(x), 1e-13)
    assert_allclose(device.get(running["running_var"]), x.var(0) * 2.4 / 1.4)
    assert Moments(0.5, np.zeros(()), np.ones(())).std(0.25) == 2**0.5


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"weights": [1, -1, 1]}, ValueError, "weights holds -1"),
        ({"weights": [1, nan, 1]}, ValueError, "weights holds nan"),
        ({"weights": [1, inf, 1]}, ValueError, "weights holds inf"),
        ({"weights": [1, 1e308, 1]}, ValueError, "from 0 to 1e"),
        ({"by": dict(enumerate("aba"))}, TypeError, "by is a dict"),
        ({"weights": [1, 1]}, ValueError, r"weights has shape \(2,\)"),
        ({"weights": [1, 1, 1], "axis": None}, ValueError, "one reduced axis"),
        ({"weights": "w"}, ValueError, "x has no labels"),
        ({"by": [0, 1]}, ValueError, "2 keys, but x has 3"),
        ({"by": np.zeros((3, 2))}, ValueError, "must be a vector"),
        ({"by": "site"}, ValueError, "x has no labels"),
        ({"by": []}, ValueError, "by is empty"),
        ({"by": np.array([{}, {}, {}])}, TypeError, "cannot be a key"),
        ({"by": [0, 0, 1], "axis": (0, 1)}, ValueError, "exactly one reduced axis"),
    ],
)
def test_bad_keys_and_weights_leave_out_as_it_was(options, error, words):
    out = np.full((3, 2), 7.0)
    with pytest.raises(error, match=words):
        zscore(np.ones((3, 2)), out=out, **options)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("codes", "error"), [([0, -1], ValueError), ([0, 10**12], ValueError), (["a", "b"], TypeError)]
)
def test_a_plain_arrays_statistics_need_codes(codes, error):
    with pytest.raises(error, match="codes"):
        moments([1, 2], by=codes)
    with pytest.raises(error, match="codes"):
        standardize([1, 2], [0, 0], [1, 1], by=codes)


@each("groups", [1, 255, 256, 257, 70_000, 2**24])
def test_positions_are_sorted_by_code_and_keep_their_order(groups):
    codes = np.random.default_rng(0).integers(-1, groups, 50_000)
    last = np.where(codes < 0, groups, codes)
    order, starts = sorted_by(codes, groups)
    assert_array_equal(order, last.argsort(kind="stable"))
    assert_array_equal(np.diff(starts), np.bincount(last, minlength=groups + 1))
    no_order, same_starts = sorted_by(codes[order], groups)
    assert no_order is None
    assert_array_equal(same_starts, starts)
