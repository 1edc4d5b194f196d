"""Tens of millions of values, up to more than 2^31.

The input is a small problem repeated along one axis. That changes no statistic, so the small
problem's reference judges every element. The period is odd, so that a wrapped offset shows.
"""

from dataclasses import replace

import numpy as np
import pytest

import fastnorm
from tests.support import reference
from tests.support.bounds import assert_same_bits
from tests.support.inputs import F16, F32, F64, FLOATS, noise
from tests.support.problems import LAYOUTS, SIX_NORMS, each, make

pytestmark = pytest.mark.large


def repeat(array, axis, times):
    """np.tile along one axis, keeping the memory order."""
    order = np.argsort([-stride for stride in array.strides], kind="stable")
    repeats = [times if a == axis else 1 for a in order]
    return np.tile(array.transpose(order), repeats).transpose(np.argsort(order))


def worst_period(array, axis, expected):
    """For each position in the period, the repeat that lies farthest from the exact value."""
    shape = array.shape
    periods = array.reshape(*shape[:axis], -1, expected.value.shape[axis], *shape[axis + 1 :])
    first = periods[(slice(None),) * axis + (slice(1),)]
    bits = f"u{array.itemsize}"
    if (periods.view(bits) == first.view(bits)).all():
        return first.squeeze(axis)
    low, high = periods.min(axis), periods.max(axis)
    return np.where(abs(low - expected.value) > abs(high - expected.value), low, high)


def check_repeated(small, axis, times, device, in_place=True):
    weighted = small.options.get("axis") == axis and small.weight is not None
    _, positional, options = small.arguments()
    positional = [
        device.put(np.tile(p, times if weighted else 1)) if isinstance(p, np.ndarray) else p
        for p in positional
    ]
    options = {k: v for k, v in options.items() if k in ("axis", "activation")}

    x = device.put(repeat(small.x, axis, times))
    y, stats = getattr(fastnorm, small.function)(x, *positional, **options, return_stats=True)
    small.exact.y.check(worst_period(device.get(y), axis, small.exact.y))
    del y

    dy = device.put(repeat(small.dy, axis, times))
    backward = getattr(fastnorm, f"{small.function}_backward")
    dx, *parameter_grads = backward(
        dy, x, stats, *positional, **options, out=dy if in_place else None
    )
    del x
    exact_dx, *exact_parameter_grads = small.exact_grads
    exact_dx.check(worst_period(device.get(dx), axis, exact_dx))
    for expected, grad in zip(exact_parameter_grads, parameter_grads, strict=True):
        if expected is not None and weighted:
            expected.check(worst_period(device.get(grad), 0, expected))
        elif expected is not None:
            summed = replace(expected, value=expected.value * times, slack=expected.slack * times)
            summed.check(device.get(grad))


def check_long_groups(norm, layout, dtype, length, device):
    period = 3003
    interleaved = (layout == "first") == (norm in ("layer", "rms")) and norm != "group"
    small = make(norm, layout, dtype, period, 1 + interleaved, 1, x=noise(100), dy=noise(1))
    check_repeated(small, small.options.get("axis", 2), length // period + 1, device)


@each("layout", LAYOUTS)
@each("norm", SIX_NORMS)
@each("dtype", FLOATS)
def test_millions_of_values_in_one_group(norm, layout, dtype, device):
    check_long_groups(norm, layout, dtype, 2**25 if dtype == F32 else 2**21, device)


@each("layout", LAYOUTS)
@each("norm", ["group", "layer"])
@each("dtype", [F32, F16])
def test_outputs_large_enough_to_bypass_the_cache(norm, layout, dtype, device):
    small = make(norm, layout, dtype, length=771, width=21, samples=3, dy=noise(0, 0.1))
    check_repeated(small, 0, 2**25 // small.x.nbytes + 1, device, in_place=False)


@pytest.mark.cpu_only
@each("norm", ["layer", "instance"])
@each("activation", [None, "silu"])
@each("dtype", FLOATS)
def test_where_a_streamed_output_starts_changes_no_bit(norm, activation, dtype, device):
    shape = (2**24 // (1031 * dtype.itemsize) + 1, 1, 1031)
    x, dy = np.random.default_rng(0).standard_normal((2, *shape), F32).astype(dtype)
    weight = np.full(1031 if norm == "layer" else 1, 1.5, dtype)
    forward, backward = (getattr(fastnorm, f"{norm}_norm{end}") for end in ("", "_backward"))

    def results(offset):
        y, dx = (np.empty(x.size + offset, dtype)[offset:].reshape(shape) for _ in range(2))
        _, stats = forward(x, weight, weight, activation=activation, out=y, return_stats=True)
        return y, *backward(dy, x, stats, weight, weight, activation=activation, out=dx)

    for actual, expected in zip(results(3), results(0), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.cpu_only
@each("columns", [3, 32, 320, 771, 2048])
@each("dtype", [F16, F32, F64])
def test_where_a_streamed_table_starts_changes_no_bit(columns, dtype, device):
    shape = (2**24 // (columns * dtype.itemsize) + 1, columns)
    rng = np.random.default_rng(0)
    x, weight = rng.random(shape, F32).astype(dtype), rng.random(columns)

    def results(offset):
        memory = np.empty((2, x.size + 64), dtype)
        starts = [offset + -row.ctypes.data % 64 // dtype.itemsize for row in memory]
        y, dx = (row[at:][: x.size].reshape(shape) for row, at in zip(memory, starts, strict=True))
        _, stats = fastnorm.batch_norm(x, weight, weight, training=True, out=y, return_stats=True)
        return y, *fastnorm.batch_norm_backward(y, x, stats, weight, weight, out=dx)

    for actual, expected in zip(results(3), results(0), strict=True):
        assert_same_bits(actual, expected)


def test_ten_million_temperatures(device):
    x = np.random.default_rng(0).random((10_000_000, 2), F32) * 70 + 250
    moments = fastnorm.moments(device.put(x), axis=0)
    mean, var = device.get(moments.mean), device.get(moments.var)
    assert mean.round(1).tolist() == [285.0, 285.0]
    assert np.sqrt(var).round(1).tolist() == [20.2, 20.2]
    exact = reference.moments(np.asfortranarray(x), axis=0)
    exact.mean.check(mean)
    exact.var.check(var)


@pytest.mark.huge
@each("layout", LAYOUTS)
@each("norm", SIX_NORMS)
def test_over_2_to_the_31_elements(norm, layout, device):
    small = make(norm, layout, F16, length=771, width=21, samples=3, parameter_type=F32)
    check_repeated(small, 0, 2**31 // small.x.size + 100, device)


@pytest.mark.huge
@each("layout", LAYOUTS)
def test_over_2_to_the_31_values_in_one_group(layout, device):
    small = make("group", layout, F16, length=3003, width=1, samples=1, parameter_type=F32)
    check_repeated(small, 2, 2**31 // small.x.size + 100, device)
