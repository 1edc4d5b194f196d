"""The registered operators, under opcheck and torch.compile."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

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

NORM = torch.ops.fastnorm.norm.default
FORWARD, BACKWARD = torch.ops.fastnorm.forward.default, torch.ops.fastnorm.backward.default
QUICK = ("frozen", "batch-mask-relu", "group-per-sample", "rms", "mvn-mask-outside")
each_call = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.models) for name in CALLS],
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # A cached graph would hide a change to the operators' Python.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.arguments[operator] = args
        return operator(*args, **kwargs or {})


def random_input(batch=3, height=2):
    return torch.randn(batch, 4, height, 5, dtype=torch.float64)


@each_call
def test_opcheck(name, place):
    x, *parameters = CALLS[name].arguments(torch.float32, place)
    x = (channels_last(x) if "mask" in name else x).detach().requires_grad_()
    with OperatorCalls() as calls:
        CALLS[name](x, *parameters).sum().backward()
    for operator in (FORWARD, BACKWARD):
        arguments = [a.detach() if torch.is_tensor(a) else a for a in calls.arguments[operator]]
        torch.library.opcheck(operator, arguments)


@each_call
def test_every_function_compiles_whole(name):
    call = CALLS[name]
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    call.check(compiled, call.arguments(torch.float32))


def test_the_add_norms_compile_whole():
    def block(x):
        y, total = functional.add_layer_norm(x, x.sin(), [5], activation="gelu")
        return torch.cat(functional.add_rms_norm(y, total, [5]))

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    x, stateless = random_input(), torch.nn.Identity()
    assert_agree(outcome(stateless, x, compiled), outcome(stateless, x, block))


def check_one_graph_serves_every_shape(model, backend, layout, place):
    fast = converted_twin(model.to(place))
    compiled = torch.compile(fast, fullgraph=True, dynamic=True, backend=backend)
    stances = ["default", "fail_on_recompile", "fail_on_recompile"]
    for stance, sizes in zip(stances, [(3, 2), (6, 7), (2, 9)], strict=True):
        x = random_input(*sizes).to(place)
        with torch.compiler.set_stance(stance):
            assert_agree(outcome(fast, layout(x), compiled), outcome(model, x))


@pytest.mark.parametrize("training", [True, False])
def test_every_layer_compiles_with_dynamic_shapes(training, place):
    model = every_norm().train(training)
    check_one_graph_serves_every_shape(model, "aot_eager", torch.clone, place)


@pytest.mark.models
def test_inductor_with_channels_last_and_running_statistics(place):
    """Inductor checks each operator's strides, and is slow enough to get a smaller model."""
    check_one_graph_serves_every_shape(every_norm()[5:8], "inductor", channels_last, place)


def test_checkpointing_inside_a_compiled_graph():
    model, x = every_norm().eval(), random_input()
    fast = converted_twin(model)
    compiled = torch.compile(
        lambda x: checkpoint(fast, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert_agree(outcome(fast, x, compiled), outcome(model, x))


def test_torch_func_inside_a_compiled_graph():
    gradient = torch.func.grad(lambda x: functional.group_norm(x, 2).sin().sum())
    compiled, x = torch.compile(gradient, fullgraph=True, backend="aot_eager"), random_input()
    assert_agree(compiled(x), gradient(x))


def test_inference_batch_norm_is_left_for_the_compiler_to_fuse():
    graphs = []
    layer = converted_twin(torch.nn.BatchNorm2d(4).eval())
    torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph)(torch.randn(SHAPE))
    assert len(graphs) == 1
    assert "fastnorm" not in graphs[0].code


@pytest.mark.models
@pytest.mark.parametrize("name", PLAIN_CALLS)
def test_inductor_keeps_the_accuracy_of_data_with_a_large_mean(name):
    x, *parameters = CALLS[name].arguments(torch.float32)
    compiled = torch.compile(CALLS[name], fullgraph=True)
    CALLS[name].check(compiled, [channels_last(x + 1e6), *parameters])


def test_compiled_inference_subtracts_a_large_running_mean_exactly():
    layer = converted_twin(torch.nn.BatchNorm2d(4, eps=0.0).eval())
    layer.running_mean.fill_(1e6), layer.running_var.fill_(9.0)
    x = 1e6 + torch.randn(SHAPE)
    y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(y.double(), (x.double() - 1e6) / 3, rtol=1e-6, atol=0)


@pytest.mark.parametrize("training", [True, False])
def test_a_compiled_layer_runs_on_the_kernels_and_raises_as_torchs_does(training):
    model = converted_twin(torch.nn.Sequential(torch.nn.InstanceNorm2d(4), torch.nn.Identity()))
    compiled = torch.compile(model.train(training), backend="aot_eager")
    x = channels_last(1e6 + torch.randn(SHAPE))
    assert torch.equal(compiled(x), model(x))
    assert compiled(x).is_contiguous()
    with pytest.raises((ValueError, RuntimeError), match="more than 1 spatial element"):
        compiled(torch.randn(3, 4, 1, 1))


def test_the_operator_of_stored_programs_has_every_derivative_and_can_be_mapped():
    def normalize(x):
        spec = "group", 1e-5, None, 0.01, [], 2, False, None, True, "inside_sqrt"
        return NORM(x, None, None, None, None, None, *spec)[0]

    x = random_input().requires_grad_()
    assert_agree(normalize(x), functional.group_norm(x, 2))
    assert torch.autograd.gradcheck(normalize, x, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(normalize, x, fast_mode=True)
    stack = torch.stack([x, x.square()]).detach()
    assert_agree(torch.vmap(normalize)(stack), torch.stack([normalize(one) for one in stack]))
