"""The kernels at the ends of float32's and float64's range.

What is `gpu_only` goes beyond the manual's promises: the CPU may give NaN there, or other bits.
"""

import numpy as np
import pytest

import fastnorm
from tests.support.bounds import assert_same_bits
from tests.support.inputs import BF16, F32, F64, available, constant, noise, two_valued
from tests.support.problems import LAYOUTS, each, make

NORMS = ["batch", "inference", "group", "layer", "rms"]
LEAST = 5e-324


def on_a_gpu(value):
    return pytest.param(value, marks=pytest.mark.gpu_only, id=str(value))


@each("layout", LAYOUTS)
@each("norm", NORMS)
@each("dtype", available(F32, BF16))
@pytest.mark.parametrize(
    ("x", "dy", "weight"),
    [
        (1e-39, 1e-10, 1),  # Each of these three is subnormal in turn.
        (1e-20, 1e-40, 1e10),
        (1e-20, 1e10, 1e-40),
        (1e-30, 1e-30, 1e-30),  # dy * weight underflows, and then overflows, but dx does neither.
        (1e30, 1e30, 1e30),
        (1e-30, 1e20, 1e-20),  # So with dy * rstd.
        (1e30, 1e-20, 1e20),
        (1e-20, 1e20, 1e20),  # dx is infinite, but the parameters' gradients are not.
    ],
)
def test_any_three_magnitudes(norm, layout, dtype, x, dy, weight, device):
    sources = {"x": noise(0, x), "dy": noise(0, dy), "weight": noise(0, weight)}
    make(norm, layout, dtype, 48, 4, **sources, bias=None, eps=0).check(device)


@each("layout", LAYOUTS)
def test_a_huge_weight_and_a_huge_dy_that_never_meet(layout, device):
    problem = make("layer", layout, weight=two_valued(1e35, 0.0, 0.5), x=noise(0, 1e-20), eps=0)
    weight, dy = problem.weight.copy(), problem.dy.copy(order="K")
    dy *= np.where(weight == 0, F32.type(1e35), 0)[:, None]
    weight[0], dy[:, 0] = 1e-20, 1e-20
    assert problem.but(weight=weight, dy=dy).check(device).dx.all()


def test_subnormal_results_are_not_flushed(device):
    x = np.float32([[-1, 1]])
    y = fastnorm.layer_norm(device.put(x), device.put(np.float32([1e-40] * 2)), eps=0)
    assert_same_bits(device.get(y), x * np.float32(1e-40))


def test_subnormal_statistics_are_not_flushed(device):
    x, mean, std = (device.put(np.float32(v) * 2.0**-140) for v in ([1, 8], [-3, 2], [2, 3]))
    assert device.get(fastnorm.standardize(x, mean, std, channel_axis=0)).tolist() == [2, 2]


@each("layout", LAYOUTS)
@each("activation", [None, "relu"])
@each("weight", [0, 1e-3])
def test_given_statistics_whose_h_overflows(layout, activation, weight, device):
    sources = {"x": noise(0, 1e37), "dy": noise(0, 1e-6), "weight": constant(weight)}
    problem = make("inference", layout, **sources, activation=activation)
    ones = np.ones_like(problem.weight)
    result = problem.but(running_mean=0 * ones, running_var=1e-4 * ones).check(device)
    assert all(np.isfinite(values).all() for values in (result.y, result.dweight))


@each("layout", LAYOUTS)
@each("dtype", [on_a_gpu(F32), F64])
@each("length", [6, 150, 3000])
def test_given_moments_change_no_bit(layout, dtype, length, device):
    for source in (noise(), noise(1e5), noise(0, 1e20)):
        x = device.put(make("mvn", layout, dtype, length, x=source).x)
        given = fastnorm.mvn(x, axis=2, moments=fastnorm.moments(x, axis=2))
        assert_same_bits(device.get(given), device.get(fastnorm.mvn(x, axis=2)))


def results_of(source, layout, length, device, eps=0):
    """The mean and variance, and y, of float64 data."""
    x = device.put(make("mvn", layout, F64, length, 3, 1, x=source).x)
    moments = fastnorm.moments(x, axis=2)
    return map(device.get, (moments.mean, moments.var, fastnorm.mvn(x, axis=2, eps=eps)))


def alternating(size):
    return lambda rng, shape: np.resize([-size, size], shape)


def one_differs(common, rare):
    return lambda rng, shape: np.tile([common] * (shape[1] - 1) + [rare], (shape[0], 1))


UNDERFLOWING = {
    "noise": noise(0, 1e-200),
    "sums_of_0": alternating(1e-200),
    "last_bit": one_differs(1e-150, np.nextafter(1e-150, 1)),
    "least_among_zeros": one_differs(0, LEAST),
    "subnormal_variance": noise(0, 1e-158),
}


@each("layout", LAYOUTS)
@each("length", [6, 9000])
class TestFloat64:
    @each("kind", UNDERFLOWING)
    def test_a_variance_that_underflows_is_not_0(self, kind, layout, length, device):
        _, var, y = results_of(UNDERFLOWING[kind], layout, length, device)
        assert ((var > 0) & (var < np.finfo(F64).tiny)).all()
        assert np.isnan(y).all()

    def test_eps_may_hide_it(self, layout, length, device):
        *_, y = results_of(alternating(1e-200), layout, length, device, eps=0.25)
        np.testing.assert_allclose(abs(y), 2e-200, rtol=1e-15)

    @each("size", [1e155, on_a_gpu(1.7e308)])
    def test_a_variance_that_overflows_gives_nan(self, size, layout, length, device):
        mean, var, y = results_of(alternating(size), layout, length, device)
        assert np.isnan(y).all()
        assert not np.isfinite(var).any()
        assert (abs(mean) < 1e-14 * size).all()

    @each("size", [1e-153, on_a_gpu(1e154)])
    def test_one_that_just_fits_is_right(self, size, layout, length, device):
        _, var, y = results_of(alternating(size), layout, length, device)
        np.testing.assert_allclose(var, size**2, rtol=1e-14)
        np.testing.assert_allclose(abs(y), 1, rtol=1e-14)

    @each("value", [LEAST, -1.1e-200, 1.1e200, on_a_gpu(np.finfo(F64).max)])
    def test_a_constant_keeps_its_mean_and_no_variance(self, value, layout, length, device):
        mean, var, y = results_of(constant(value), layout, length, device, eps=1e-5)
        assert (mean == value).all()
        assert not var.any()
        assert not y.any()


@each("var", [1e-310, np.inf])
def test_given_moments_beyond_float64_give_nan(var, device):
    moments = fastnorm.Moments(*map(device.put, (np.array([2]), np.zeros(1), np.full(1, var))))
    y = fastnorm.mvn(device.put(np.array([[-1.0, 1]])), axis=1, eps=0, moments=moments)
    assert np.isnan(device.get(y)).all()
