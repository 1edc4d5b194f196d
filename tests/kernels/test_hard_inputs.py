"""Values that break the usual formulas, for every norm, layout and type."""

import numpy as np
import pytest

import fastnorm
from tests.support import inputs
from tests.support.bounds import assert_same_bits
from tests.support.inputs import (
    BF16,
    F16,
    F32,
    F64,
    FLOATS,
    available,
    cast,
    constant,
    noise,
    outlier,
    uniform,
)
from tests.support.problems import CENTRED, LAYOUTS, NORMS, SIX_NORMS, each, make

WIDE_RANGE = available(BF16, F32, F64)
LARGEST = float(np.finfo(np.float32).max)

# The types that can hold each kind, and how to make it.
KINDS = {
    "plain": (FLOATS, {}),
    "mean_1e3": (FLOATS, {"x": noise(1e3)}),
    "mean_-1e4": (FLOATS, {"x": noise(-1e4)}),
    "mean_1e6": (WIDE_RANGE, {"x": noise(1e6)}),
    "mean_1e13": ([F64], {"x": noise(1e13)}),
    "last_bit_differs": ([F32], {"x": inputs.two_valued(2.0**24 - 1, 2.0**24, 0.02), "eps": 0}),
    "first_is_6e4": ([F16], {"x": outlier(6e4, 0)}),
    "first_is_1e8": (WIDE_RANGE, {"x": outlier(1e8, 0)}),
    "last_is_1e30": ([F32], {"x": outlier(1e30, -1)}),
    "every_16th_is_far": ([F32, F64], {"x": outlier(1e4, (0, None, 16))}),
    "one_is_0_at_mean_1e6": ([F32, F64], {"x": outlier(0, 37, mean=1e6)}),
    "drifting": ([F32, F64], {"x": inputs.drift(1e4)}),
    "starts_high": ([F32, F64], {"x": inputs.step(1e3, 0.03)}),
    "two_valued": ([F32, F64], {"x": inputs.two_valued(0.1, 0.7, 0.5), "dy": constant(0.1)}),
    "sparse": ([F32], {"x": inputs.two_valued(0.0, 1.1, 0.01), "eps": 0}),
    "heavy_tailed": ([F16, F32], {"x": inputs.heavy_tailed}),
    "scale_1e19": (WIDE_RANGE, {"x": noise(0, 1e19)}),
    "scale_1e30": (WIDE_RANGE, {"x": noise(0, 1e30)}),
    "scale_3e38": (WIDE_RANGE, {"x": uniform(-3e38, 3e38), "dy": noise(0, 1e10)}),
    "near_largest": ([F32], {"x": uniform(0.999 * LARGEST, LARGEST)}),
    "both_largest": ([F32], {"x": inputs.two_valued(LARGEST, -LARGEST, 0.05)}),
    "scale_6e4": ([F16], {"x": uniform(-65504, 65504), "dy": noise(0, 1e3)}),
    "scale_1e-6": ([F16], {"x": noise(0, 1e-6), "dy": noise(0, 1e-4), "eps": 0}),
    "scale_1e-20": ([F32], {"x": noise(0, 1e-20), "eps": 0}),
    "scale_1e-25": (WIDE_RANGE, {"x": noise(0, 1e-25), "eps": 0}),
    "scale_1e-30": (available(BF16, F32), {"x": noise(2e-29, 1e-30), "eps": 0}),
    "below_eps": ([F32], {"x": noise(0, 1e-25)}),
    "scale_1e150": ([F64], {"x": uniform(-1e150, 1e150)}),
    "scale_1e-150": ([F64], {"x": noise(2e-149, 1e-150), "eps": 0}),
    "dy_mean_1e3": ([F16, F32, F64], {"dy": noise(1e3)}),
    "dy_1e37": (available(BF16, F32), {"dy": uniform(-1e37, 3e37)}),
    "dy_1e-30": ([F32], {"dy": noise(0, 1e-30)}),
    "x_and_dy_1e30": ([F32], {"x": noise(0, 1e30), "dy": noise(0, 1e30)}),
    "x_and_dy_1e-25": ([F32], {"x": noise(0, 1e-25), "dy": noise(0, 1e-25), "eps": 0}),
    "x_and_dy_1e150": ([F64], {"x": uniform(-1e150, 1e150), "dy": uniform(-1e150, 1e150)}),
    "x_and_dy_1e-150": ([F64], {"x": noise(0, 1e-150), "dy": noise(0, 1e-150), "eps": 0}),
    "weight_1e30": (
        [F32],
        {"x": noise(0, 1e-12), "dy": noise(0, 1e-20), "weight": noise(0, 1e30), "eps": 0},
    ),
    "weight_1e-30": (
        [F32],
        {"x": noise(0, 1e12), "dy": noise(0, 1e20), "weight": noise(0, 1e-30), "bias": None},
    ),
}


def kinds(*dtypes):
    return pytest.mark.parametrize(
        ("dtype", "sources"),
        [
            pytest.param(dtype, sources, id=f"{name}-{dtype}")
            for name, (types, sources) in KINDS.items()
            for dtype in types
            if dtype in dtypes
        ],
    )


@each("layout", LAYOUTS)
@each("norm", NORMS)
@kinds(*FLOATS)
def test_short_groups(norm, layout, dtype, sources, device):
    make(norm, layout, dtype, length=150, width=5, **sources).check(device)


@pytest.mark.large
@each("layout", LAYOUTS)
@each("norm", ["batch", "group", "layer"])
@kinds(F32)
@each("length", [3000, 70_002])
def test_groups_of_several_blocks_or_chunks(norm, layout, dtype, sources, length, device):
    width = 17 if length < 10_000 else 2
    make(norm, layout, dtype, length, width, samples=1, **sources).check(device)


@each("layout", LAYOUTS)
@each("norm", [norm for norm in CENTRED if norm != "mvn_mean"])
def test_four_neighbours_at_40000(norm, layout, device):
    def neighbours(rng, shape):
        return np.broadcast_to(40000.0 + np.arange(4), shape)

    problem = make(norm, layout, length=4, x=neighbours, weight=None, bias=None)
    y = problem.check(device).y
    assert np.unique(y.astype(F64).round(3)).tolist() == [-1.342, -0.447, 0.447, 1.342]


def assert_gives_bias(problem, result):
    exact = problem.exact
    bias = np.broadcast_to(exact.b, exact.split).reshape(exact.shape).astype(F64)
    np.testing.assert_array_equal(result.y.astype(F64), bias)
    assert result.dweight is None or not result.dweight.any()


@each("layout", LAYOUTS)
@each("norm", CENTRED)
@each("dtype", FLOATS)
def test_a_constant_gives_exactly_bias(norm, layout, dtype, device):
    values = [100.1, 6e4, 0.0, -1e-3] + ([] if dtype == F16 else [1e10, 3e38, 1e-30])
    x = inputs.mixed(*map(constant, values))
    for length, eps in [(150, 1e-5), (7, 0.0), (2500, 0.0)]:
        problem = make(norm, layout, dtype, length, len(values), samples=1, x=x, eps=eps)
        result = problem.check(device)
        assert_gives_bias(problem, result)
        assert eps or norm == "mvn_mean" or not result.rstd.any()


@pytest.mark.large
@each("layout", LAYOUTS)
@each("norm", ["batch", "group", "layer"])
@each("dtype", [F32, F64])
def test_a_constant_cut_into_chunks_gives_exactly_bias(norm, layout, dtype, device):
    problem = make(norm, layout, dtype, 100_002, 2, samples=1, x=constant(100.1), eps=0)
    assert_gives_bias(problem, problem.run(device))


@each("layout", LAYOUTS)
@each("dtype", FLOATS)
def test_rms_norm_of_zeros_without_eps_is_zero(layout, dtype, device):
    result = make("rms", layout, dtype, x=constant(0), eps=0).check(device)
    assert not any(a.any() for a in (result.y, result.rstd, result.dx, result.dweight))


@each("layout", LAYOUTS)
@each("norm", CENTRED)
@each("dtype", FLOATS)
def test_one_value_for_each_statistic(norm, layout, dtype, device):
    for samples, width in [(1, 1), (1, 20), (2, 3), (33, 20)]:
        problem = make(norm, layout, dtype, 1, width, samples, x=noise(0, 100))
        result = problem.check(device)
        assert_gives_bias(problem, result)
        assert not result.dx.any(), problem


@each("layout", LAYOUTS)
@each("norm", ["batch", "instance", "group", "layer"])
@each("dtype", FLOATS)
def test_4096_rows_of_ones_sum_to_4096(norm, layout, dtype, device):
    sizes = {"batch": (4096, 8), "instance": (4, 8, 1024), "group": (6, 4, 2048)}
    problem = make(norm, layout, dtype, *sizes.get(norm, (8, 64, 64)), dy=constant(1))
    assert (problem.check(device).dbias == 4096).all()


@each("layout", LAYOUTS)
@each("norm", SIX_NORMS)
@each("dtype", FLOATS)
def test_dy_in_any_layout_acts_as_its_dense_copy(norm, layout, dtype, device):
    for samples in (1, 2):
        problem = make(norm, layout, dtype, samples=samples)
        dy = problem.dy
        for form in (
            inputs.in_order(dy, LAYOUTS["last" if layout == "first" else "first"]),
            np.broadcast_to(dy[:1, :1, :1], dy.shape),
            np.broadcast_to(dy[:, :1], dy.shape),
            np.repeat(dy, 2, axis=2)[:, :, ::2],
            dy[:, ::-1],
        ):
            dense = problem.but(dy=inputs.in_order(form, LAYOUTS[layout])).run(device)
            problem.but(dy=form).check(device).assert_same_bits(dense)


@each("layout", LAYOUTS)
@each("norm", [norm for norm in NORMS if "mvn" not in norm])
@each("dtype", FLOATS)
def test_absent_zero_and_negative_parameters(norm, layout, dtype, device):
    for weight, bias in [
        (None, None),
        (None, noise()),
        (noise(), None),
        (constant(0), noise()),
        (inputs.two_valued(-2.0, 0.0, 0.3), constant(0)),
    ]:
        make(norm, layout, dtype, x=noise(300), weight=weight, bias=bias).check(device)


@each("layout", LAYOUTS)
@each("norm", ["batch", "group", "layer", "rms"])
@each("dtype", FLOATS)
def test_parameters_and_dy_of_any_float_type(norm, layout, dtype, device):
    problem = make(norm, layout, dtype)
    for i, other in enumerate(FLOATS):
        changed = make(norm, layout, dtype, parameter_type=other)
        bias = None if norm == "rms" else cast(problem.bias, FLOATS[i - 1])
        changed.but(
            bias=bias, dy=cast(noise()(np.random.default_rng(i), problem.dy.shape), other)
        ).check(device)


@each("layout", LAYOUTS)
@each("norm", ["batch", "inference", "group", "layer", "add_rms"])
def test_any_gradient_may_be_left_out(norm, layout, device):
    problem = make(norm, layout)
    for needs in np.ndindex(2, 2, 2):
        problem.check(device, needs=tuple(map(bool, needs)))


@each("layout", LAYOUTS)
@each("norm", NORMS)
@each("dtype", FLOATS)
@each("axis", [0, 2])
def test_empty_input(norm, layout, dtype, axis, device):
    problem = make(norm, layout, dtype).map(lambda a: a.take([], axis))
    result = problem.check(device, out="fresh")
    assert result.y.shape == result.dx.shape == problem.x.shape
    assert not any(grad is not None and grad.any() for grad in (result.dweight, result.dbias))
    if norm == "batch":
        assert_same_bits(result.running_mean, problem.options["running_mean"])
        assert_same_bits(result.running_var, problem.options["running_var"])


@each("layout", LAYOUTS)
@each("dtype", available(F16, BF16))
def test_half_types_round_to_nearest_even(layout, dtype, device):
    """A zero weight leaves only the float32 bias to round: each tie, and the values beside it."""
    halves = np.arange(0, 0x8000, 7, dtype=np.uint16).view(dtype)
    halves = halves[np.isfinite(halves.astype(F32))]
    halves = halves[halves.astype(F32) > 1e-37]
    ties = (halves.astype(F64) + np.nextafter(halves, cast(0, dtype)).astype(F64)) / 2
    ties = np.append(ties, 65520).astype(F32)
    bias = np.concatenate([ties, -ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    problem = make("layer", layout, dtype, bias.size, 2, samples=1, weight=constant(0))
    y = problem.but(bias=bias).run(device).y
    assert_same_bits(y[0, :, 1], cast(bias, dtype))


@each("norm", ["layer", "rms"])
@each("length", [4, 40_000])
def test_a_variance_beyond_float64_gives_nan_and_not_zeros(norm, length, device):
    x = device.put(np.resize(np.array([1, 2, -1e200, 5], F64), (1, length)))
    assert np.isnan(device.get(getattr(fastnorm, f"{norm}_norm")(x))).all()
