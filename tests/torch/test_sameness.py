"""A converted layer differs from the original only in speed and rounding."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import warnings
import weakref
from contextlib import nullcontext
from functools import cache, partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fastnorm.torch import convert, report, revert
from tests.torch.cases import SHAPE, converted_twin, randomized, runs_on_fastnorm
from tests.torch.libraries import KNOWN, BatchNormAct, EitherLayout, Llama

LAYERS = [
    partial(nn.BatchNorm1d, 4),
    partial(nn.BatchNorm1d, 4, track_running_stats=False),
    partial(nn.BatchNorm2d, 4),
    partial(nn.BatchNorm2d, 4, momentum=None, affine=False),
    partial(nn.BatchNorm2d, 4, eps=0.0, momentum=1.5),
    partial(nn.BatchNorm3d, 4),
    partial(nn.SyncBatchNorm, 4),
    partial(nn.InstanceNorm1d, 4, affine=True),
    partial(nn.InstanceNorm2d, 4),
    partial(nn.InstanceNorm2d, 4, affine=True, track_running_stats=True),
    partial(nn.GroupNorm, 1, 4),
    partial(nn.GroupNorm, 2, 4, affine=False),
    partial(nn.LayerNorm, 4),
    partial(nn.LayerNorm, (4, 4), elementwise_affine=False),
    partial(nn.RMSNorm, 4),
    *(partial(cls, 4) for cls in KNOWN),
]
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


class Tagged(torch.Tensor):
    """Notes the functions that it is passed to."""

    seen = []  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        cls.seen.append(function)
        return super().__torch_function__(function, types, arguments, keywords)


@st.composite
def inputs(draw):
    """Mostly of a shape that some layer takes, with its axes in any order, and gaps or repeats."""
    sizes = st.sampled_from([4, 4, 4, 4, 1, 1, 5, 0])
    shape = [draw(sizes) for _ in range(draw(st.sampled_from([4, 4, 4, 3, 3, 2, 5, 1])))]
    axes = range(len(shape))
    order = draw(st.sampled_from([axes, (0, *axes[2:], *axes[1:2])]) | st.permutations(axes))
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step * draw(st.sampled_from([1] * 10 + [2, 0]))
        step = max(step, strides[axis] * shape[axis])
    return shape, strides


@cache
def twins(make, dtype):
    plain = randomized(make()).to(dtype)
    return plain, converted_twin(plain)


def observe(layer, x, context):
    """All that a program could see of one call, and of a backward pass after x is overwritten."""
    layer, leaf = copy.deepcopy(layer), x.detach().requires_grad_(x.requires_grad)
    x, seen, Tagged.seen = leaf.as_subclass(type(x)), {}, []
    try:
        with context(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            y = layer(x)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        return {"error": (type(error), str(error))}, dict(layer.state_dict())
    seen["functions"] = list(Tagged.seen)
    seen["warnings"] = [str(each.message) for each in caught if "Mismatch" not in str(each.message)]
    seen["result"] = type(y), y.dtype, y.shape, y.stride(), y.requires_grad
    values = {"y": y.as_subclass(torch.Tensor), **layer.state_dict()}
    if y.requires_grad and y.numel():
        dy = torch.arange(y.numel()).square().cos().view(y.shape).to(y.dtype)
        leaves = [each for each in (leaf, *layer.parameters()) if each.requires_grad]
        values["grads"] = torch.autograd.grad(values["y"], leaves, dy)
    return seen, values


@pytest.mark.parametrize("make", LAYERS, ids=lambda make: make.func.__name__)
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    layout=inputs(),
    types=st.sampled_from(FLOATS).map(lambda dtype: (dtype, dtype))
    | st.tuples(st.sampled_from([*FLOATS, torch.int64]), st.sampled_from(FLOATS)),
    training=st.booleans(),
    requires_grad=st.booleans(),
    cls=st.sampled_from([torch.Tensor, torch.Tensor, Tagged]),
    context=st.sampled_from([nullcontext, torch.no_grad, partial(torch.autocast, "cpu")]),
)
@example(([1, 4], [4, 1]), (torch.float32,) * 2, True, True, torch.Tensor, nullcontext)
@example(([1, 4, 5, 4], [4, 1, 16, 4]), (torch.float32,) * 2, True, True, Tagged, nullcontext)
@example(([4, 4, 1, 1], [4, 1, 4, 4]), (torch.float32,) * 2, False, True, torch.Tensor, nullcontext)
def test_values_strides_types_subclasses_and_errors(
    make, layout, types, training, requires_grad, cls, context
):
    torch.manual_seed(0)
    x = (torch.randn(40_000) * 3).to(types[0]).as_strided(*layout).as_subclass(cls)
    x.requires_grad_(requires_grad and x.is_floating_point())
    plain, fast = (layer.train(training) for layer in twins(make, types[1]))
    assert type(fast) is type(plain)
    (seen, values), (expected, exact) = observe(fast, x, context), observe(plain, x, context)
    assert seen == expected
    # A statistic of two values, or of equal ones, magnifies the original's rounding.
    if 0 not in x.stride() and min(x.shape) > 2:
        slack = 0.1 if {*types} & {*FLOATS[1:3]} else 1e-3
        assert_close(values, exact, rtol=slack, atol=slack, equal_nan=True)
    else:
        values.pop("grads", None), exact.pop("grads", None)
        assert_close(values, exact, rtol=0.1, atol=0.1, equal_nan=True)


ORDINARY = [partial(nn.BatchNorm2d, 4), partial(nn.InstanceNorm2d, 4), partial(nn.GroupNorm, 2, 4)]
ORDINARY += [partial(cls, 4) for cls in (nn.LayerNorm, nn.RMSNorm, *KNOWN)]
each_layer = pytest.mark.parametrize("make", ORDINARY, ids=lambda make: make.func.__name__)
SQUARE = (3, 4, 2, 4)


@each_layer
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_what_the_original_lets_be_overwritten_before_backward(make, dtype, requires_grad):
    def gradients(layer):
        torch.manual_seed(0)
        scale = torch.ones((), dtype=dtype, requires_grad=True)
        leaf = torch.randn(SQUARE, dtype=dtype, requires_grad=requires_grad)
        x = leaf.clone()
        x += (layer(x) * scale).sin()
        if getattr(layer, "bias", None) is not None and not isinstance(layer, nn.LayerNorm):
            layer.bias.detach().add_(0)
        return torch.autograd.grad(x.sum(), [scale, *layer.parameters(), *[leaf] * requires_grad])

    plain, fast = map(copy.deepcopy, twins(make, dtype))
    assert runs_on_fastnorm(copy.deepcopy(fast), torch.randn(SQUARE, dtype=dtype))
    try:
        expected = gradients(plain)
    except RuntimeError:
        pytest.skip("the original keeps its input")
    assert_close(gradients(fast), expected, rtol=0.05, atol=0.2)


@pytest.mark.parametrize("make", ORDINARY[:5], ids=lambda make: make.func.__name__)
def test_a_subclass_still_gets_the_kernels(make):
    x = 1e6 + torch.randn(SQUARE)
    plain, fast = map(copy.deepcopy, twins(make, torch.float32))
    y = fast(x.as_subclass(Tagged))
    assert torch.equal(y.as_subclass(torch.Tensor), fast(x))
    assert not torch.equal(fast(x), plain(x))


@each_layer
def test_a_dropped_layer_is_freed_at_once(make):
    gc.disable()
    try:
        layer = convert(make())
        layer(torch.randn(SQUARE))
        references = [weakref.ref(each) for each in (layer, *layer.parameters())]
        del layer
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()


def test_a_forward_that_outlives_its_layer_works_and_is_freed_in_turn():
    layer, x = randomized(nn.LayerNorm(5)), torch.randn(SHAPE)
    expected, weight = layer(x).detach(), weakref.ref(layer.weight)
    forward = convert(layer).forward
    del layer
    with torch.no_grad():
        assert_close(forward(x), expected)
    del forward
    assert weight() is None


def replicated(layer):
    """As DataParallel does."""
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = layer.weight * 1, layer.bias * 1
    return replica


def cloned(layer):
    """As learn2learn does."""
    clone = object.__new__(type(layer))
    clone.__dict__ = vars(layer) | {"_parameters": dict(layer._parameters)}
    return clone


@pytest.mark.parametrize("fate", ["kept", "reverted", "dropped"])
@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("cls", [nn.BatchNorm2d, Llama])
def test_a_copy_of_the_dict_computes_with_its_own_parameters(cls, has_hook, fate):
    plain, x = randomized(cls(4)), torch.randn(SQUARE)
    fast = converted_twin(plain)
    if has_hook:
        fast.register_forward_hook(lambda *_: None)
    clones, weight = [cloned(plain), cloned(fast)], torch.randn(4, requires_grad=True)
    for clone in clones:
        clone._parameters["weight"] = weight
    assert_close(fast(x), plain(x))
    if fate == "reverted":
        revert(fast)
    elif fate == "dropped":
        del fast
    results = [clone(x) for clone in clones]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.sin().sum(), weight) for y in results))


@pytest.mark.parametrize("swap", [convert, revert])
def test_a_copy_of_the_dict_is_converted_or_reverted_alone(swap):
    layer, x = convert(nn.LayerNorm(4)), torch.randn(SQUARE)
    clone = cloned(layer)
    clone.weight = nn.Parameter(2 * layer.weight)
    assert_close(copy.deepcopy(swap(clone)).forward(x), 2 * layer(x))
    assert (runs_on_fastnorm(layer, x), runs_on_fastnorm(clone, x)) == (True, swap is convert)


@pytest.mark.parametrize("cls", [nn.LayerNorm, Llama])
def test_a_plain_attribute_hides_a_parameter(cls):
    layer, x = convert(cls(4)), torch.randn(SQUARE)
    before = layer(x)
    vars(layer)["weight"] = 2 * layer.weight
    assert_close(layer(x), 2 * before)


@pytest.mark.parametrize(
    ("name", "values"),
    [("momentum", (0.1, 0.9)), ("eps", (1e-5, 1.0)), ("training", (True, False))],
)
def test_a_subclass_may_compute_a_setting(name, values):
    class Scheduled(nn.BatchNorm2d):
        pass

    setattr(Scheduled, name, property(lambda _: value, lambda *_: None))
    value, x = values[0], torch.randn(SQUARE)
    plain, fast = Scheduled(4), convert(Scheduled(4))
    for value in values:  # noqa: B007
        assert_close((fast(x), fast.running_mean), (plain(x), plain.running_mean))


def test_a_subclass_may_stop_a_parameters_gradient():
    class Fixed(nn.LayerNorm):
        def __getattr__(self, name):
            value = super().__getattr__(name)
            return value.detach() if name == "weight" else value

    layer = convert(Fixed(4))
    layer(torch.randn(SQUARE)).sum().backward()
    assert [each.grad is None for each in layer.parameters()] == [True, False]


def test_a_patch_before_the_import_and_a_call_after_the_main_thread():
    script = """
import threading, torch
calls, original = [], torch.nn.functional.layer_norm
torch.nn.functional.layer_norm = lambda x, *rest: calls.append(len(x)) or original(x, *rest)
from fastnorm.torch import convert
convert(torch.nn.LayerNorm(4))(torch.randn(9, 4))
layer = convert(torch.nn.GroupNorm(2, 4))
def serve():
    threading.main_thread().join()
    print(calls, list(layer(torch.randn(9, 4)).shape))
threading.Thread(target=serve).start()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "[9] [9, 4]\n", result.stderr


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), replicated, cloned],
)
@pytest.mark.parametrize("cls", [nn.LayerNorm, EitherLayout])
def test_a_copy_is_converted_and_follows_its_own_state(cls, duplicate):
    layer, x = convert(cls(4)), torch.randn(SQUARE)
    twin, before = duplicate(layer), layer(x)
    assert torch.equal(twin(x), before)
    twin._parameters = {}
    twin.weight, twin.bias = torch.full((4,), 2.0), torch.ones(4)
    assert type(twin) is cls
    assert runs_on_fastnorm(twin, x)
    assert_close(twin(x), 2 * before + 1)
    assert torch.equal(layer(x), before)
    assert report(revert(twin)).converted == 0
    assert runs_on_fastnorm(layer, x)


@pytest.mark.parametrize("cls", [nn.LayerNorm, nn.RMSNorm, Llama])
def test_forward_has_the_classs_signature(cls):
    assert inspect.signature(convert(cls(4)).forward) == inspect.signature(cls(4).forward)


@pytest.mark.filterwarnings("ignore:nothing in the")
@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(
    ("cls", "owner", "name"),
    [
        (nn.LayerNorm, nn.LayerNorm, "forward"),
        (nn.LayerNorm, functional, "layer_norm"),
        (nn.LayerNorm, torch, "layer_norm"),
        (EitherLayout, nn.LayerNorm, "forward"),
        (EitherLayout, functional, "layer_norm"),
        (BatchNormAct, nn.BatchNorm2d, "forward"),
        (Llama, Llama, "forward"),
        (Llama, inspect.getmodule(Llama), "unit_rms"),
    ],
)
def test_a_patch_runs(cls, owner, name, before, monkeypatch):
    plain, x, original = randomized(cls(4)), torch.randn(SQUARE), getattr(owner, name)

    def patched(*arguments, **keywords):
        return 2 * original(*arguments, **keywords)

    if before:
        monkeypatch.setattr(owner, name, patched)
    fast = converted_twin(plain)
    fast(x), plain(x)
    monkeypatch.setattr(owner, name, patched)
    assert_close(fast(x), plain(x))


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.seen.append(function.__name__)
        return function(*arguments, **keywords or {})


@each_layer
def test_a_mode_sees_what_it_saw_before(make):
    x, lists = torch.randn(SQUARE), []
    for layer in map(copy.deepcopy, twins(make, torch.float32)):
        with Functions() as mode:
            layer(x)
        lists.append(mode.seen)
    assert lists[0] == lists[1]


@pytest.mark.parametrize("cls", [nn.LayerNorm, nn.BatchNorm2d, BatchNormAct, Llama])
@pytest.mark.parametrize("mode", [Functions, partial(FlopCounterMode, display=False)])
@pytest.mark.parametrize("watches_forward", [False, True])
def test_a_mode_may_watch_only_one_of_a_checkpoints_runs(cls, mode, watches_forward):
    plain, x = randomized(cls(4)), torch.randn(SQUARE, requires_grad=True)
    with mode() if watches_forward else nullcontext():
        loss = checkpoint(converted_twin(plain), x, use_reentrant=False).sin().sum()
    with nullcontext() if watches_forward else mode():
        loss.backward()
    assert_close(x.grad, *torch.autograd.grad(plain(x).sin().sum(), x))
