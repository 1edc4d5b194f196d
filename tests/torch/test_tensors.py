"""Layouts, copies, devices, autocast and tensor subclasses."""

import copy
import io

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.profiler import profile
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import fastnorm.torch
from fastnorm.torch import functional
from tests.torch.cases import (
    CALLS,
    PLAIN_CALLS,
    SHAPE,
    assert_agree,
    channels_last,
    converted_twin,
    every_norm,
    outcome,
)

LAYERS = [
    nn.BatchNorm2d(4),
    nn.InstanceNorm2d(4, affine=True),
    nn.GroupNorm(2, 4),
    nn.LayerNorm(5),
    nn.RMSNorm(5),
]
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("name", PLAIN_CALLS)
def test_dense_tensors_keep_their_layout_and_are_not_copied(name, layout, place):
    x, *parameters = CALLS[name].arguments(torch.float32, place)
    x = layout(x)
    dy = torch.randn_like(x)
    with profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as recorded:
        y = CALLS[name](x, *parameters)
        (dx,) = torch.autograd.grad(y, x, dy)
    assert y.stride() == dx.stride() == x.stride()
    full_size = {event.name for event in recorded.events() if list(SHAPE) in event.input_shapes}
    assert not [name for name in full_size if "copy" in name or "norm" in name]


@pytest.mark.parametrize("shape", [(2, 4, 1, 1), (2, 1, 3, 5), (1, 4, 3, 5), (2, 4, 3, 2, 5)])
def test_a_convolution_still_sees_channels_last(shape):
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    x = torch.empty(shape, memory_format=layout).normal_()
    assert functional.group_norm(x, 1).stride() == x.stride()


STRIDED = {
    "transposed": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "sliced": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "broadcast": lambda x: x[:1].expand(SHAPE),
    "negated": lambda x: torch._neg_view(x),
}


@pytest.mark.parametrize("strided", STRIDED)
@pytest.mark.parametrize("name", PLAIN_CALLS)
def test_other_strides_give_the_contiguous_result(name, strided):
    x, *parameters = CALLS[name].arguments()
    x, dy = STRIDED[strided](x), STRIDED[strided](torch.randn_like(x))

    def step(x, dy):
        y = CALLS[name](x, *parameters)
        assert y.is_contiguous()
        return y, torch.autograd.grad(y, [x, *parameters], dy)

    assert_agree(step(x, dy), step(x.resolve_neg().contiguous(), dy.resolve_neg().contiguous()))


def test_only_channels_last_input_gives_channels_last_output():
    x = torch.rand(3, 5, 2, 4).permute(2, 3, 0, 1)
    assert functional.group_norm(x, 2).view(2, -1).shape == (2, 60)


def test_a_slice_of_channels_last_stays_channels_last():
    x = channels_last(torch.randn(2, 8, 3, 5))[:, :4]
    assert functional.group_norm(x, 2).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", PLAIN_CALLS)
def test_outputs_are_ordinary_tensors(name, place):
    x, *parameters = CALLS[name].arguments(place=place)
    y = CALLS[name](x, *parameters)
    assert (type(y), y.device, y._base) == (torch.Tensor, x.device, None)
    expected = torch.autograd.grad(y.relu().sum(), x, retain_graph=True)
    assert_agree(torch.autograd.grad(y.relu_().sum(), x), expected)
    with torch.no_grad():
        y = CALLS[name](x, *parameters)
    assert not y.requires_grad
    assert y.resize_(1000).untyped_storage().nbytes() == 8000
    torch.save(y, io.BytesIO())


@pytest.mark.parametrize("training", [True, False])
def test_inference_mode(training):
    model, x = every_norm().train(training), torch.randn(SHAPE).double()
    with torch.inference_mode():
        fast = converted_twin(model)
        assert_agree(fast(x), model(x))
    assert_agree(fast.state_dict(), model.state_dict())


@each_layer
@torch.no_grad()
def test_inference_notices_whatever_is_around_it(layer):
    plain = copy.deepcopy(layer).double().eval()
    fast, x = converted_twin(plain), torch.randn(SHAPE).double()
    stack = torch.stack([x, x.square()])
    assert_agree(torch.vmap(fast)(stack), torch.vmap(plain)(stack))
    assert_agree(torch.func.jvp(fast, (x,), (x.cos(),)), torch.func.jvp(plain, (x,), (x.cos(),)))
    assert_agree(fast(TwoTensor(x, -x)).b, plain(-x))
    assert_agree(fast(x.transpose(0, 2)), plain(x.transpose(0, 2)))
    if hasattr(torch.jit, "trace"):
        assert_agree(torch.jit.trace(fast, x)(-x), plain(-x))
    with Recorder() as ours:
        fast(x)
    with Recorder() as theirs:
        plain(x)
    assert ours.names == theirs.names


def test_the_default_device_is_ignored():
    model, x = every_norm(), torch.randn(SHAPE).double()
    fast = converted_twin(model)
    with torch.device("meta"):
        y = fast(x)
        y.sum().backward()
    assert type(y.grad_fn.next_functions[0][0]).__name__ == "FastNormBackward"
    assert_agree(y, model(x))
    assert fast[0].weight.grad.is_cpu


@each_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast_gives_torchs_types(layer, dtype, place):
    x = torch.randn(SHAPE).to(place, dtype)
    fast = converted_twin(layer).to(place)
    with torch.autocast(place, torch.bfloat16):
        expected = outcome(fastnorm.torch.revert(converted_twin(fast)), x)
        assert_close(outcome(fast, x), expected, rtol=0.02, atol=0.05)


@each_layer
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_cuda_autocast_rules_hold_on_fake_tensors(layer, dtype):
    """Torch applies its rules before any kernel runs, so this needs no device."""
    layer = copy.deepcopy(layer).eval()  # Writing to a fake CUDA tensor needs a CUDA build.
    fast, was_enabled = converted_twin(layer), torch.is_autocast_enabled("cuda")
    real = layer.state_dict()
    with FakeTensorMode(), torch.no_grad():
        x = torch.empty(SHAPE, dtype=dtype, device="cuda")
        state = {
            name: x.new_empty(value.shape, dtype=torch.promote_types(dtype, value.dtype))
            for name, value in real.items()
        }
        torch.set_autocast_enabled("cuda", True)
        try:
            mine, torchs = (torch.func.functional_call(m, state, x) for m in (fast, layer))
        finally:
            torch.set_autocast_enabled("cuda", was_enabled)
    assert (mine.dtype, mine.device) == (torchs.dtype, torchs.device)


@pytest.mark.parametrize("training", [True, False])
@each_layer
def test_the_meta_device_runs_torchs_own_operators(layer, training):
    fast = converted_twin(layer).to("meta").train(training)
    plain = fastnorm.torch.revert(converted_twin(fast))
    names = []
    for model in (fast, plain):
        x = torch.empty(SHAPE, device="meta", requires_grad=True)
        with Recorder() as recorder:
            model(x).sum().backward()
        names.append(sorted(recorder.names))
    assert names[0] == names[1]


@pytest.mark.parametrize("name", CALLS)
def test_every_option_works_on_the_meta_device(name):
    arguments = CALLS[name].arguments(torch.float32, "meta")
    y = CALLS[name](*arguments)
    assert (y.shape, y.dtype, y.is_meta) == (SHAPE, torch.float32, True)
    grads = torch.autograd.grad(y.sum(), arguments)
    assert [grad.shape for grad in grads] == [argument.shape for argument in arguments]


def test_a_dispatch_mode_sees_the_operators():
    with Recorder() as recorder:
        fastnorm.torch.LayerNorm(5)(torch.randn(SHAPE)).sum().backward()
    assert {"fastnorm::forward", "fastnorm::backward"} <= set(recorder.names)


def test_a_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    model, x = every_norm()[1:], torch.randn(SHAPE).double()
    y = converted_twin(model)(x.as_subclass(Tagged))
    assert type(y) is Tagged
    assert_agree(y.as_subclass(torch.Tensor), model(x))
    y = functional.group_norm(x.as_subclass(Tagged), 2, mask=(x > 0).as_subclass(Tagged))
    assert type(y) is Tagged
    assert_agree(y.as_subclass(torch.Tensor), functional.group_norm(x, 2, mask=x > 0))


@pytest.mark.parametrize("name", CALLS)
def test_a_subclass_that_dispatches_for_itself_gets_operators_that_it_knows(name):
    x, *parameters = (tensor.detach() for tensor in CALLS[name].arguments())
    y = CALLS[name](TwoTensor(x, x.square()), *parameters)
    assert_agree(y.a, CALLS[name](x, *parameters))
    assert_agree(y.b, CALLS[name](x.square(), *parameters))


@pytest.mark.parametrize("layer", LAYERS[3:], ids=lambda layer: type(layer).__name__)
def test_nested_tensors(layer):
    x = torch.nested.nested_tensor([torch.randn(2, 5), torch.randn(3, 5)], layout=torch.jagged)
    assert_close(converted_twin(layer)(x).values(), layer(x).values())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_tensors():
    layer, x = nn.BatchNorm2d(4).eval(), torch.randn(SHAPE).to_mkldnn()
    assert_close(converted_twin(layer)(x).to_dense(), layer(x).to_dense())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformer_encoder_with_padding():
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(block, 2, nn.LayerNorm(8)).eval()
    x, padding = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[4], [2]])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        assert_close(converted_twin(model)(x, src_key_padding_mask=padding), expected)
