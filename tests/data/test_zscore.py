"""zscore, and the additions to moments and Moments, on plain arrays."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

import fastnorm
from fastnorm import Moments, moments, standardize, zscore
from tests.data.exact import exact_moments, exact_zscore, noise
from tests.support.bounds import assert_same_bits

LAYOUTS = [((37, 21), 0), ((5, 700), 1), ((300, 3), 0), ((6, 5, 40), (0, 2)), ((9, 50), None)]


def on(device, x, *arguments, mask=None, **options):
    mask = None if mask is None else device.put(mask)
    return device.get(zscore(device.put(np.asarray(x)), *arguments, mask=mask, **options))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS, ids=str)
def test_gaps_are_left_out_and_stay_gaps(device, shape, axis, dtype):
    x = noise(shape, dtype, mean=1000, gaps=0.2)
    y = on(device, x, axis, 1, "omit")
    assert y.dtype == dtype
    exact_zscore(x, axis, 1, "omit").check(y)


@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS, ids=str)
def test_a_mask_beside_gaps(device, shape, axis, nan_policy):
    x, mask = noise(shape, gaps=0.01), noise(shape, seed=1) > 2.5
    y = on(device, x, axis, 2.5, nan_policy, mask=mask)
    exact_zscore(x, axis, 2.5, nan_policy, mask=mask).check(y)


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        ([1e-6, 2e-6, 3e-6], {}, [-(1.5**0.5), 0, 1.5**0.5]),
        ([1, nan, 3], {"nan_policy": "omit"}, [-1, nan, 1]),
        ([1, nan, 3], {}, [nan] * 3),
        ([1, np.inf, 3], {"nan_policy": "omit"}, [nan] * 3),
        ([np.inf, -np.inf], {"nan_policy": "raise"}, [nan] * 2),
        ([nan, nan], {"nan_policy": "omit"}, [nan] * 2),
        ([0.1, nan, 0.1, 0.1], {"nan_policy": "omit", "ddof": 1}, [0, nan, 0, 0]),
        ([7, nan], {"nan_policy": "omit", "ddof": 1}, [nan] * 2),
        ([1, 2], {"ddof": 3}, [nan] * 2),
        ([], {"ddof": 1}, []),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_known_values(device, x, options, expected, dtype):
    assert_allclose(on(device, np.array(x, dtype), **options), expected, atol=1e-6)


@pytest.mark.parametrize("source", [np.uint8, np.int32, np.float16, np.float32, np.float64])
def test_the_results_type(device, source):
    x = (9 * noise((40, 9), mean=10)).astype(source)
    for dtype in (np.float16, bfloat16, np.float32, np.float64):
        y = on(device, x, dtype=dtype)
        assert y.dtype == dtype
        exact_zscore(x).check(y)


def test_float64_is_rounded_to_a_half_type_once(device):
    """This z-score lies just above a tie of float16, and float32 would round it onto the tie."""
    z = 1 + 2.0**-11 + 2.0**-30
    assert on(device, [-1.0, 1.0] * 2, ddof=0, dtype="float16")[1] == 1
    x = np.array([-z, z, -np.sqrt(2 - z * z), np.sqrt(2 - z * z)])
    assert on(device, x, dtype="float16")[1] == np.float16(1 + 2.0**-10)


def test_raise_refuses_only_a_valid_nan_and_writes_nothing(device):
    x, valid = np.array([1, nan, 3]), np.array([True, False, True])
    assert_allclose(on(device, x, nan_policy="raise", mask=valid), [-1, 0, 1])
    array = device.put(x)
    with pytest.raises(ValueError, match="NaN"):
        zscore(array, nan_policy="raise", out=array)
    with pytest.raises(ValueError, match="NaN"):
        moments(array, nan_policy="raise")
    assert_array_equal(device.get(array), x)


def test_moments_skip_gaps_and_keep_axes(device):
    x = noise((30, 4, 11), np.float64, gaps=0.3)
    m = moments(device.put(x), axis=(0, 2), nan_policy="omit", keepdims=True)
    count, mean, var = exact_moments(x, (0, 2), x == x)
    assert_array_equal(device.get(m.count), count, strict=True)
    assert_allclose(device.get(m.mean), mean, 1e-14)
    assert_allclose(device.get(m.std(1)), np.sqrt(var * count / (count - 1)), 1e-13)


@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
@pytest.mark.parametrize("axis", [0, -1, None])
def test_it_agrees_with_scipy(axis, nan_policy):
    stats = pytest.importorskip("scipy.stats")
    x = noise((20, 30), np.float64, gaps=0.02)
    assert_allclose(
        zscore(x, axis, 1, nan_policy), stats.zscore(x, axis, 1, nan_policy), atol=1e-13
    )


def test_unusual_forms_and_out():
    x = noise((12, 8), np.float64, gaps=0.1)
    expected = zscore(x, nan_policy="omit")
    for form in (x.tolist(), x.astype(">f8"), np.repeat(x, 2, 1)[:, ::2]):
        assert_same_bits(zscore(form, nan_policy="omit"), expected)
    assert zscore(x, nan_policy="omit", out=x) is x
    assert_same_bits(x, expected)


def test_tensors():
    torch = pytest.importorskip("torch")
    x = noise((12, 8), gaps=0.1)
    y = zscore(torch.from_numpy(x), 0, 1, "omit", dtype=torch.float16)
    assert_same_bits(y.numpy(), zscore(x, 0, 1, "omit", dtype="float16"))
    std = moments(torch.from_numpy(x), axis=0, nan_policy="omit").std(1)
    assert_allclose(std.numpy(), np.nanstd(x, 0, ddof=1), 1e-6)
    image = np.random.default_rng(0).integers(0, 256, (2, 99, 99, 3), np.uint8)
    var = moments(torch.from_numpy(image), axis=(1, 2)).var
    assert_same_bits(var.numpy(), moments(image, axis=(1, 2)).var)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((301, 333, 3), (0, 1)), ((2, 70, 71, 4), (1, 2)), ((3, 49152), 1), ((2, 9000, 2), None)],
    ids=str,
)
def test_the_moments_of_uint8_images(device, shape, axis):
    random = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    for x in (random, random | 254, np.full(shape, 255, np.uint8)):
        m = moments(device.put(x), axis=axis, keepdims=True)
        count, mean, var = exact_moments(x, axis, True)
        assert_array_equal(m.count, count, strict=True)
        assert (abs(m.mean - mean) <= 1e-6 * np.sqrt(var)).all()
        assert_allclose(m.var, var, 2e-6)


def test_moments_add_up():
    x = noise((50, 3), np.float64)
    parts = [moments(part, axis=0) for part in np.split(x, [0, 7, 30])]
    for total in (sum(parts), parts[0] + parts[1] + (parts[2] + parts[3])):
        assert total.count.tolist() == [50] * 3
        assert_allclose([total.mean, total.std()], [x.mean(0), x.std(0)], 1e-14)
    assert pickle.loads(pickle.dumps(total)).nbytes == 3 * 3 * 8
    with pytest.raises(TypeError):
        total + 1


def test_shards_are_freed_as_they_are_summed():
    gc.disable()  # A cycle would wait for the collector.
    try:
        total = first = moments(noise((2, 3)), axis=0)
        watched = weakref.ref(first.mean)
        total = sum([total, moments(noise((2, 3)), axis=0)])
        del first
        assert watched() is None
    finally:
        gc.enable()


def test_nothing_counted_gives_nan_and_is_ignored(device):
    x, valid = device.put(np.array([[1.0, 3], [5, 7]])), device.put(np.array([[1], [0]], bool))
    part = moments(x, axis=1, mask=valid)
    grouped = fastnorm.group_moments(x, 1, mask=valid)
    for found in (part, part + part, grouped):
        assert_array_equal(device.get(found.mean).ravel(), [2, nan])
        assert_array_equal(device.get(found.var).ravel(), [1, nan])
    assert device.get((part + moments(x, axis=1)).mean).tolist() == [2, 6]
    y = fastnorm.mvn(x, axis=1, moments=part, eps=0)
    assert device.get(y).tolist() == [[-1, 1], [0, 0]]


def test_std_is_nan_without_enough_values():
    m = Moments(np.array([0, 1, 2]), np.zeros(3), np.array([0, 0, 4.0]))
    assert_array_equal(m.std(), [nan, 0, 2])
    assert_array_equal(m.std(ddof=1), [nan, nan, np.sqrt(8)])
    assert Moments(2, 0.0, 4.0).std() == 2


@pytest.mark.parametrize("ddof", [0, 1, 2.5])
def test_std_has_the_same_bits_however_the_fields_lie(ddof):
    count = np.array([0, 1, 2, 3, 7, 7, 7, 3])
    var = np.array([0, 0, 4, 0.1, np.inf, nan, -1, 1.7e308])
    dense, strided = Moments(count, var, var), Moments(count[::-1], var[::-1], var[::-1])
    assert_array_equal(dense.std(ddof), strided.std(ddof)[::-1], strict=True)
    with pytest.raises(ValueError, match="count is -1"):
        Moments(count - 1, var, var).std(ddof)
    with pytest.raises(ValueError, match="count has shape"):
        Moments(count[1:], var, var).std(ddof)


def test_a_constant_column_is_centred_and_an_empty_one_gives_nan():
    m = moments([[5, nan], [5, nan]], axis=0, nan_policy="omit", keepdims=True)
    assert_array_equal(standardize([[7, 7]], m.mean, m.std()), [[2, nan]])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"nan_policy": "skip"}, ValueError, "nan_policy.*'omit'"),
        ({"ddof": -1}, ValueError, "ddof"),
        ({"ddof": "1"}, TypeError, "ddof"),
        ({"axis": 2}, ValueError, "axis"),
        ({"dim": "time"}, TypeError, "xarray"),
        ({"dtype": "int32"}, TypeError, "dtype"),
        ({"dtype": "float16", "out": np.empty((3, 3))}, (TypeError, ValueError), "out"),
        ({"mask": np.ones(3, bool)}, ValueError, "mask"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        fastnorm.zscore(np.ones((3, 3)), **options)
