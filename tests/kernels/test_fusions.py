"""Activations, per-sample parameters, residual adds and integer input."""

import numpy as np
import pytest

import fastnorm
from tests.support import inputs, reference
from tests.support.bounds import assert_same_bits
from tests.support.inputs import (
    F32,
    F64,
    FLOATS,
    available,
    cast,
    constant,
    noise,
    padding,
    uniform,
)
from tests.support.problems import ACTIVATABLE, ACTIVATIONS, LAYOUTS, each, make

pytestmark = each("layout", LAYOUTS)


@each("activation", ACTIVATIONS)
class TestActivations:
    @each("norm", ACTIVATABLE)
    @each("dtype", FLOATS)
    def test_forward_and_backward(self, norm, layout, dtype, activation, device):
        make(norm, layout, dtype, activation=activation).check(device)

    @each("norm", ["batch", "group", "layer"])
    def test_hard_values(self, norm, layout, activation, device):
        for x in (noise(1e6), noise(0, 1e30), inputs.outlier(1e8, 0)):
            make(norm, layout, x=x, activation=activation, negative_slope=0.2).check(device)

    @each("dtype", [F32, F64])
    def test_the_whole_curve_and_its_slope(self, layout, dtype, activation, device):
        """With a zero weight, y is the activation of the bias, and dbias its slope."""
        z = np.concatenate([np.linspace(0.001, 12, 2000), np.geomspace(1e-30, 3e38, 1000)])
        z = cast(np.concatenate([z, -z]), dtype)
        options = {"weight": constant(0), "dy": constant(1), "activation": activation}
        problem = make("inference", layout, dtype, 2, z.size, **options)
        problem.but(bias=z, dy=np.ones_like(problem.dy)).check(device)

    @each("dtype", available(inputs.BF16, F32, F64))
    def test_large_inputs_stay_finite(self, layout, dtype, activation, device):
        for scale in (30, 1e4, 1e30):
            problem = make("group", layout, dtype, weight=noise(0, scale), activation=activation)
            result = problem.run(device)
            problem.exact.y.check(result.y)
            assert all(
                np.isfinite(grad).all() for grad in (result.dx, result.dweight, result.dbias)
            )

    @each("dtype", FLOATS)
    def test_nan_passes_through(self, layout, dtype, activation, device):
        problem = make("inference", layout, dtype, activation=activation)
        x = problem.x.copy(order="K")
        x[0, 1, 2], x[1, 2, 49] = np.nan, -np.nan
        np.testing.assert_array_equal(np.isnan(problem.but(x=x).run(device).y), np.isnan(x))

    def test_with_a_mask_and_per_sample_parameters(self, layout, activation, device):
        options = {"mask": padding("right"), "per_sample": True, "activation": activation}
        make("group", layout, samples=3, **options).check(device, out="in_place")


@each("slope", [0.0, 0.2, 1.0, 1.5, -0.5])
def test_negative_slope(layout, slope, device):
    make("instance", layout, activation="leaky_relu", negative_slope=slope).check(device)


@pytest.mark.large
@each("norm", ["batch", "group", "layer"])
@each("activation", ["relu", "silu"])
@each("sizes", [(70_002, 2, 1), (27, 1100, 2)])
def test_activations_over_chunks_and_tiles(norm, layout, activation, sizes, device):
    make(norm, layout, F32, *sizes, x=noise(1e3), activation=activation).check(device)


@each("norm", ["instance", "group"])
class TestPerSampleParameters:
    @each("dtype", FLOATS)
    def test_forward_and_backward(self, norm, layout, dtype, device):
        for samples, width in [(1, 4), (4, 4), (3, 1), (5, 19)]:
            make(norm, layout, dtype, 150, width, samples, per_sample=True).check(device)

    def test_one_of_the_two_may_be_shared_or_absent(self, norm, layout, device):
        problem = make(norm, layout, samples=3, per_sample=True)
        for name in ("weight", "bias"):
            problem.but(**{name: None}).check(device)
            problem.but(**{name: getattr(problem, name)[0]}).check(device)

    @pytest.mark.large
    @each("sizes", [(70_002, 2, 2), (27, 1100, 2), (6, 3, 5000)])
    def test_over_chunks_and_tiles(self, norm, layout, sizes, device):
        make(norm, layout, F32, *sizes, per_sample=True).check(device)


def with_stream(problem, stream_type):
    """The problem with a residual of this type, and a gradient flowing back through the total."""
    rng = np.random.default_rng(1)
    residual = np.empty_like(problem.x, stream_type)
    residual[...] = rng.normal(3, 2, residual.shape)
    dtotal = np.empty_like(problem.x, reference.total_type(problem.x, residual))
    dtotal[...] = rng.standard_normal(dtotal.shape)
    return problem.but(residual=residual, dtotal=dtotal)


@each("norm", ["add_layer", "add_rms"])
class TestResidualAdd:
    @each("dtype", FLOATS)
    @each("stream_type", FLOATS)
    def test_any_pair_of_types(self, norm, layout, dtype, stream_type, device):
        problem = with_stream(make(norm, layout, dtype), stream_type)
        result = problem.check(device, out="fresh")
        problem.run(device, out="in_place").assert_same_bits(result)

    def test_y_is_the_norm_of_the_total_as_stored(self, norm, layout, device):
        """At 2048, float16 keeps even numbers only: the residual is rounded away."""
        problem = make(norm, layout, inputs.F16, x=constant(4096), eps=0)
        residual = cast(np.resize([0.5, -0.25, 0.75, 0], problem.x.shape), inputs.F16)
        result = problem.but(residual=residual).check(device)
        assert (result.total == 2048).all()

    def test_residual_and_dtotal_in_another_layout(self, norm, layout, device):
        problem = with_stream(make(norm, layout), F32)
        moved = {n: np.asfortranarray(getattr(problem, n)) for n in ("residual", "dtotal")}
        problem.but(**moved).run(device).assert_same_bits(problem.run(device))

    def test_outputs_may_overwrite_either_input(self, norm, layout, device):
        problem = with_stream(make(norm, layout), F32)
        expected = problem.run(device)
        x, residual, dy, dtotal = map(
            device.put, (problem.x, problem.residual, problem.dy, problem.dtotal)
        )
        parameters = [device.put(p) for p in problem.arguments()[1]]
        y, total, stats = getattr(fastnorm, problem.function)(
            x, residual, *parameters, axis=1, out=residual, total_out=x, return_stats=True
        )
        backward = getattr(fastnorm, f"{problem.function}_backward")
        backward(dy, dtotal, total, stats, *parameters, axis=1, out=dtotal)
        for name, array in [("y", y), ("total", total), ("dx", dtotal)]:
            assert_same_bits(device.get(array), getattr(expected, name), name)

    @pytest.mark.large
    @each("sizes", [(70_002, 2, 1), (27, 1100, 2), (768, 100, 2)])
    def test_in_place_over_chunks_and_tiles(self, norm, layout, sizes, device):
        problem = with_stream(make(norm, layout, F32, *sizes, x=inputs.step(1e3, 0.03)), F32)
        problem.check(device, out="in_place")


@each("dtype", map(np.dtype, ["uint8", "int16", "uint16"]))
class TestIntegerImages:
    @each("norm", ["mvn", "mvn_outside", "mvn_mean"])
    def test_mvn_over_the_whole_range_and_at_its_top(self, norm, layout, dtype, device):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        for x in (uniform(low, high + 1), inputs.two_valued(high, high - 1, 0.1), constant(low)):
            for sizes in [(1, 2), (31, 3), (65, 17), (2500, 3)]:
                make(norm, layout, dtype, *sizes, x=x).check(device)

    def test_a_masked_foreground(self, layout, dtype, device):
        mask = inputs.random_mask((0, 2), share=0.3)
        make("mvn", layout, dtype, 2500, 3, x=uniform(100, 250), mask=mask).check(device)

    @pytest.mark.large
    def test_moments_whose_integer_sums_would_overflow(self, layout, dtype, device):
        high = np.iinfo(dtype).max
        problem = make("mvn", layout, dtype, 300_000, 3, 1, x=uniform(high - 3, high + 1))
        moments = fastnorm.moments(device.put(problem.x), axis=2)
        exact = reference.moments(problem.x, axis=2)
        exact.mean.check(device.get(moments.mean))
        exact.var.check(device.get(moments.var))
