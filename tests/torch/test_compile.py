"""The registered operators, under opcheck, torch.compile, torch.export and tracing."""

import io

import pytest
import torch
from torch.export import Dim
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastnorm.torch
from fastnorm.torch import functional
from tests.torch.cases import (
    CALLS,
    assert_agree,
    channels_last,
    converted_twin,
    every_norm,
    outcome,
)

NORM, NORM_BACKWARD = torch.ops.fastnorm.norm.default, torch.ops.fastnorm.norm_backward.default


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


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name, place):
    x, *parameters = CALLS[name].arguments(torch.float32, place)
    x = (channels_last(x) if "mask" in name else x).detach().requires_grad_()
    with OperatorCalls() as calls:
        CALLS[name](x, *parameters).sum().backward()
    torch.library.opcheck(NORM, calls.arguments[NORM])
    backward = [a.detach() if torch.is_tensor(a) else a for a in calls.arguments[NORM_BACKWARD]]
    torch.library.opcheck(NORM_BACKWARD, backward)


@pytest.mark.parametrize("name", CALLS)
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


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_an_exported_model_loads_and_takes_other_shapes(strict, training):
    model = every_norm().train(training)
    shapes = [{0: Dim("batch", min=2), 2: Dim("height", min=2)}]
    program = torch.export.export(
        converted_twin(model), (random_input(),), dynamic_shapes=shapes, strict=strict
    )
    assert [node.target for node in program.graph.nodes].count(NORM) == 6
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for x in (random_input(6, 7), random_input(2, 3)):
        actual, expected = outcome(loaded, x), outcome(model, x)
        # A strict export leaves out the counters that it does not use.
        expected["state"] = {name: expected["state"][name] for name in actual["state"]}
        assert_agree(actual, expected)


def test_an_exported_model_decomposes():
    model, x = every_norm(), random_input()
    program = torch.export.export(converted_twin(model), (x,)).run_decompositions().module()
    with torch.no_grad():
        assert_agree(program(x), model(x))
    assert_agree(dict(program.state_dict()), dict(model.state_dict()))


def test_derivatives_of_an_exported_model_are_right_or_refused():
    layer, x = fastnorm.torch.GroupNorm(2, 4).double(), random_input().requires_grad_()
    exported = torch.export.export(layer, (x,)).module()
    assert torch.autograd.gradgradcheck(exported, x, fast_mode=True)
    stack = torch.stack([x, x.square()]).detach()
    assert_agree(torch.vmap(exported)(stack), torch.vmap(layer)(stack))
    with pytest.raises(RuntimeError, match=r"forward-mode|setup_context"):
        torch.func.jvp(exported, (x,), (x,))
    with torch.autograd.forward_ad.dual_level(), torch.no_grad():
        dual = torch.autograd.forward_ad.make_dual(x.detach(), x.detach())
        with pytest.raises(NotImplementedError, match="forward-mode"):
            exported(dual)


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_records_the_operators():
    model = every_norm().eval()
    traced, x = torch.jit.trace(converted_twin(model), random_input()), random_input(6, 7)
    assert_agree(traced(x), model(x))
