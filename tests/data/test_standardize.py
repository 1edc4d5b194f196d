"""standardize and unstandardize on plain arrays."""

import itertools
import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

import fastnorm
from fastnorm import moments, standardize, unstandardize, zscore
from tests.data.exact import exact_standardized, exact_unstandardized, noise
from tests.kernels.test_sizes import FencedCpu
from tests.support.bounds import assert_same_bits

FLOATS = [np.float16, bfloat16, np.float32, np.float64]
SOURCES = [*FLOATS, bool, *["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">f4", ">u2"]]
MEAN, STD = np.array([123.7, 116.3, 103.5]), np.array([58.4, 57.1, 57.4])
WAYS = [(standardize, exact_standardized), (unstandardize, exact_unstandardized)]


def image(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def random_view(rng, shape, dtype):
    """Cropped, stepped, flipped and transposed at random."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, -1, 2, -3], len(shape))
    whole = [
        shape[axis] * abs(step) + rng.integers(2) for axis, step in zip(order, steps, strict=True)
    ]
    cuts = tuple(slice(None, None, step) for step in steps)
    view = rng.uniform(-100, 100, whole).astype(np.int64 if dtype == "B" else float).astype(dtype)
    return view[cuts].transpose(np.argsort(order))[tuple(map(slice, shape))]


@pytest.mark.parametrize("source", SOURCES, ids=lambda dtype: np.dtype(dtype).str)
def test_every_pair_of_types(device, source):
    x = (40 * noise((3, 43), mean=0)).astype(np.int64).astype(source)
    mean, std = MEAN[:, None], STD[:, None]
    for function, exact in WAYS:
        for dtype in FLOATS:
            y = device.get(function(device.put(x), MEAN, STD, channel_axis=0, dtype=dtype))
            assert y.dtype == dtype
            exact(x, mean, std).check(y)
    is_float = source in FLOATS
    default = device.get(standardize(device.put(x), 0, 1)).dtype
    assert default == (source if is_float else np.result_type(source, np.float32))


def test_any_byte_but_0_of_a_bool_is_1(device):
    x = np.tile(np.uint8([255, 0, 2, 1]), 11).view(bool)  # Pillow's True is 255.
    for part in x, x[::3]:
        y = device.get(standardize(device.put(part.view(np.uint8)).view(bool), 0.5, 0.5))
        assert_array_equal(y, np.where(part.view(np.uint8), 1, -1))


def test_random_layouts_of_x_out_and_the_statistics(device):
    rng = np.random.default_rng(0)
    for case in range(25 if device.slow else 300):
        shape = list(rng.choice([1, 2, 3, 5, 9], rng.integers(0, 3)))
        shape.insert(rng.integers(len(shape) + 1), rng.choice([3, 31, 32, 70, 350, 1100]))
        x = random_view(rng, shape, rng.choice(list("Bhefd")))
        mean, std = (
            random_view(rng, [rng.choice([1, size]) for size in shape], "d") for _ in range(2)
        )
        std, (function, exact) = abs(std), WAYS[case % 2]
        dtype = rng.choice(list("efd"))
        out = device.put(random_view(rng, shape, dtype)) if case % 3 else None
        y = function(device.put(x), device.put(mean), device.put(std), dtype=dtype, out=out)
        assert out is None or y is out
        exact(x, mean, std).check(device.get(y))


@pytest.mark.parametrize("crop", [np.s_[:], np.s_[3:20, 45:4:-1]], ids=["whole", "crop and flip"])
def test_an_image_becomes_planes(device, crop):
    x = image(24, 50)[crop].transpose(2, 0, 1)
    for order, is_laid_out in [("C", "c_contiguous"), ("F", "f_contiguous")]:
        y = standardize(device.put(x), MEAN, STD, channel_axis=0, order=order, dtype="float16")
        assert getattr(device.get(y).flags, is_laid_out)
        exact_standardized(x, MEAN[:, None, None], STD[:, None, None]).check(device.get(y))
    kept = device.get(standardize(device.put(x), MEAN, STD, channel_axis=0))
    assert kept.transpose(1, 2, 0).flags.c_contiguous


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_streamed_output_has_the_same_bits_on_any_number_of_threads(device, dtype):
    x = image(1201, 1200).transpose(2, 0, 1)
    table = standardize(np.tile(np.arange(256), (3, 1)), MEAN, STD, channel_axis=0, dtype=dtype)
    expected = np.stack([row[plane] for row, plane in zip(table, x, strict=True)])
    try:
        for threads in (1, 3):
            fastnorm.set_num_threads(threads)
            y = standardize(x, MEAN, STD, channel_axis=0, order="C", dtype=dtype)
            assert_same_bits(y, expected)
    finally:
        fastnorm.set_num_threads(None)


@pytest.mark.cpu_only
@pytest.mark.parametrize("source", [np.uint8, np.int16, np.float32, np.int64])
def test_nothing_is_read_beyond_the_last_value(device, source):
    for length, step in itertools.product([1, 5, 6, 7, 17, 33], [1, 2, 3, 4, 7, -1, -3]):
        x = FencedCpu(device.name).put(np.arange(length * abs(step), dtype=source)[::step])
        assert_array_equal(standardize(x, 0, 1), x)


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_channel_is_picked_from_between_the_others(device, dtype):
    lengths, steps = [63, 64, 65, 79, 224, 1024 + 64, 1024 + 63], [*range(-6, 0), *range(1, 7)]
    for length, step, place in itertools.product(lengths, steps, [device, FencedCpu(device.name)]):
        x = place.put(image(length, 2).ravel()[: (length - 1) * abs(step) + 1][::step])
        expected = standardize(x.astype(np.float64), MEAN[0], STD[0], dtype=dtype)
        assert_same_bits(standardize(x, MEAN[0], STD[0], dtype=dtype), expected)


@pytest.mark.cpu_only
def test_streamed_rows_may_end_in_half_a_pair_of_vectors(device):
    x = image(8000, 73)[:, 1:].transpose(2, 0, 1)
    y = standardize(x, MEAN, STD, channel_axis=0, order="C", dtype=np.float64)
    assert_allclose(y, (x - MEAN[:, None, None]) / STD[:, None, None], 1e-15)


@pytest.mark.parametrize("dtype", FLOATS)
def test_masked_positions_give_0_and_the_others_keep_their_bits(device, dtype):
    x, mask = noise((5, 37), gaps=0.2), noise((5, 1), seed=1) > 3
    x[:, 0] = np.inf
    for function, _ in WAYS:
        whole = device.get(function(device.put(x), 3, 2, dtype=dtype))
        y = device.get(function(device.put(x), 3, 2, dtype=dtype, mask=device.put(mask)))
        assert_array_equal(y.astype(float), np.where(mask, whole.astype(float), 0))


def test_a_float_out_sets_the_results_type(device):
    x = device.put(np.array([1.0, 3]))
    for function in (zscore, lambda x, out: standardize(x, 2, 1, out=out)):
        out = device.put(np.zeros(2, np.float16))
        assert function(x, out=out) is out
        assert device.get(out).tolist() == [-1, 1]


def test_special_values(device):
    x = device.put(np.float32([7, 7, 7, nan, 3e38]))
    mean, std = np.array([5, nan, 5, 5, -3e38]), np.array([0, 1, nan, 1, 3e38])
    y = standardize(x, device.put(mean), device.put(std))
    assert_array_equal(device.get(y), [2, nan, nan, nan, 2])
    assert device.get(unstandardize(y, mean, std))[0] == 7
    with pytest.raises(ValueError, match=r"std.*negative"):
        standardize(x, 0, device.put(-std))
    with pytest.raises(ValueError, match=r"std.*between 0 and 2.2e-308"):
        standardize(x, 0, device.put(np.full(5, 1e-310)))
    assert device.get(standardize(device.put(np.array([2.0**-1021])), 0, 2.0**-1022)) == 2
    assert device.get(unstandardize(device.put(np.ones(1)), 0, 1e-310)) == 1e-310


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1, 1)])
def test_the_smallest_arrays(device, shape):
    y = device.get(standardize(device.put(np.full(shape, 7.0)), 1, 2))
    assert_array_equal(y, np.full(shape, 3.0), strict=True)


def test_out_may_overlap_any_input(device):
    x = noise((40, 40), np.float64)
    flips = [] if "torch" in device.name else [lambda a: a[::-1]]  # A tensor has no such view.
    for target in (lambda a: a, lambda a: a.T, *flips):
        array = device.put(x)
        y = standardize(array, array[:1], 2, out=target(array))
        assert_array_equal(device.get(y), (x - x[:1]) / 2)


@pytest.mark.parametrize("source", [np.uint8, np.int64])
def test_a_crop_flip_or_transpose_needs_no_temporary(source):
    x = image(600, 600).astype(source)[5:-5, :0:-1].transpose(2, 0, 1)
    out = np.empty((3, 599, 1180), np.float32)[:, ::-1, ::2].transpose(0, 2, 1)
    unstandardize(x[:1, :1], 0, 1)
    tracemalloc.start()
    try:
        standardize(x, MEAN, STD, channel_axis=0, dtype=np.float32, out=out)
        unstandardize(out, MEAN, STD, channel_axis=0, out=out)
        assert tracemalloc.get_traced_memory()[1] < x.size / 10
    finally:
        tracemalloc.stop()
    assert_allclose(out, x, atol=1e-4)


def test_a_z_score_is_undone_along_its_own_axis():
    x = np.array([[1.0, 5], [3, 9]])
    z, m, kept = zscore(x, axis=1), moments(x, axis=1), moments(x, axis=1, keepdims=True)
    assert_allclose(unstandardize(z, m.mean, m.std(), channel_axis=0), x)
    assert_allclose(unstandardize(z, kept.mean, kept.std()), x)
    with pytest.raises(ValueError, match=r"channel_axis.*keepdims"):
        unstandardize(z, m.mean, m.std())


def test_tensors():
    torch = pytest.importorskip("torch")
    x = image(5, 40)
    planes = torch.from_numpy(x).permute(2, 0, 1)
    y = standardize(
        planes, torch.from_numpy(MEAN), STD, channel_axis=0, order="C", dtype="bfloat16"
    )
    expected = standardize(x, MEAN, STD, channel_axis=-1, dtype=bfloat16).transpose(2, 0, 1)
    assert (y.dtype, y.is_contiguous()) == (torch.bfloat16, True)
    assert_array_equal(y.float().numpy(), expected.astype(np.float32))
    version = y._version
    assert unstandardize(y, torch.tensor(1, dtype=torch.bfloat16), 2, out=y) is y
    assert y._version > version
    grey = torch.rand(2, 8, 8, 1).permute(0, 3, 1, 2)
    assert standardize(grey, 0, 1, order="C").stride() == (64, 64, 8, 1)
    negated = torch._neg_view(torch.ones(2, dtype=torch.float64))
    assert standardize(negated, negated, 1).tolist() == [0, 0]
    assert standardize(negated, 0, 1).tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mean": [1, 2, 3]}, ValueError, "mean.*channel_axis"),
        ({"std": np.ones((2, 1))}, ValueError, "std.*shape"),
        ({"std": [1, 2], "channel_axis": 1}, ValueError, "std.*shape"),
        ({"channel_axis": 2}, ValueError, "channel_axis"),
        ({"std": -1}, ValueError, "std.*negative"),
        ({"std": [[nan, -1, 1]]}, ValueError, "std.*negative"),
        ({"mean": None}, TypeError, "mean"),
        ({"mean": "1"}, TypeError, "mean"),
        ({"std": 1j}, TypeError, "std"),
        ({"order": "A"}, ValueError, "order"),
        ({"dtype": np.uint8}, TypeError, "dtype"),
        ({"out": np.ones((3, 2))}, ValueError, "out"),
        ({"out": np.ones((3, 3), np.float32), "dtype": "f8"}, TypeError, "out"),
        ({"out": np.ones((3, 3), int)}, TypeError, "out"),
        ({"mask": np.ones(3, bool)}, ValueError, "mask"),
        ({"mask": np.ones((3, 3))}, TypeError, "mask"),
        ({"out": np.broadcast_to(0.0, (3, 3))}, ValueError, "out"),
        ({"out": [[0.0] * 3] * 3}, TypeError, "out"),
    ],
)
@pytest.mark.parametrize("function", [standardize, unstandardize])
def test_bad_arguments_write_nothing(function, options, error, message):
    x = np.ones((3, 3))
    with pytest.raises(error, match=message):
        function(x, **{"mean": 5, "std": 2, "out": x} | options)
    assert (x == 1).all()
