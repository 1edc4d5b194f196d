"""Caffe2's InstanceNorm and SpatialBN beyond the recorded cases."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastnorm.compat import caffe2
from tests.support import reference
from tests.support.bounds import assert_same_bits

CHANNELS = 5
each_order = pytest.mark.parametrize("order", ["NCHW", "NHWC"])
CHANNEL_AXIS = {"NCHW": 1, "NHWC": -1}


def problem(order="NCHW", batch=6, spatial=(3, 4), dtype=np.float32):
    """X, scale, bias, mean, var and dY."""
    shape = (batch, CHANNELS, *spatial) if order == "NCHW" else (batch, *spatial, CHANNELS)
    rng = np.random.default_rng(0)
    scale, bias, mean, var = rng.uniform(0.5, 2, (4, CHANNELS)).astype(dtype)
    x, dy = rng.standard_normal((2, *shape)).astype(dtype)
    return [x, scale, bias, mean, var, dy]


@each_order
@pytest.mark.parametrize("spatial", [(), (7,), (3, 4), (2, 3, 2), (2, 1, 2, 3)])
def test_instance_norm_at_any_rank_recomputes_what_is_missing(device, order, spatial):
    x, scale, bias, _, _, dy = problem(order, spatial=spatial, dtype=np.float64)
    exact = reference.instance_norm(x, scale, bias, channel_axis=CHANNEL_AXIS[order])
    inputs = list(map(device.put, (x, scale, bias)))
    output, mean, inv_stdev = caffe2.instance_norm(*inputs, order=order, num_outputs=3)
    exact.y.check(device.get(output))
    exact.rstd.check(device.get(inv_stdev))
    for saved in (), (mean,), (None, inv_stdev), (mean, inv_stdev):
        grads = caffe2.instance_norm_gradient(*inputs, device.put(dy), *saved, order=order)
        exact.backward(dy).check(list(map(device.get, grads)))


@each_order
def test_instance_norm_with_two_outputs_in_place(device, order):
    host = problem(order)[:3]
    exact = reference.instance_norm(*host, channel_axis=CHANNEL_AXIS[order])
    inputs = list(map(device.put, host))
    exact.y.check(device.get(caffe2.instance_norm(*inputs, order=order)))
    output, mean = caffe2.instance_norm(*inputs, order=order, num_outputs=2, out=inputs[0])
    assert output is inputs[0]
    exact.y.check(device.get(output))
    exact.mean.check(device.get(mean))


def test_instance_norm_gradient_uses_the_statistics_it_is_given():
    x, scale, bias, _, _, dy = problem()
    zeros = np.zeros((len(x), CHANNELS), np.float32)
    _, scale_grad, _ = caffe2.instance_norm_gradient(x, scale, bias, dy, zeros + 3, zeros + 2)
    assert_allclose(scale_grad, (dy * (x - 3) * 2).sum((0, 2, 3)), atol=1e-4)


@each_order
def test_an_empty_batch_gives_zeros_and_no_blend(device, order):
    host = problem(order, batch=0)
    x, scale, bias, mean, var, dy = map(device.put, host)
    instance_dx, *zeros = caffe2.instance_norm_gradient(x, scale, bias, dy, order=order)
    zeros += caffe2.channel_stats(x, order=order)
    zeros += caffe2.channel_backprop_stats(x, mean, var, dy, order=order)
    assert device.get(instance_dx).shape == x.shape
    for shards in 1, 3:
        options = {"order": order, "num_batches": shards}
        y, _, _, *saved = caffe2.spatial_bn(x, scale, bias, mean, var, scale, bias, **options)
        dx, *grads = caffe2.spatial_bn_gradient(x, scale, dy, *saved, scale, bias, **options)
        assert device.get(y).shape == device.get(dx).shape == x.shape
        zeros += saved + grads
    for array in zeros:
        assert_same_bits(device.get(array), np.zeros(CHANNELS, np.float32))
    assert_array_equal([device.get(mean), device.get(var)], host[3:5])


def test_no_channels(device):
    x, empty = device.put(np.ones((2, 0, 3), np.float32)), device.put(np.ones(0, np.float32))
    results = caffe2.spatial_bn(x, empty, empty, empty, device.put(np.ones(0, np.float32)))
    results += caffe2.spatial_bn_gradient(x, empty, x, *results[3:])
    assert [device.get(result).size for result in results] == [0] * 8


def total(parts):
    return [first + second + third for first, second, third in zip(*parts, strict=True)]


@each_order
@pytest.mark.parametrize("unbiased", [False, True])
def test_equal_shards_match_one_big_batch(device, order, unbiased):
    x, scale, bias, mean, var, dy = problem(order)
    whole = caffe2.spatial_bn(
        x, scale, bias, mean.copy(), var.copy(), order=order, unbiased=unbiased
    )
    whole_grads = caffe2.spatial_bn_gradient(x, scale, dy, *whole[3:], order=order)

    def close(actual, expected):
        assert_allclose(device.get(actual), expected, rtol=1e-5, atol=1e-5)

    options = {"order": order, "num_batches": 3}
    shards = [slice(start, start + 2) for start in (0, 2, 4)]
    xs, dys = ([device.put(array[shard]) for shard in shards] for array in (x, dy))
    sums = total(caffe2.channel_stats(part, order=order) for part in xs)
    for shard, part in zip(shards, xs, strict=True):
        vectors = list(map(device.put, (scale, bias, mean, var)))
        y, *statistics = caffe2.spatial_bn(part, *vectors, *sums, unbiased=unbiased, **options)
        close(y, whole[0][shard])
        for pair in zip(statistics, whole[1:], strict=True):
            close(*pair)

    saved = statistics[2:]
    sums = total(
        caffe2.channel_backprop_stats(part, *saved, part_dy, order=order)
        for part, part_dy in zip(xs, dys, strict=True)
    )
    for shard, part, part_dy in zip(shards, xs, dys, strict=True):
        grads = caffe2.spatial_bn_gradient(part, vectors[0], part_dy, *saved, *sums, **options)
        close(grads[0], whole_grads[0][shard])
        close(grads[1], whole_grads[1] / 3)
        close(grads[2], whole_grads[2] / 3)


def test_sums_are_ignored_for_one_batch_and_in_test_mode():
    for options in {}, {"is_test": True, "num_batches": 2}:
        outputs = [np.empty_like(problem()[0]) for _ in range(2)]
        for out, sums in zip(outputs, ((), (np.ones(CHANNELS), np.ones(2))), strict=True):
            caffe2.spatial_bn(*problem()[:5], *sums, out=out, **options)
        assert_same_bits(*outputs)


def test_a_large_mean(device):
    x, scale, bias, mean, var, _ = problem()
    x += 10_000
    exact = reference.batch_norm(x, scale, bias)
    inputs = list(map(device.put, (x, scale, bias, mean, var)))
    exact.y.check(device.get(caffe2.spatial_bn(*inputs)[0]))

    def from_sums(dtype):
        sums = [2 * array for array in caffe2.channel_stats(inputs[0], dtype=dtype)]
        assert device.get(sums[0]).dtype == dtype
        return device.get(caffe2.spatial_bn(*inputs, *sums, num_batches=2)[0])

    assert_allclose(from_sums("float64"), exact.y.value, atol=1e-5)
    assert np.isfinite(from_sums(np.float32)).all()


def test_a_negative_variance_from_sums_is_clamped(device):
    host = [*problem()[:5], np.full(CHANNELS, 144.0), np.zeros(CHANNELS)]
    *_, var, _, saved_var = caffe2.spatial_bn(*map(device.put, host), num_batches=2, epsilon=0.25)
    assert_allclose(device.get(var), 0.9 * host[4], rtol=1e-6)
    assert (device.get(saved_var) == 2).all()


@pytest.mark.parametrize("batch", [0, 6])
@pytest.mark.parametrize(("wrong", "name"), [(3, "mean"), (4, "var")])
def test_each_statistic_of_the_wrong_size_is_reset_alone(device, batch, wrong, name):
    host = problem(batch=batch)[:5]
    host[wrong] = np.zeros(CHANNELS, np.float32)
    expected = caffe2.spatial_bn(*map(device.put, host))

    host[wrong] = np.full(2, 9, np.float32)
    inputs = list(map(device.put, host))
    with pytest.warns(UserWarning, match=f"^{name}.*reset") as caught:
        results = caffe2.spatial_bn(*inputs)
    assert [warning.filename for warning in caught] == [__file__]
    for pair in zip(results, expected, strict=True):
        assert_same_bits(*map(device.get, pair))
    assert (device.get(inputs[wrong]) == 9).all()


def test_a_reset_warning_raised_as_an_error_writes_nothing():
    x, scale, bias, mean, _, _ = problem()
    with warnings.catch_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error")
        caffe2.spatial_bn(x, scale, bias, mean, [], out=x)
    assert_same_bits(x, problem()[0])
    assert_same_bits(mean, problem()[3])


def test_test_mode_takes_the_wrong_size_only_for_an_empty_batch(device):
    x, scale, bias, mean, *_ = map(device.put, problem(batch=0))
    y = caffe2.spatial_bn(x, scale, bias, mean, device.put(np.ones(2, np.float32)), is_test=True)
    assert device.get(y).shape == x.shape


def test_channel_stats_takes_a_torch_dtype():
    torch = pytest.importorskip("torch")
    x = torch.tensor(problem()[0])
    sums, sumsq = caffe2.channel_stats(x, dtype=torch.float64)
    torch.testing.assert_close(sums, x.double().sum((0, 2, 3)), rtol=0, atol=1e-4)
    torch.testing.assert_close(sumsq, x.double().square().sum((0, 2, 3)), rtol=1e-6, atol=0)


def test_sums_of_float16_data_are_float32(device):
    sums, sumsq = caffe2.channel_stats(device.put(np.full((1000, 2), 100, np.float16)))
    assert_same_bits(device.get(sums), np.float32([1e5, 1e5]))
    assert_same_bits(device.get(sumsq), np.float32([1e7, 1e7]))


VECTOR, WRONG = np.ones(CHANNELS, np.float32), np.ones(2, np.float32)
SIGNATURES = {
    "instance_norm": {"input": 0, "scale": 1, "bias": 2, "out": 0},
    "instance_norm_gradient": {"input": 0, "scale": 1, "bias": 2, "output_grad": 5},
    "spatial_bn": {"X": 0, "scale": 1, "bias": 2, "mean": 3, "var": 4, "out": 0},
    "spatial_bn_gradient": {"X": 0, "scale": 1, "dY": 5, "saved_mean": 3, "saved_var": 4},
    "channel_stats": {"X": 0},
    "channel_backprop_stats": {"X": 0, "mean": 3, "inv_std": 4, "output_grad": 5},
}


@pytest.mark.parametrize(
    ("operator", "changes", "error", "message"),
    [
        *((name, {"order": "NCWH"}, ValueError, "order") for name in SIGNATURES),
        *(
            (name, {argument: WRONG}, ValueError, rf"^{argument}\b")
            for name, arguments in SIGNATURES.items()
            for argument in arguments
            if (name, argument) not in {("spatial_bn", "mean"), ("spatial_bn", "var")}
        ),
        ("instance_norm", {"epsilon": -1e-5}, ValueError, "epsilon"),
        ("instance_norm", {"num_outputs": 4}, ValueError, "num_outputs"),
        ("instance_norm_gradient", {"epsilon": np.nan}, ValueError, "epsilon"),
        ("instance_norm_gradient", {"saved_mean": VECTOR}, ValueError, "saved_mean"),
        ("instance_norm_gradient", {"saved_inv_stdev": VECTOR}, ValueError, "saved_inv_stdev"),
        ("spatial_bn", {"epsilon": 0}, ValueError, "epsilon"),
        ("spatial_bn", {"epsilon": None}, TypeError, "epsilon"),
        ("spatial_bn", {"momentum": 1.25}, ValueError, "momentum.*1.25"),
        ("spatial_bn", {"momentum": -0.25, "is_test": True}, ValueError, "momentum.*-0.25"),
        ("spatial_bn", {"num_batches": 0}, ValueError, "num_batches"),
        ("spatial_bn", {"num_batches": 2}, ValueError, "sums"),
        ("spatial_bn", {"num_batches": 2, "sums": VECTOR, "sumsq": WRONG}, ValueError, "sumsq"),
        ("spatial_bn", {"var": WRONG, "is_test": True}, ValueError, "^var"),
        ("spatial_bn", {"var": VECTOR[None]}, ValueError, "^var"),
        ("spatial_bn", {"var": VECTOR.tolist()}, TypeError, "^var"),
        ("spatial_bn", {"var": None}, TypeError, "^var"),
        ("spatial_bn_gradient", {"epsilon": 0}, ValueError, "epsilon"),
        ("spatial_bn_gradient", {"num_batches": 2, "dscale_sum": VECTOR}, ValueError, "dbias_sum"),
        ("channel_stats", {"dtype": "int32"}, TypeError, "dtype"),
    ],
)
def test_a_refusal_names_the_argument_and_writes_nothing(operator, changes, error, message):
    arrays = problem()
    arguments = {name: arrays[index] for name, index in SIGNATURES[operator].items()}
    with pytest.raises(error, match=message):
        getattr(caffe2, operator)(**arguments | changes)
    for pair in zip(arrays, problem(), strict=True):
        assert_same_bits(*pair)
