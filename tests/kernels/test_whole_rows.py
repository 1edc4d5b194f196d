"""Layer and RMS norm's fused loops, and tiles that hold several small samples."""

import numpy as np
import pytest

import fastnorm
from tests.support import inputs
from tests.support.bounds import assert_same_bits
from tests.support.inputs import F32, F64, FLOATS, constant, noise
from tests.support.problems import build, each

pytestmark = pytest.mark.cpu_only
ROW_NORMS = ["layer", "rms", "mvn", "add_layer"]


def rows_of(norm, rows, length, dtype=F32, **options):
    return build(norm, (rows, length), (0, 1), dtype, axis=1, **options)


@each("norm", ROW_NORMS)
@each("dtype", FLOATS)
@each("length", [2, 12, 33, 129, 257, 1000])
def test_every_count_of_rows_left_over(norm, dtype, length, device):
    for rows in (4, 7, 18, 37):
        rows_of(norm, rows, length, dtype, x=noise(3)).check(device)


@pytest.mark.large
@each("norm", ROW_NORMS)
@each("length", [4099, 8191, 8192, 8193])
def test_rows_around_the_longest_that_stays_in_cache(norm, length, device):
    rows_of(norm, 18, length, x=noise(3)).check(device, out="in_place")


@each("norm", ROW_NORMS)
@each("length", [12, 600])
@each("trouble", ["huge", "constant", "step", "huge dy"])
def test_a_hard_row_late_in_a_tile(norm, length, trouble, device):
    """The rows before it are written by then, and in place their residuals have been added."""
    problem = rows_of(norm, 300, length)
    x, dy = problem.x.copy(), problem.dy.copy()
    x[270] = {"huge": x[270] * 1e25, "constant": 100.1, "step": np.arange(length) < 1}.get(
        trouble, x[270]
    )
    dy[270] *= 1e30 if trouble == "huge dy" else 1
    result, plain = problem.but(x=x, dy=dy).check(device, "in_place"), problem.run(device)
    others = np.arange(300) != 270
    assert_same_bits(result.y[others], plain.y[others])
    assert_same_bits(result.dx[others], plain.dx[others])


@pytest.mark.large
def test_a_large_unaligned_output_has_the_bits_of_one_in_place(device):
    problem = rows_of("layer", 2200, 1000)
    dy = problem.dy.copy()
    dy[21, 0] = np.nan
    problem = problem.but(dy=dy)
    problem.run(device).assert_same_bits(problem.run(device, "in_place"), ["dweight", "dbias"])


def test_zeros_keep_their_signs_beside_an_extreme_row(device):
    problem = rows_of("rms", 8, 40)
    x, dy = problem.x.copy(), problem.dy.copy()
    x[:, :9], dy[:, :9] = -0.0, 0
    plain = problem.but(x=x.copy(), dy=dy).run(device)
    x[7] *= 1e25
    assert_same_bits(problem.but(x=x, dy=dy).run(device).dx[:7], plain.dx[:7])


@each("absent", ["weight", "bias"])
@each("parameter_type", FLOATS)
def test_parameters_that_need_a_copy(absent, parameter_type, device):
    options = {absent: None, "parameter_type": parameter_type}
    rows_of("layer", 70, 50, x=inputs.mixed(noise(), noise(0, 1e30)), **options).check(device)


@each("norm", ["mvn", "layer", "instance", "group"])
@each("shape", [(700, 17, 3), (1100, 3, 3), (37, 4, 8)])
@each("x", ["ordinary", "hard"])
def test_many_small_samples(norm, shape, x, device):
    source = noise(3) if x == "ordinary" else inputs.mixed(*[noise(3)] * 6, noise(0, 1e30))
    options = {"axis": 1} if norm in ("mvn", "layer") else {"channel_axis": 2}
    if norm == "group":
        options["num_groups"] = 2 - shape[2] % 2
    build(norm, shape, (0, 1, 2), x=source, **options).check(device)


def test_a_small_sample_with_weights_of_its_own_has_the_same_bits_alone(device):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((2, 77, 6), F32), rng.standard_normal((2, 6), F32)
    alone = fastnorm.instance_norm(x[:1], weight[:1], channel_axis=-1)
    assert_same_bits(alone, fastnorm.instance_norm(x, weight, channel_axis=-1)[:1])


@each("shape", [(2, 70, 300), (3, 2, 40_000), (5, 1100, 256)])
def test_inference_in_address_order(shape, device):
    build("inference", shape, (0, 1, 2), x=noise(3)).check(device)


@each("dtype", [bool, np.int8, np.int32, np.uint32, np.int64, np.uint64])
@each("axis", [0, 1])
def test_every_integer_type_is_read_where_it_lies(dtype, axis, device):
    info = np.iinfo(np.uint8 if dtype is bool else dtype)
    x = np.random.default_rng(0).integers(info.min, info.max, (70, 301), info.dtype)
    x = (x // 128 * 255).view(bool) if dtype is bool else x  # Pillow's True is 255.
    wide = (x.view(np.uint8) != 0 if dtype is bool else x).astype(F64)
    expected = (wide - wide.mean(axis, keepdims=True)) / wide.std(axis, keepdims=True)
    bound = 1e-6 if x.itemsize == 1 else 1e-14
    np.testing.assert_allclose(fastnorm.mvn(x, axis=axis, eps=0), expected, bound, bound)


@each("shape", [(2, 1), (2, 40), (50_000, 1), (50_000, 3)])
@each("order", "CF")
class TestFloat64AtTheEndsOfItsRange:
    def signs(self, shape, order):
        return np.array(
            np.broadcast_to(np.resize([1.0, -1.0], shape[0])[:, None], shape), order=order
        )

    @each("size", [1e-320, 1e-200, 1e-160, 1e160, 1e300])
    def test_a_variance_that_cannot_be_held_gives_nan(self, shape, order, size, device):
        assert np.isnan(fastnorm.mvn(self.signs(shape, order) * size, axis=0, eps=0)).all()

    def test_eps_hides_an_underflow(self, shape, order, device):
        x = self.signs(shape, order) * 1e-200
        np.testing.assert_allclose(fastnorm.mvn(x, axis=0, eps=0.25), 2 * x, rtol=1e-14)

    @each("value", [0.0, 1e-320, 1.1e-200, 1.1e200])
    def test_a_constant_is_still_one(self, shape, order, value, device):
        problem = build(
            "mvn", shape, (0, 1) if order == "C" else (1, 0), F64, x=constant(value), axis=0
        )
        assert not fastnorm.mvn(problem.x, axis=0, eps=0).any()


def test_float64_chunks_that_are_each_constant(device):
    x = np.repeat([1e-200, 2e-200], 32768)
    assert np.isnan(fastnorm.mvn(x, axis=0, eps=0)).all()


def test_given_moments_whose_variance_overflowed_give_nan(device):
    given = fastnorm.Moments(np.array(2), np.array(0.0), np.array(np.inf))
    assert np.isnan(fastnorm.mvn([1e200, -1e200], axis=0, moments=given)).all()
