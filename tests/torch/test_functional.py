"""The functions: torch's signatures and conventions, and the library's accuracy."""

import copy
import inspect
from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional as theirs
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from fastnorm.torch import functional as ours
from tests.support import reference
from tests.torch.cases import (
    CALLS,
    PLAIN_CALLS,
    SHAPE,
    Call,
    assert_agree,
    channels_last,
    padding_mask,
    to_numpy,
)

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
# What surrounds a call decides its route: straight to the kernels, the operator, or the formula.
ROUTES = {
    "eager": nullcontext,
    "operator": lambda: FlopCounterMode(display=False),
    "formula": torch.autograd.forward_ad.dual_level,
}


@pytest.fixture(params=ROUTES)
def route(request):
    with ROUTES[request.param]():
        yield


@pytest.mark.parametrize("name", ["batch", "instance", "group", "layer", "rms"])
def test_signatures_are_torchs_plus_keywords(name):
    mine, torchs = (
        inspect.signature(getattr(module, f"{name}_norm")).parameters.values()
        for module in (ours, theirs)
    )
    positional = [(p.name, p.default) for p in mine if p.kind != p.KEYWORD_ONLY]
    assert positional == [(p.name, p.default) for p in torchs]
    keywords = [p.name for p in mine if p.kind == p.KEYWORD_ONLY]
    assert keywords == ["mask", "activation", "negative_slope"]


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_outputs_and_gradients_are_within_the_bounds(name, dtype, layout, route, place):
    x, *parameters = CALLS[name].arguments(dtype, place)
    CALLS[name].check(CALLS[name], [layout(x), *parameters])


@pytest.mark.parametrize("name", CALLS)
def test_a_large_mean_costs_no_accuracy(name, route, place):
    x, *parameters = CALLS[name].arguments(torch.float32, place)
    CALLS[name].check(CALLS[name], [channels_last(x + 1e6), *parameters])


@pytest.mark.parametrize("name", [name for name, call in CALLS.items() if call.masked])
def test_nan_under_the_mask_affects_nothing(name, route):
    x, *parameters = CALLS[name].arguments()
    x = x.masked_fill(~padding_mask(x), torch.nan).detach().requires_grad_()
    CALLS[name].check(CALLS[name], [x, *parameters])


@pytest.mark.parametrize("name", ["batch", "instance", "group", "layer"])
def test_a_constant_gives_the_bias_where_there_is_no_weight(name, route):
    x, _, bias = CALLS[name].arguments(torch.float32)
    y = CALLS[name](torch.full_like(x, 100.1), None, bias)
    assert torch.equal(y, (bias if name == "layer" else bias.view(4, 1, 1)).expand(SHAPE))
    assert torch.equal(
        *torch.autograd.grad(y.sum(), bias), torch.full_like(bias, 120 / bias.numel())
    )


@pytest.mark.parametrize("name", PLAIN_CALLS)
def test_an_empty_batch_has_zero_gradients(name, route):
    x, *parameters = CALLS[name].arguments()
    y = CALLS[name](x[:0], *parameters)
    assert y.shape == x[:0].shape
    assert not any(grad.any() for grad in torch.autograd.grad(y.sum(), [x, *parameters]))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64], ids=str)
def test_integers_compute_as_floats(name, dtype, route):
    _, *parameters = CALLS[name].arguments()
    x = torch.randint(256, SHAPE, dtype=dtype)
    floats = x.float() if dtype == torch.uint8 else x.double()
    assert_close(CALLS[name](x, *parameters), CALLS[name](floats, *parameters))


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
@pytest.mark.parametrize("from_input", [True, False])
def test_running_statistics_follow_torch(name, from_input, route, place):
    arguments = CALLS["batch"].arguments(place=place)
    x, weight, bias = arguments
    start, dy = torch.rand(2, 4).to(x) + 0.5, torch.randn_like(x)

    def step(module):
        mean, var = start[0].clone(), start[1].clone()
        y = getattr(module, name)(x, mean, var, weight, bias, from_input, 0.3, 1e-3)
        return y, mean, var, torch.autograd.grad(y, arguments, dy)

    assert_agree(step(ours), step(theirs))


def test_masked_instance_statistics_average_the_samples_that_have_values():
    x = torch.randn(3, 2, 6, dtype=torch.float64)
    mask = torch.arange(6) < torch.tensor([6, 1, 0]).view(3, 1, 1)
    mean, var = torch.zeros(2).double(), torch.ones(2).double()
    ours.instance_norm(x, mean, var, momentum=1.0, mask=mask)
    assert_agree(mean, (x[0].mean(1) + x[1, :, 0]) / 2)
    assert_agree(var, x[0].var(1))


@pytest.mark.parametrize("norm", [ours.batch_norm, ours.instance_norm])
def test_too_few_values_leave_running_statistics_alone(norm, route):
    mean, var = torch.zeros(2), torch.ones(2)
    norm(torch.empty(0, 2, 3), mean, var, None, None, True, 0.5)
    assert (mean.tolist(), var.tolist()) == ([0, 0], [1, 1])
    y = norm(torch.tensor([[[2.0], [4.0]]]), mean, var, None, None, True, 0.5)
    assert (y.flatten().tolist(), mean.tolist(), var.tolist()) == ([0, 0], [1, 2], [1, 1])


@pytest.mark.parametrize("norm", [ours.batch_norm, ours.instance_norm])
@pytest.mark.parametrize("eps", [0.0, 1e-5])
def test_a_constant_has_no_running_variance(norm, eps, route):
    mean, var = torch.zeros(4), torch.ones(4)
    norm(torch.full(SHAPE, 100.0), mean, var, None, None, True, 0.5, eps)
    assert (mean.tolist(), var.tolist()) == ([50] * 4, [0.5] * 4)


def test_batch_norm_without_running_statistics_uses_the_batchs():
    x = torch.randn(SHAPE, dtype=torch.float64)
    assert_agree(ours.batch_norm(x, None, None), theirs.batch_norm(x, None, None, training=True))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rms_eps_none_is_torchs(dtype):
    x = (torch.randn(4, 8) * (1e-8 if dtype == torch.float64 else 3e-4)).to(dtype)
    expected = theirs.rms_norm(x, [8])
    assert_close(ours.rms_norm(x, [8]), expected)
    assert_close(ours.add_rms_norm(x, torch.zeros_like(x), [8])[0], expected)


@pytest.mark.parametrize("name", ["add_layer_norm", "add_rms_norm"])
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_add_norms_keep_the_wider_total(name, dtype, route, place):
    x, weight, _ = CALLS["layer"].arguments(dtype, place)
    residual = torch.randn(SHAPE, device=place, requires_grad=True)
    y, total = getattr(ours, name)(x, residual, SHAPE[2:], weight, eps=1e-5)
    exact = getattr(reference, name)(*map(to_numpy, (x, residual, weight)), axis=(2, 3))
    assert y.dtype == dtype
    assert_close(total, x + residual, rtol=0, atol=0)
    exact.y.check(to_numpy(y))

    dy, dtotal = torch.randn_like(y), torch.randn_like(total)
    dx, dresidual, dweight = torch.autograd.grad((y, total), (x, residual, weight), (dy, dtotal))
    for grad in (dx, dresidual):
        exact.backward(to_numpy(dy), to_numpy(dtotal)).check(map(to_numpy, (grad, dweight, None)))


@pytest.mark.parametrize("name", ["batch-mask-relu", "layer-mask"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8], ids=str)
def test_a_mask_may_be_integers(name, dtype, route):
    x, *parameters = CALLS[name].arguments()
    call = CALLS[name]
    by_integers = Call(call.kind, options=call.options | {"mask": padding_mask(x).to(dtype)})
    call.check(by_integers, [x, *parameters])


@pytest.mark.parametrize(("momentum", "eps"), [(-1.2, 1e-5), (1.5, 1e-5), (0.1, -0.01)])
@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_what_only_torch_accepts_fares_as_in_torch(name, momentum, eps, route):
    x = torch.randn(SHAPE).double()

    def step(module):
        mean, var = torch.zeros(4).double(), torch.ones(4).double()
        try:
            return getattr(module, name)(x, mean, var, None, None, True, momentum, eps), mean, var
        except ValueError:  # Newer releases refuse a negative eps in batch norm.
            return None

    assert_agree(step(ours), step(theirs))


@pytest.mark.models
@pytest.mark.parametrize("name", ["batch", "instance", "group", "layer", "rms"])
def test_torchs_own_samples(name):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (i for i in op_db if i.full_name == f"nn.functional.{name}_norm")
    samples = list(info.sample_inputs("cpu", torch.float64))
    assert samples
    for sample in samples:
        outcomes = []
        for module in (ours, theirs):
            arguments, options = copy.deepcopy(((sample.input, *sample.args), sample.kwargs))
            outcomes.append((getattr(module, f"{name}_norm")(*arguments, **options), arguments))
        assert_close(*outcomes, equal_nan=True)


X = torch.randn(SHAPE)
BAD_CALLS = {
    "normalized_shape": lambda *_: ours.layer_norm(X, [4]),
    "sequence of sizes": lambda *_: ours.rms_norm(X, 5),
    "input is a ndarray": lambda *_: ours.layer_norm(X.numpy(), [5]),
    "residual is a NoneType": lambda *_: ours.add_layer_norm(X, None, [5]),
    "bias is a list": lambda norm, *running: norm(X, *running, None, [0.0] * 4, True),
    "running_var is a ndarray": lambda norm, mean, var: norm(X, mean, var.numpy()),
    "momentum is None": lambda norm, *running: norm(X, *running, None, None, True, None),
    "num_groups": lambda *_: ours.group_norm(X, 3),
    "axis": lambda *_: ours.mvn(X, axis=4),
    "eps_mode": lambda *_: ours.mvn(X, axis=1, eps_mode="beside"),
    "residual": lambda *_: ours.add_rms_norm(X, X[:1], [5]),
    "use_input_stats": lambda *_: ours.instance_norm(X, use_input_stats=False),
    "both or neither": lambda norm, mean, var: norm(X, mean, None),
    "detach": lambda norm, mean, var: norm(X, mean.clone().requires_grad_(), var),
    "running_var": lambda norm, mean, var: norm(X, mean, var[:3], None, None, True),
    "running_mean": lambda norm, mean, var: norm(X, mean.long(), var, None, None, True),
    "weight": lambda norm, *running: norm(X, *running, torch.ones(3), None, True),
    "momentum": lambda norm, *running: norm(X, *running, None, None, True, 1.5, mask=X > 0),
    "eps": lambda norm, *running: norm(X, *running, None, None, True, 0.1, -1.0, mask=X > 0),
    "mask": lambda norm, *running: norm(X, *running, None, None, True, mask=X[0] > 0),
    "bool": lambda norm, *running: norm(X, *running, None, None, True, mask=X),
    "activation": lambda norm, *running: norm(X, *running, None, None, True, activation="elu"),
    "complex": lambda norm, *running: norm(X * 1j, *running, None, None, True),
}


@pytest.mark.parametrize("cause", BAD_CALLS)
def test_a_bad_call_names_its_cause_and_writes_nothing(cause, route):
    mean, var = torch.zeros(4), torch.ones(4)
    for norm in (ours.batch_norm, ours.instance_norm):
        with pytest.raises((ValueError, TypeError), match=cause):
            BAD_CALLS[cause](norm, mean, var)
    assert (mean.tolist(), var.tolist()) == ([0] * 4, [1] * 4)
