"""MXNet's quantized batch norm and the 8-bit kernel under it, bit for bit."""

import copy
from pathlib import Path

import numpy as np
import pytest

import fastnorm
from fastnorm.compat import mxnet
from tests.support.bounds import assert_same_bits

each_type = pytest.mark.parametrize("dtype", [np.int8, np.uint8])
EVERY_BYTE = np.arange(256, dtype=np.uint8)


def random_bytes(shape, dtype):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8).view(dtype)


def requantize(device, data, scale, shift, axis=1):
    """Run the operator with ranges under which gamma and beta are the kernel's own factors."""
    scale, shift = np.float32(scale), np.float32(shift)
    vectors = scale, shift, np.zeros_like(scale), np.ones_like(scale)
    ranges = np.float32([0]), np.float32([127.5])
    output, _, _ = mxnet.quantized_batch_norm(
        *map(device.put, (data, *vectors, *ranges)),
        min_calib_range=0,
        max_calib_range=127.5,
        eps=0,
        axis=axis,
    )
    return device.get(output)


def check_exactly(device, data, axis):
    """Factors in 64ths make every step exact, so that integer arithmetic is the reference."""
    shape = [size if i == axis % data.ndim else 1 for i, size in enumerate(data.shape)]
    rng = np.random.default_rng(1)
    scale, shift = rng.integers(-96, 97, shape), rng.integers(-4096, 4097, shape)
    whole, rest = np.divmod((data >> 1 if data.dtype == np.uint8 else data) * scale + shift, 64)
    expected = (whole + (rest + whole % 2 > 32)).clip(-128, 127).astype(np.int8)

    output = requantize(device, data, scale.ravel() / 64, shift.ravel() / 64, axis)
    assert_same_bits(output, expected, f"shape {data.shape}, axis {axis}")
    return output


@each_type
@pytest.mark.parametrize("shape", [(37,), (9, 21), (5, 5, 5), (2, 19, 7, 5), (2, 3, 5, 3, 7)])
def test_every_axis(device, shape, dtype):
    for axis in range(-len(shape), len(shape)):
        check_exactly(device, random_bytes(shape, dtype), axis)


@each_type
def test_every_tail_length(device, dtype):
    for length in [*range(1, 68), 127, 128, 129, 255, 256, 257]:
        check_exactly(device, random_bytes((2, 3, length), dtype), axis=1)
        check_exactly(device, random_bytes((7, length), dtype), axis=1)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_data(device, shape):
    check_exactly(device, random_bytes(shape, np.int8), axis=1)


@each_type
def test_layout_comes_from_the_strides(device, dtype):
    data = random_bytes((3, 9, 5, 14), dtype)
    for dense in data.T, data.transpose(0, 3, 1, 2), data.transpose(2, 0, 3, 1):
        assert check_exactly(device, dense, axis=1).strides == dense.strides
    for view in data[:, ::2, :, 1:], data[::-1], np.broadcast_to(data[:1], data.shape):
        check_exactly(device, view, axis=1)


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((3, 37, 9001), 1), ((300_007, 3), 1), ((1, 1, 1_000_003), 1), ((13, 70_001), 1)],
)
def test_any_thread_count(device, shape, axis):
    try:
        for threads in 1, 3:
            fastnorm.set_num_threads(threads)
            check_exactly(device, random_bytes(shape, np.int8), axis)
    finally:
        fastnorm.set_num_threads(None)


@each_type
@pytest.mark.parametrize("axis", [0, 1])
def test_saturates_beyond_every_integer_type(device, dtype, axis):
    sizes = 2.0 ** np.array([7, 8, 15, 16, 31, 32, 64, 100])
    zeros = np.zeros(2 * len(sizes))
    scale, shift = np.r_[sizes, -sizes, zeros], np.r_[zeros, sizes, -sizes]
    data = np.tile(EVERY_BYTE.view(dtype), (len(scale), 1))
    q = data // 2 if dtype is np.uint8 else data
    expected = (q * scale[:, None] + shift[:, None]).clip(-128, 127).astype(np.int8)
    if axis:
        data, expected = np.ascontiguousarray(data.T), expected.T
    assert_same_bits(requantize(device, data, scale, shift, axis), expected)


@pytest.mark.parametrize("shape", [(1, 1, 256), (256, 1)])
def test_near_ties_fall_as_in_mxnet(device, shape):
    """A fused multiply-add fails here, and so do factors worked out in float64."""
    with np.load(Path(__file__).parent / "data" / "quantized_near_ties.npz") as file:
        cases = dict(file)
    inputs = "gamma", "beta", "moving_mean", "moving_var", "min_data", "max_data"
    for i, expected in enumerate(cases["output"]):
        data = EVERY_BYTE.view(np.uint8 if cases["unsigned"][i] else np.int8).reshape(shape)
        output, _, _ = mxnet.quantized_batch_norm(
            device.put(data),
            *(device.put(cases[name][i : i + 1]) for name in inputs),
            **{name: cases[name][i] for name in ("min_calib_range", "max_calib_range", "eps")},
        )
        assert_same_bits(device.get(output).ravel(), expected, f"case {i}")


def arguments(**changes):
    ones = np.ones(3, np.float32)
    return {
        "data": random_bytes((2, 3, 5), np.int8),
        "gamma": ones * 0.7,
        "beta": ones * 0.2,
        "moving_mean": ones * -0.3,
        "moving_var": ones * 1.9,
        "min_data": np.float32([-2.1]),
        "max_data": np.float32([1.5]),
        "min_calib_range": -1,
        "max_calib_range": 3.1,
    } | changes


@pytest.mark.parametrize(
    "changes",
    [
        {"fix_gamma": False, "use_global_stats": True, "momentum": 0.1, "cudnn_off": True},
        {"min_data": -2.1, "max_data": 1.5},
        {"gamma": [0.7] * 3, "moving_var": np.full(3, 1.9, ">f8"), "max_data": [1]},
    ],
)
def test_changes_that_have_no_effect(changes):
    expected = mxnet.quantized_batch_norm(**arguments())
    for pair in zip(mxnet.quantized_batch_norm(**arguments(**changes)), expected, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("name", [name for name in arguments() if name != "data"])
def test_a_repeated_call_sees_every_change(name):
    given = arguments()
    first = mxnet.quantized_batch_norm(**given)
    given[name] *= 4  # In place, if it is an array.
    again = mxnet.quantized_batch_norm(**given)
    assert (again[0] != first[0]).any()
    for pair in zip(again, mxnet.quantized_batch_norm(**copy.deepcopy(given)), strict=True):
        assert_same_bits(*pair)


def test_a_repeated_call_is_checked_and_returns_new_arrays():
    given = arguments()
    _, low, high = mxnet.quantized_batch_norm(**given)
    low[0] = high[0] = 0
    assert mxnet.quantized_batch_norm(**given)[1:] == (np.float32(-1), np.float32(3.1))
    for changes, error in [
        ({"axis": True}, TypeError),
        ({"data": given["data"].astype(np.float32)}, TypeError),
        ({"data": given["data"][:, :2]}, ValueError),
        ({"beta": given["beta"][None]}, ValueError),
    ]:
        with pytest.raises(error, match=r"^(axis|data|gamma|beta) "):
            mxnet.quantized_batch_norm(**given | changes)


@pytest.mark.parametrize("name", ["min_data", "max_data"])
def test_a_range_that_is_nan_gives_the_lowest_level(device, name):
    given = arguments(**{name: np.float32([np.nan])})
    placed = {key: device.put(v) if np.ndim(v) else v for key, v in given.items()}
    assert (device.get(mxnet.quantized_batch_norm(**placed)[0]) == -128).all()


def test_a_channel_without_variance_gives_beta():
    changes = {"moving_var": np.zeros(3), "eps": 0, "beta": [-1, 0, 3], "max_calib_range": 127.5}
    output, _, _ = mxnet.quantized_batch_norm(**arguments(**changes))
    assert (output == [[-1], [0], [3]]).all()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"data": np.ones((2, 3), np.float32)}, TypeError, "data.*int8"),
        ({"data": np.ones((2, 3), np.int16)}, TypeError, "data.*int8"),
        ({"axis": 3}, ValueError, "^axis"),
        ({"axis": 2}, ValueError, "gamma"),
        ({"moving_var": np.ones(4)}, ValueError, "moving_var"),
        ({"min_data": [0, 1]}, ValueError, "min_data"),
        ({"max_calib_range": None}, TypeError, "max_calib_range"),
        ({"min_calib_range": np.nan}, ValueError, "min_calib_range"),
        ({"max_calib_range": 1e39}, ValueError, "max_calib_range"),
        ({"min_calib_range": 0, "max_calib_range": 0}, ValueError, "calib_range"),
        ({"eps": -1}, ValueError, "eps"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        mxnet.quantized_batch_norm(**arguments(**changes))
