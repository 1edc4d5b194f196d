"""No call of an operator leaves anything behind for the next."""

import gc
import weakref

import numpy as np
import pytest

from fastnorm.compat import caffe2, mxnet
from tests.support.calls import assert_same, flattened, on_host, values

X, C, G, NC, NG = (3, 4, 5), (4,), (2,), (3, 4), (3, 2)
GROUPS = {"num_groups": 2, "output_mean_var": True}
BATCH = {"fix_gamma": False, "output_mean_var": True}
SHARDS = {"num_batches": 2}
ADD = {"grad_req": "add"}
SOME = {"grad_req": {"data": "write", "beta": "add"}}

# The operator, the shapes of its arrays, and its attributes. A list of shapes is for `grads`.
CASES = [
    (mxnet.group_norm, (X, C, C), {"num_groups": 2}),
    (mxnet.group_norm, (X, G, G), GROUPS),
    (mxnet.group_norm_backward, (X, X, C, NG, NG), GROUPS),
    (mxnet.group_norm_backward, (X, X, G, NG, NG, [X, G, G]), GROUPS | ADD),
    (mxnet.batch_norm, (X, C, C, C, C), {}),
    (mxnet.batch_norm, (X, C, C, C, C), BATCH | {"is_train": True}),
    (mxnet.batch_norm_backward, (X, C, C, X, C, C, C, C), {}),
    (mxnet.batch_norm_backward, (X, C, C, X, C, C, C, C, [X, C, C]), BATCH | ADD),
    (mxnet.batch_norm_backward, (X, C, C, X, C, C, C, C, [X, C, C]), SOME | {"is_train": False}),
    (caffe2.instance_norm, (X, C, C), {"num_outputs": 1}),
    (caffe2.instance_norm, (X, C, C), {"num_outputs": 2}),
    (caffe2.instance_norm_gradient, (X, C, C, X, NC, NC), {}),
    (caffe2.instance_norm_gradient, (X, C, C, X), {}),
    (caffe2.spatial_bn, (X, C, C, C, C, C, C), {"is_test": True}),
    (caffe2.spatial_bn, (X, C, C, C, C), {}),
    (caffe2.spatial_bn, (X, C, C, C, C, C, C), SHARDS),
    (caffe2.spatial_bn_gradient, (X, C, X, C, C, C, C), {}),
    (caffe2.spatial_bn_gradient, (X, C, X, C, C, C, C), SHARDS),
    (caffe2.channel_stats, (X,), {"dtype": np.float64}),
    (caffe2.channel_backprop_stats, (X, C, C, X), {}),
]


@pytest.fixture(params=["numpy", "torch"])
def convert(request):
    return np.copy if request.param == "numpy" else pytest.importorskip("torch").tensor


@pytest.fixture(params=CASES, ids=lambda case: case[0].__name__)
def call(request, convert):
    """Calls the operator on new arrays, and returns its results and then these arrays."""
    operator, shapes, attributes = request.param

    def on_new_arrays(seed):
        def make(shapes):
            return [convert(values((seed, *s, i), s)) for i, s in enumerate(shapes)]

        has_buffers = isinstance(shapes[-1], list)
        inputs = make(shapes[:-1] if has_buffers else shapes)
        buffers = make(shapes[-1] if has_buffers else [])
        results = operator(*inputs, **attributes, **({"grads": buffers} if buffers else {}))
        return flattened(results) + inputs + buffers

    return on_new_arrays


def test_a_call_reads_and_writes_its_own_arrays_alone(call):
    expected = list(map(on_host, call(1)))
    earlier = call(2)
    kept = list(map(on_host, earlier))
    assert_same(list(map(on_host, call(1))), expected)
    assert_same(list(map(on_host, earlier)), kept)


def test_nothing_is_kept_alive(call):
    gc.disable()  # Memory must come back at once, not at the next collection.
    try:
        alive = [weakref.ref(array) for seed in range(2) for array in call(seed)]
        assert [each() for each in alive if each() is not None] == []
    finally:
        gc.enable()


@pytest.mark.parametrize("wrong", [[], np.ones(2, np.float32)])
def test_each_reset_warns(wrong):
    inputs = values(0), values(1, C), values(2, C), values(3, C)
    for _ in range(2):
        with pytest.warns(UserWarning, match="^var.*reset"):
            caffe2.spatial_bn(*inputs, wrong)
