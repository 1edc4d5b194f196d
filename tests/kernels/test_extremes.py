"""Weights, gradients and units at the ends of float32's range."""

import numpy as np
import pytest

import fastnorm
from tests.support import inputs
from tests.support.bounds import assert_same_bits
from tests.support.inputs import F32, constant, noise, two_valued
from tests.support.problems import LAYOUTS, each, make

WEIGHTED = ["batch", "inference", "instance", "group", "layer"]


def test_a_weight_whose_product_with_rstd_overflows(device):
    x = np.float32([[[0, 0.01, 0.02, 0.01]]])
    y = fastnorm.instance_norm(x, np.float32([1e37]))
    np.testing.assert_allclose(y.ravel(), [-1.291e37, 0, 1.291e37, 0], rtol=1e-3, atol=1e31)


@each("layout", LAYOUTS)
@each("norm", WEIGHTED)
@pytest.mark.parametrize(
    ("std", "weight", "dy"),
    [(1e-2, 1e37, 1e-5), (1e7, 1e-30, 1e20), (1e17, 1e-11, 1e20), (1e-17, 1e11, 1e-20)],
)
def test_any_weight_at_any_scale(norm, layout, std, weight, dy, device):
    sources = {"x": noise(0, std), "dy": noise(0, dy), "weight": two_valued(weight, 1.0, 0.5)}
    make(norm, layout, **sources, bias=None, eps=0).check(device)


@each("layout", LAYOUTS)
def test_a_wild_weight_changes_no_other_sample(layout, device):
    problem = make("instance", layout, per_sample=True)
    weight = problem.weight.copy()
    weight[0] = 1e30
    tame, wild = problem.run(device), problem.but(weight=weight).check(device)
    assert_same_bits(wild.y[1], tame.y[1])
    assert_same_bits(wild.dx[1], tame.dx[1])


@each("layout", LAYOUTS)
@each("norm", WEIGHTED)
@each("weight", [0, 1e-10])
@each("out", ["given", "in_place"])
def test_a_small_weight_does_not_hide_a_huge_gradient(norm, layout, weight, out, device):
    def halves(rng, shape):
        """They cancel, whether a weight's gradient is a sum within groups or across them."""
        first, second = (np.where(np.arange(size) < size // 2, 1, -1) for size in shape)
        return 1e38 * np.outer(first, second)

    problem = make(norm, layout, F32, 192, 16, dy=halves, weight=constant(weight))
    assert np.isfinite(problem.check(device, out).dbias).all()


@each("layout", LAYOUTS)
@each("activation", [None, "silu"])
def test_a_nan_weight_at_a_masked_position_reaches_nothing(layout, activation, device):
    problem = make("layer", layout)
    valid = np.arange(problem.weight.size) != 3
    problem = problem.but(mask=valid[None, :, None], activation=activation)
    spoiled = problem.but(weight=np.where(valid, problem.weight, np.nan).astype(F32))
    spoiled.run(device).assert_same_bits(problem.run(device))


@each("layout", LAYOUTS)
@each("norm", ["batch", "layer"])
@each("unit", [1e-25, 1e-9, 1e9, 1e25])
def test_neighbours_in_different_units(norm, layout, unit, device):
    x = inputs.mixed(noise(1), noise(unit, unit))
    make(norm, layout, F32, 300, 37, x=x, eps=0).check(device)


@each("layout", LAYOUTS)
@each("norm", ["batch", "group", "layer"])
@each("std", [1.8e-8, 1.2e-6])
def test_a_large_rstd_does_not_magnify_what_underflowed(norm, layout, std, device):
    sources = {"x": noise(0, std), "dy": noise(0, 1e-30), "weight": constant(1e-12)}
    make(norm, layout, **sources, bias=None, eps=0).check(device)


def test_a_given_variance_that_is_infinite_still_gives_the_bias(device):
    x, bias = np.ones((3, 2), F32), np.float32([4, 5])
    statistics = {"running_mean": np.zeros(2, F32), "running_var": np.full(2, np.inf, F32)}
    assert (fastnorm.batch_norm(x, None, bias, **statistics) == bias).all()
