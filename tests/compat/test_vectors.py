"""fastnorm.compat against what MXNet, Caffe2 and nGraph returned (see data/README.md)."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from fastnorm.compat import caffe2, mxnet, ngraph

VECTORS = sorted((Path(__file__).parent / "data" / "operators").glob("*.npz"))
TOLERANCES = {"float16": 5e-3, "float32": 1e-5, "float64": 1e-12, "int8": 0, "uint8": 0}

MXNET_INPUTS = ("data", "gamma", "beta")
MXNET_BATCH_NORM_INPUTS = (*MXNET_INPUTS, "moving_mean", "moving_var")
MXNET_BATCH_NORM_ATTRIBUTES = (
    *("eps", "momentum", "fix_gamma", "use_global_stats"),
    *("output_mean_var", "axis", "cudnn_off"),
)


class Case:
    def __init__(self, path, put):
        with np.load(path) as file:
            self.attrs = json.loads(str(file["attrs"]))
            self.before = {key[3:]: file[key] for key in file if key.startswith("in_")}
            self.after = {key[4:]: file[key] for key in file if key.startswith("out_")}
        self.inputs = {name: put(array) for name, array in self.before.items()}
        self.uses_defaults = "defaults" in path.name

    def take(self, *names):
        return [self.inputs.get(name) for name in names]

    def options(self, *names):
        return {} if self.uses_defaults else {name: self.attrs[name] for name in names}


def named(names, results):
    return dict(zip(names.split(), results, strict=True))


def run_mxnet_forward(function, inputs, options, names):
    """Return the outputs that the case asks for, and the statistics that backward needs."""
    results = function(*inputs, **options)
    if options.get("output_mean_var"):
        return named(names, results), results[1:]
    again = [*inputs[:3], *(array * 1 for array in inputs[3:])]  # Copies of what it updates.
    return {"output": results}, function(*again, **options | {"output_mean_var": True})[1:]


def run_mxnet_backward(case, function, inputs, options):
    if case.attrs["grad_req"] is None:
        return {}
    requests = [case.attrs["grad_req"][name] for name in MXNET_INPUTS]
    buffers = case.take(*(f"{name}_grad" for name in MXNET_INPUTS))
    if not case.uses_defaults:
        options = options | {"grad_req": requests, "grads": buffers}
    grads = function(*inputs, **options)
    for request, buffer, grad in zip(requests, buffers, grads, strict=True):
        assert (grad is None) == (request == "null")
        assert buffer is None or grad is buffer
    grads = named("data_grad gamma_grad beta_grad", grads)
    return {name: grad for name, grad in grads.items() if grad is not None}


def run_group_norm(case):
    options = case.options("num_groups", "eps", "output_mean_var")
    inputs = case.take(*MXNET_INPUTS)
    results, stats = run_mxnet_forward(mxnet.group_norm, inputs, options, "output mean std")
    inputs = [*case.take("ograd", "data", "gamma"), *stats]
    return results | run_mxnet_backward(case, mxnet.group_norm_backward, inputs, options)


def run_batch_norm(case):
    attrs = case.attrs
    options = case.options(*MXNET_BATCH_NORM_ATTRIBUTES) | {"is_train": attrs["mode"] == "train"}
    inputs = case.take(*MXNET_BATCH_NORM_INPUTS)
    results, stats = run_mxnet_forward(mxnet.batch_norm, inputs, options, "output mean var")
    results |= named("gamma moving_mean moving_var", [inputs[1], *inputs[3:]])
    inputs = [case.inputs.get("ograd"), *stats, *inputs]
    results |= run_mxnet_backward(case, mxnet.batch_norm_backward, inputs, options)

    # The two departures: gamma is never overwritten, and the blend does not wait for backward.
    case.after["gamma"] = case.before["gamma"]
    if options["is_train"] and attrs["grad_req"] is None and not attrs["use_global_stats"]:
        batch = {"moving_mean": case.after["mean"], "moving_var": case.after["var"] ** -2}
        batch["moving_var"] -= attrs["eps"]
        for name, new in batch.items():
            case.after[name] = new + attrs["momentum"] * (case.before[name] - new)
    return results


def run_quantized_batch_norm(case):
    results = mxnet.quantized_batch_norm(
        *case.take(*MXNET_BATCH_NORM_INPUTS, "min_data", "max_data"),
        **case.options(*MXNET_BATCH_NORM_ATTRIBUTES, "min_calib_range", "max_calib_range"),
    )
    return named("output min_output max_output", results)


def run_instance_norm(case):
    inputs, options = case.take("input", "scale", "bias"), case.options("epsilon", "order")
    results = caffe2.instance_norm(*inputs, num_outputs=3, **options)
    inputs += [case.inputs["output_grad"], *results[1:]]
    grads = caffe2.instance_norm_gradient(*inputs[: case.attrs["num_grad_inputs"]], **options)
    names = "output saved_mean saved_inv_stdev input_grad scale_grad bias_grad"
    return named(names, results + grads)


def run_spatial_bn(case):
    shared = case.options("epsilon", "order", "num_batches")
    options = shared | case.options("is_test", "momentum")
    if case.attrs["variant"] == "unbiased_running_var":
        options["unbiased"] = True
    resets = case.before["mean"].shape != case.before["scale"].shape
    with pytest.warns(UserWarning, match="reset") if resets else nullcontext():
        inputs = case.take("X", "scale", "bias", "mean", "var", "sums", "sumsq")
        results = caffe2.spatial_bn(*inputs, **options)
    if case.attrs["is_test"]:
        return {"Y": results}
    assert resets or (results[1] is case.inputs["mean"] and results[2] is case.inputs["var"])
    inputs = [*case.take("X", "scale", "dY"), *results[3:], *case.take("dscale_sum", "dbias_sum")]
    grads = caffe2.spatial_bn_gradient(*inputs, **shared)
    return named("Y mean var saved_mean saved_var dX dscale dbias", results + grads)


def run_channel_stats(case):
    return named("sum sumsq", caffe2.channel_stats(case.inputs["X"], **case.options("order")))


def run_channel_backprop_stats(case):
    inputs = case.take("X", "mean", "inv_std", "output_grad")
    results = caffe2.channel_backprop_stats(*inputs, **case.options("order"))
    return named("scale_grad bias_grad", results)


def run_mvn(case):
    data, options = case.inputs["data"], case.options("normalize_variance", "eps")
    if case.attrs["op_version"] == 6:
        options |= case.options("eps_mode")
        return {"output": ngraph.mvn6(data, case.before["axes"], **options)}
    options |= case.options("across_channels", "reduction_axes")
    return {"output": ngraph.mvn(data, **options)}


RUNNERS = {
    "GroupNorm": run_group_norm,
    "BatchNorm": run_batch_norm,
    "quantized_batch_norm": run_quantized_batch_norm,
    "InstanceNorm": run_instance_norm,
    "SpatialBN": run_spatial_bn,
    "ChannelStats": run_channel_stats,
    "ChannelBackpropStats": run_channel_backprop_stats,
    "MVN": run_mvn,
}


def check(path, put, get):
    case = Case(path, put)
    results = RUNNERS[case.attrs["op"]](case)
    assert results.keys() == case.after.keys()
    for name, expected in case.after.items():
        actual = get(results[name])
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
        largest = np.abs(expected.astype(float)).max(initial=1)
        error = np.abs(actual.astype(float) - expected).max(initial=0) / largest
        assert error <= TOLERANCES[case.attrs["dtype"]], name
    for name in case.before.keys() - case.after.keys():
        np.testing.assert_array_equal(get(case.inputs[name]), case.before[name], name)


each_vector = pytest.mark.parametrize("path", VECTORS, ids=lambda path: path.stem)


def test_no_vector_is_missing():
    assert len(VECTORS) == 59


@each_vector
def test_matches_the_original(path, device):
    check(path, device.put, device.get)


@each_vector
def test_matches_the_original_on_tensors(path):
    torch = pytest.importorskip("torch")
    check(path, torch.tensor, torch.Tensor.numpy)


def swapped_and_reversed(array):
    """The same values, byte-swapped, with negative strides in Fortran order."""
    return np.flip(np.asfortranarray(np.flip(array)).astype(array.dtype.newbyteorder()))


@each_vector
def test_matches_the_original_on_unusual_arrays(path):
    check(path, swapped_and_reversed, lambda array: array.astype(array.dtype.newbyteorder("=")))
