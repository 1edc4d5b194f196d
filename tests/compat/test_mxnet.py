"""MXNet's GroupNorm and BatchNorm beyond the recorded cases."""

import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastnorm.compat import mxnet
from tests.support import reference
from tests.support.bounds import assert_same_bits

SHAPE = (3, 6, 5)


def noise(seed, shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def batch_inputs(shape=SHAPE, axis=1, dtype=np.float32):
    """data, gamma, beta, moving_mean and moving_var."""
    vectors = [noise(seed, shape[axis], dtype) for seed in range(1, 5)]
    return [noise(0, shape, dtype), *vectors[:3], vectors[3] ** 2 + 1]


def batch_norm_backward(ograd, inputs, **options):
    attributes = {"fix_gamma": options.pop("fix_gamma", False)}
    _, *stats = mxnet.batch_norm(*inputs, is_train=True, output_mean_var=True, **attributes)
    return mxnet.batch_norm_backward(ograd, *stats, *inputs, **attributes, **options)


def group_norm_backward(ograd, inputs, **options):
    _, *stats = mxnet.group_norm(*inputs[:3], num_groups=2, output_mean_var=True)
    return mxnet.group_norm_backward(ograd, *inputs[:2], *stats, num_groups=2, **options)


each_backward = pytest.mark.parametrize("backward", [batch_norm_backward, group_norm_backward])


@pytest.mark.parametrize("shape", [(7,), (4, 5), (2, 3, 4, 5)])
@pytest.mark.parametrize("use_global_stats", [False, True])
def test_batch_norm_on_every_axis(device, shape, use_global_stats):
    for axis in range(-len(shape), len(shape)):
        data, gamma, beta, mean, var = host = batch_inputs(shape, axis, np.float64)
        ograd, inputs = noise(5, shape, np.float64), list(map(device.put, host))
        options = {"fix_gamma": False, "use_global_stats": use_global_stats, "axis": axis}
        output, *stats = mxnet.batch_norm(*inputs, is_train=True, output_mean_var=True, **options)
        grads = mxnet.batch_norm_backward(device.put(ograd), *stats, *inputs, **options)

        given = {"running_mean": mean, "running_var": var} if use_global_stats else {}
        exact = reference.batch_norm(data, gamma, beta, channel_axis=axis, eps=1e-3, **given)
        exact.y.check(device.get(output))
        exact.mean.check(device.get(stats[0]))
        exact.rstd.check(device.get(stats[1]))
        exact.backward(ograd).check(list(map(device.get, grads)))


@pytest.mark.parametrize("momentum", [0, 0.75, 1, 1.5, -0.5])
def test_moving_statistics_are_blended_once_in_forward(device, momentum):
    data, *_, mean, var = host = batch_inputs()
    inputs = list(map(device.put, host))
    _, *stats = mxnet.batch_norm(*inputs, is_train=True, momentum=momentum, output_mean_var=True)
    blended = list(map(device.get, inputs[3:]))
    for actual, old, new in zip(blended, (mean, var), (np.mean, np.var), strict=True):
        assert_allclose(actual, momentum * old + (1 - momentum) * new(data, (0, 2)), atol=1e-6)

    mxnet.batch_norm_backward(inputs[0], *stats, *inputs, momentum=momentum)
    assert_array_equal(list(map(device.get, inputs[3:])), blended)


@pytest.mark.parametrize("mode", [{}, {"is_train": True, "use_global_stats": True}])
def test_global_mode_only_reads_its_inputs(mode):
    inputs = batch_inputs()
    for array in inputs:
        array.flags.writeable = False
    output, mean, _ = mxnet.batch_norm(*inputs, output_mean_var=True, cudnn_off=True, **mode)
    data, _, beta, moving_mean, moving_var = inputs
    given = {"running_mean": moving_mean, "running_var": moving_var}
    reference.batch_norm(data, None, beta, eps=1e-3, **given).y.check(output)
    assert_same_bits(mean, moving_mean)
    assert not np.shares_memory(mean, moving_mean)


def test_fix_gamma_writes_zeros_and_adds_nothing(device):
    inputs = list(map(device.put, batch_inputs()))
    for request, expected in ("write", 0), ("add", 7):
        grads = [device.put(np.full(shape, 7, np.float32)) for shape in (SHAPE, 6, 6)]
        batch_norm_backward(inputs[0], inputs, fix_gamma=True, grad_req=request, grads=grads)
        assert (device.get(grads[1]) == expected).all()


@each_backward
def test_every_combination_of_requests(device, backward):
    inputs, ograd = list(map(device.put, batch_inputs())), device.put(noise(5, SHAPE))
    fresh = list(map(device.get, backward(ograd, inputs)))
    before = [noise(6, grad.shape) for grad in fresh]
    for requests in itertools.product(("write", "add", "null"), repeat=3):
        buffers = list(map(device.put, before))
        grads = backward(ograd, inputs, grad_req=requests, grads=buffers)
        for request, grad, buffer, old, new in zip(
            requests, grads, buffers, before, fresh, strict=True
        ):
            assert grad is (None if request == "null" else buffer)
            expected = {"write": new, "add": old + new, "null": old}[request]
            assert_allclose(device.get(buffer), expected, rtol=1e-6, atol=1e-6)


@each_backward
def test_requests_by_name(backward):
    dx, dgamma, dbeta = backward(noise(5, SHAPE), batch_inputs(), grad_req={"beta": "write"})
    assert (dx, dgamma) == (None, None)
    assert_allclose(dbeta, noise(5, SHAPE).sum((0, 2)), atol=1e-5)


@each_backward
@pytest.mark.parametrize("request_", ["write", "add"])
def test_buffers_may_be_the_inputs(device, backward, request_):
    ograd, host = noise(5, SHAPE), batch_inputs()
    for data_buffer in 0, 1:
        results = []
        for aliased in False, True:
            arrays = list(map(device.put, (ograd, *host)))
            source = arrays if aliased else list(map(device.put, (ograd, *host)))
            buffers = source[data_buffer], *source[2:4]
            grads = backward(arrays[0], arrays[1:], grad_req=request_, grads=buffers)
            results.append(list(map(device.get, grads)))
        for pair in zip(*results, strict=True):
            assert_same_bits(*pair)


@each_backward
def test_adding_needs_no_full_size_temporary(backward):
    data, *vectors = inputs = batch_inputs((4, 6, 50_000))
    buffers = [np.zeros_like(array) for array in inputs[:3]]
    stats = np.ones((2, 6) if backward is batch_norm_backward else (2, 4, 2), np.float32)
    tracemalloc.start()
    if backward is batch_norm_backward:
        mxnet.batch_norm_backward(data, *stats, data, *vectors, grad_req="add", grads=buffers)
    else:
        options = {"num_groups": 2, "grad_req": "add", "grads": buffers}
        mxnet.group_norm_backward(data, data, vectors[0], *stats, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert buffers[0].any()
    assert peak < data.nbytes / 4


def test_in_place(device):
    host = batch_inputs()
    for call in (
        lambda inputs, **out: mxnet.group_norm(*inputs[:3], num_groups=3, **out),
        lambda inputs, **out: mxnet.batch_norm(*inputs, **out),
        lambda inputs, **out: mxnet.batch_norm(*inputs, is_train=True, **out),
    ):
        expected = device.get(call(list(map(device.put, host))))
        inputs = list(map(device.put, host))
        assert call(inputs, out=inputs[0]) is inputs[0]
        assert_same_bits(device.get(inputs[0]), expected)


@each_backward
def test_an_empty_batch_gives_zeros_and_no_blend(device, backward):
    host = batch_inputs((0, 6, 5))
    inputs = list(map(device.put, host))
    dx, dgamma, dbeta = map(device.get, backward(inputs[0], inputs))
    assert dx.shape == (0, 6, 5)
    assert_array_equal([dgamma, dbeta], np.zeros((2, 6)))
    assert_array_equal(list(map(device.get, inputs[3:])), host[3:])


def test_an_empty_batch_in_global_mode_still_reports_the_moving_statistics(device):
    host = batch_inputs((0, 6, 5))
    _, mean, var = mxnet.batch_norm(*map(device.put, host), output_mean_var=True)
    assert_same_bits(device.get(mean), host[3])
    assert_allclose(device.get(var), (host[4] + 1e-3) ** -0.5, rtol=1e-6)


def test_a_constant_without_eps_gives_beta_and_finite_results(device):
    data, _, beta, _, var = host = batch_inputs()
    data[...] = 100.1
    inputs, ograd = list(map(device.put, host)), device.put(noise(5, SHAPE))
    options = {"eps": 0, "output_mean_var": True}

    batch = mxnet.batch_norm(*inputs, is_train=True, fix_gamma=False, **options)
    batch_grads = mxnet.batch_norm_backward(ograd, *batch[1:], *inputs, fix_gamma=False, **options)
    group = mxnet.group_norm(*inputs[:3], **options)
    group_grads = mxnet.group_norm_backward(ograd, *inputs[:2], *group[1:], **options)
    for (output, _, spread), (dx, dgamma, _) in (batch, batch_grads), (group, group_grads):
        assert (device.get(output) == beta[:, None]).all()
        assert not any(device.get(array).any() for array in (spread, dx, dgamma))
    assert_allclose(device.get(inputs[4]), 0.9 * var, rtol=1e-6)


def test_float16_sums_do_not_overflow(device):
    data = noise(0, (1, 2, 20_000), np.float16) + 3
    gamma, beta = noise(1, (2, 2), np.float16)
    results = mxnet.group_norm(*map(device.put, (data, gamma, beta)), output_mean_var=True)
    output, mean, std = map(device.get, results)
    exact = reference.group_norm(data, 1, gamma, beta)
    exact.y.check(output)
    exact.mean.check(mean)
    assert_allclose(std, 1 / exact.rstd.value, rtol=5e-4)


def test_lists_and_integers():
    data = np.arange(24).reshape(2, 4, 3) ** 2
    gamma, beta = [1, 2, 3, 4], [0, 1, 0, 1]
    exact = reference.group_norm(data, 2, np.array(gamma), np.array(beta), eps=0.5)
    options = {"num_groups": 2, "eps": 0.5, "output_mean_var": True}
    output, *stats = mxnet.group_norm(data.tolist(), gamma, beta, **options)
    exact.y.check(output)
    stats = [array.tolist() for array in stats]
    exact.backward(data).check(mxnet.group_norm_backward(data, data, gamma, *stats, **options))


def test_bfloat16_tensors_keep_their_type():
    torch = pytest.importorskip("torch")
    inputs = [torch.tensor(array).bfloat16() for array in batch_inputs()]
    ograd = torch.tensor(noise(5, SHAPE)).bfloat16()
    for backward in batch_norm_backward, group_norm_backward:
        buffers = [torch.ones_like(tensor) for tensor in inputs[:3]]
        backward(ograd, inputs, grad_req="add", grads=buffers)
        expected = backward(ograd.float(), [tensor.float() for tensor in inputs])
        for buffer, fresh, grad in zip(buffers, backward(ograd, inputs), expected, strict=True):
            torch.testing.assert_close(fresh, grad.bfloat16(), rtol=0.02, atol=0.03)
            torch.testing.assert_close(buffer, (grad + 1).bfloat16(), rtol=0.02, atol=0.03)


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"num_groups": 0}, ValueError, "num_groups"),
        ({"num_groups": 4}, ValueError, "num_groups"),
        ({"num_groups": 2.5}, TypeError, "num_groups"),
        ({"data": np.ones((3, 6))}, ValueError, "data"),
        ({"gamma": np.ones(3)}, ValueError, "gamma"),
        ({"gamma": np.ones((3, 6))}, ValueError, "gamma"),
        ({"gamma": None}, TypeError, "gamma"),
        ({"beta": np.ones(2)}, ValueError, "beta"),
        ({"eps": np.nan}, ValueError, "eps"),
    ],
)
def test_group_norm_refusals(changes, error, message):
    arguments = dict(zip(("data", "gamma", "beta"), batch_inputs()[:3], strict=True))
    with pytest.raises(error, match=message):
        mxnet.group_norm(**arguments | {"num_groups": 2} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"axis": 3}, ValueError, "^axis"),
        ({"axis": -4}, ValueError, "^axis"),
        ({"data": np.ones(SHAPE, complex)}, TypeError, "data"),
        ({"data": np.ma.ones(SHAPE)}, TypeError, "data"),
        ({"gamma": np.ones(5)}, ValueError, "gamma"),
        ({"beta": np.ones((6, 1))}, ValueError, "beta"),
        ({"moving_var": np.ones(5)}, ValueError, "moving_var"),
        ({"moving_var": [1.0] * 6}, TypeError, "moving_var"),
        ({"moving_var": np.ones(6, int)}, TypeError, "moving_var"),
        ({"moving_var": read_only(np.ones(6))}, ValueError, "moving_var"),
        ({"momentum": np.inf}, ValueError, "momentum"),
        ({"momentum": "0.9"}, TypeError, "momentum"),
        ({"eps": -1}, ValueError, "eps"),
        ({"out": np.ones(SHAPE)}, TypeError, "out"),
    ],
)
def test_a_refused_batch_norm_writes_nothing(changes, error, message):
    names = "data", "gamma", "beta", "moving_mean", "moving_var"
    inputs = batch_inputs()
    arguments = dict(zip(names, inputs, strict=True)) | {"out": inputs[0]} | changes
    with pytest.raises(error, match=message):
        mxnet.batch_norm(**arguments, is_train=True)
    for pair in zip(inputs, batch_inputs(), strict=True):
        assert_same_bits(*pair)


@each_backward
@pytest.mark.parametrize(
    ("grad_req", "last", "error", "message"),
    [
        ("append", np.ones(6, np.float32), ValueError, "grad_req"),
        (("add", "add"), np.ones(6, np.float32), ValueError, "grad_req"),
        ({"weight": "add"}, np.ones(6, np.float32), ValueError, "grad_req"),
        (None, np.ones(6, np.float32), TypeError, "grad_req"),
        ("add", None, ValueError, "grads.*beta"),
        ("write", np.ones(5, np.float32), ValueError, r"grads\[2\]"),
        ("write", np.ones(6, np.int32), TypeError, r"grads\[2\]"),
        ("write", [1.0] * 6, TypeError, r"grads\[2\]"),
        ("add", read_only(np.ones(6, np.float32)), ValueError, r"grads\[2\]"),
    ],
)
def test_a_refused_backward_writes_nothing(backward, grad_req, last, error, message):
    buffers = np.ones(SHAPE, np.float32), np.ones(6, np.float32)
    with pytest.raises(error, match=message):
        backward(noise(5, SHAPE), batch_inputs(), grad_req=grad_req, grads=(*buffers, last))
    assert all((buffer == 1).all() for buffer in buffers)


@each_backward
def test_backward_names_its_own_arguments(backward):
    with pytest.raises(ValueError, match="ograd"):
        backward(noise(5, (3, 6, 4)), batch_inputs())
    with pytest.raises(TypeError, match=r"grads\[0\]"):
        backward(noise(5, SHAPE), batch_inputs(), grads=(np.ones(SHAPE), None, None))
    shared = np.ones(6, np.float32)
    with pytest.raises(ValueError, match=r"grads\[2\].*grads\[1\]"):
        backward(noise(5, SHAPE), batch_inputs(), grads=(None, shared, shared))
