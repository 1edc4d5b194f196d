"""Norms that are one another under another name. One runs; the other's reference judges it."""

import numpy as np

import fastnorm
from tests.support import reference
from tests.support.inputs import F32, F64, cast, noise
from tests.support.problems import LAYOUTS, build, each

pytestmark = [each("layout", LAYOUTS), each("dtype", [F32, F64])]


def problem(norm, layout, dtype, shape=(3, 6, 35), **options):
    return build(norm, shape, LAYOUTS[layout], dtype, **{"x": noise(100), "eps": 1e-3} | options)


def assert_agrees(result, exact, dy):
    exact.y.check(result.y)
    exact.backward(dy).dx.check(result.dx)


def test_one_channel_for_each_group_is_instance_norm(layout, dtype, device):
    p = problem("group", layout, dtype, num_groups=6)
    exact = reference.mvn(p.x, axis=2, eps=1e-3)
    assert_agrees(p.but(weight=None, bias=None).run(device), exact, p.dy)
    p.run(device).assert_same_bits(problem("instance", layout, dtype).run(device))


def test_one_group_is_layer_norm(layout, dtype, device):
    p = problem("group", layout, dtype, num_groups=1)
    weight, bias = (np.repeat(a[:, None], 35, axis=1) for a in (p.weight, p.bias))
    exact = reference.layer_norm(p.x, weight, bias, axis=(1, 2), eps=1e-3)
    assert_agrees(p.run(device), exact, p.dy)


def test_batch_norm_of_one_sample_is_instance_norm(layout, dtype, device):
    p = problem("batch", layout, dtype, shape=(1, 6, 35))
    assert_agrees(p.run(device), reference.instance_norm(p.x, p.weight, p.bias, eps=1e-3), p.dy)


def test_mvn_over_all_but_the_channels_is_batch_norm(layout, dtype, device):
    p = problem("mvn", layout, dtype, axis=(0, 2))
    assert_agrees(p.run(device), reference.batch_norm(p.x, eps=1e-3), p.dy)


def test_rms_norm_of_centred_values_is_layer_norm(layout, dtype, device):
    def centred(rng, shape):
        half = rng.standard_normal((shape[0], shape[1] // 2))
        return np.hstack([half, -half])

    p = problem("rms", layout, dtype, axis=1, x=centred)
    reference.layer_norm(p.x, p.weight, axis=1, eps=1e-3).y.check(p.run(device).y)


def test_moving_the_channel_axis_moves_the_result(layout, dtype, device):
    for norm, options in [("batch", {}), ("instance", {}), ("group", {"num_groups": 2})]:
        p = problem(norm, layout, dtype, **options)
        moved = p.map(lambda a: a.swapaxes(1, 2), channel_axis=-1).run(device)
        moved.y, moved.dx = moved.y.swapaxes(1, 2), moved.dx.swapaxes(1, 2)
        moved.assert_same_bits(p.run(device))


def test_statistics_that_the_user_builds_serve_backward(layout, dtype, device):
    p = problem("batch", layout, dtype)
    mean, rstd = (device.put(cast(s.value, F64)) for s in (p.exact.mean, p.exact.rstd))
    dy, x, weight, bias = map(device.put, (p.dy, p.x, p.weight, p.bias))
    grads = fastnorm.batch_norm_backward(dy, x, fastnorm.Stats(mean, rstd), weight, bias)
    p.exact_grads.check([device.get(grad) for grad in grads])

    frozen = fastnorm.Stats(mean, rstd, frozen=True)
    dx = fastnorm.batch_norm_backward(dy, x, frozen, weight, bias).dx
    inference = p.but(
        training=False, running_mean=p.exact.mean.value, running_var=p.exact.var.value
    )
    inference.exact_grads.dx.check(device.get(dx))
