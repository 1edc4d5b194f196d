"""Backward needs x as forward saw it, and so refuses the array that forward wrote over."""

import copy
import pickle

import numpy as np
import pytest

import fastnorm
from tests.support.bounds import assert_same_bits
from tests.support.calls import values

NORMS = {
    "batch_norm": {},
    "instance_norm": {},
    "group_norm": {"num_groups": 2},
    "layer_norm": {},
    "rms_norm": {},
    "mvn": {"axis": 1},
}
DY = values(1)
refused = pytest.raises(ValueError, match=r"^x was overwritten .* pass a copy")


def layer_norm_in_place(x, out=None):
    return fastnorm.layer_norm(x, out=x if out is None else out, return_stats=True)[1]


@pytest.mark.parametrize("name", NORMS)
def test_the_overwritten_array_is_refused_and_a_copy_serves(device, name):
    forward, backward = getattr(fastnorm, name), getattr(fastnorm, f"{name}_backward")
    x, saved, dy, out = map(device.put, (values(0), values(0), DY, DY))
    _, stats = forward(x, out=x, return_stats=True, **NORMS[name])
    for same in x, x[...]:
        with refused:
            backward(dy, same, stats, out=out, **NORMS[name])
    assert_same_bits(device.get(out), DY)

    _, plain = forward(saved, return_stats=True, **NORMS[name])
    dx, expected = (backward(dy, saved, each, **NORMS[name]).dx for each in (stats, plain))
    assert_same_bits(device.get(dx), device.get(expected))


def test_the_sums_for_a_shard_refuse_it_too():
    x = values(0)
    _, stats = fastnorm.batch_norm(x, out=x, return_stats=True)
    with refused:
        fastnorm.batch_norm_grad_sums(DY, x, stats)


def test_a_later_change_or_a_partial_overlap_does_not_hide_it():
    memory = values(0, (4, 4, 5))
    stats = layer_norm_in_place(memory[:3], out=memory[1:])
    memory *= 2
    with refused:
        fastnorm.layer_norm_backward(DY, memory[:3], stats)


def test_a_sparse_array_is_refused():
    x = np.zeros((100, 300), np.float32)
    x[0, 1] = 5
    _, stats = fastnorm.rms_norm(x, out=x, return_stats=True)
    with refused:
        fastnorm.rms_norm_backward(np.ones_like(x), x, stats)


def test_the_array_serves_once_it_holds_x_again():
    x = values(0)
    stats = layer_norm_in_place(x)
    x[...] = values(0)
    dx, expected = (fastnorm.layer_norm_backward(DY, each, stats).dx for each in (x, values(0)))
    assert_same_bits(dx, expected)


def test_an_output_between_the_values_of_x_overwrites_nothing():
    x, out = np.moveaxis(values(0, (3, 4, 5, 2)), -1, 0)
    stats = layer_norm_in_place(x, out)
    dx, expected = (fastnorm.layer_norm_backward(DY, each, stats).dx for each in (x, x.copy()))
    assert_same_bits(dx, expected)


def test_stored_stats_keep_their_options_and_no_address():
    stats = layer_norm_in_place(values(0))
    plain = fastnorm.layer_norm(values(0), return_stats=True)[1]
    assert pickle.loads(pickle.dumps(stats))._origin == plain._origin
    assert type(copy.deepcopy(stats)._origin) is tuple
