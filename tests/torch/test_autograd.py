"""Derivatives of every order and mode, `torch.func`, and checkpointing."""

import gc
import weakref

import pytest
import torch
from torch.autograd import grad, gradcheck, gradgradcheck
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
    to_numpy,
)

ADD_NORMS = {
    "add_layer": lambda x, r, w, b: functional.add_layer_norm(x, r, [5], w, b, activation="silu"),
    "add_plain": lambda x, r, w, b: functional.add_layer_norm(x, r, [5], w, b),
    "add_rms": lambda x, r, w, b: functional.add_rms_norm(x, r, [5], w + b, activation="gelu"),
}


def problem(name, place="cpu"):
    if name in CALLS:
        return CALLS[name], CALLS[name].arguments(place=place)
    shapes = [(3, 5), (3, 5), (5,), (5,)]
    arguments = [torch.randn(shape).to(place, torch.float64).requires_grad_() for shape in shapes]
    return ADD_NORMS[name], arguments


@pytest.mark.parametrize("name", [*CALLS, *ADD_NORMS])
def test_gradcheck_in_reverse_forward_and_batched_modes(name, place):
    function, arguments = problem(name, place)
    assert gradcheck(function, arguments)
    modes = {
        "check_batched_grad": True,
        "check_forward_ad": True,
        "check_batched_forward_grad": True,
    }
    assert gradcheck(function, arguments, fast_mode=True, **modes)


@pytest.mark.parametrize("name", [*CALLS, *ADD_NORMS])
def test_gradgradcheck(name, place):
    function, arguments = problem(name, place)
    modes = {"check_batched_grad": True, "check_fwd_over_rev": True}
    assert gradgradcheck(function, arguments, fast_mode=True, **modes)


@pytest.mark.parametrize("name", PLAIN_CALLS)
def test_third_derivatives(name):
    function, arguments = problem(name)

    def gradients(*arguments):
        return grad(function(*arguments).sin().sum(), arguments, create_graph=True)

    assert gradgradcheck(gradients, arguments, fast_mode=True)


@pytest.mark.parametrize("name", [*CALLS, *ADD_NORMS])
@pytest.mark.parametrize("create_graph", [False, True])
def test_each_gradient_alone_is_as_with_the_others(name, create_graph):
    function, arguments = problem(name)

    def gradients(arguments, wanted):
        y = function(*arguments)
        loss = (y[0] if name in ADD_NORMS else y).sin().sum()
        return grad(loss, wanted, create_graph=create_graph)

    for wanted, expected in zip(arguments, gradients(arguments, arguments), strict=True):
        others_frozen = [a if a is wanted else a.detach() for a in arguments]
        assert_agree(gradients(others_frozen, [wanted])[0], expected)


@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_penalty_matches_torchs(training):
    def penalized(model, x):
        (dx,) = grad(model(x).sin().sum(), x, create_graph=True)
        return grad(dx.square().sum(), list(model.parameters())), model.state_dict()

    model, x = every_norm().train(training), torch.randn(SHAPE).double().requires_grad_()
    assert_agree(penalized(converted_twin(model), x), penalized(model, x))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("dtype", "offset", "bound"),
    [(torch.float64, 0, 1e-12), (torch.float32, 1e6, 2e-6), (torch.bfloat16, 0, 2e-2)],
)
def test_a_penalty_on_dx_alone_matches_the_float64_formula(name, dtype, offset, bound, place):
    function, arguments = problem(name, place)
    arguments[0] = channels_last(arguments[0] + offset)
    inputs = [t.to(dtype) for t in (torch.randn_like(arguments[0]), *arguments)]
    u = torch.randn(SHAPE).to(inputs[0])

    def second_gradients(dy, x, *parameters):
        (dx,) = grad(function(x, *parameters), x, dy, create_graph=True)
        return grad(dx, [dy, x, *parameters], u.to(dx), materialize_grads=True)

    actual = second_gradients(*[t.detach().requires_grad_() for t in inputs])
    with torch.autograd.forward_ad.dual_level():
        expected = second_gradients(*[t.detach().double().requires_grad_() for t in inputs])
    for found, exact in zip(actual, expected, strict=True):
        assert torch.dist(found.double(), exact) <= bound * exact.norm()


@pytest.mark.parametrize("name", [*PLAIN_CALLS, *ADD_NORMS])
@pytest.mark.parametrize("order", [1, 2])
def test_a_gradient_of_zeros_that_has_no_memory(name, order):
    """torch gives the derivative of `sgn` in that form."""
    function, arguments = problem(name)
    outputs = function(*arguments)
    outputs = outputs if name in ADD_NORMS else [outputs]
    if order == 2:
        outputs = grad(sum(y.sin().sum() for y in outputs), arguments[0], create_graph=True)
    (dx,) = grad(sum(y.sgn().sum() for y in outputs), arguments[0])
    assert_agree(dx.clone(), torch.zeros(dx.shape, dtype=dx.dtype))


def test_a_weight_computed_from_the_input_is_differentiated_once():
    def conditioned(x):
        return functional.instance_norm(x, weight=x.mean((2, 3)), bias=x.mean((2, 3)))

    x, dy = torch.randn(SHAPE).double().requires_grad_(), torch.randn(SHAPE).double()
    assert_agree(grad(conditioned(x), x, dy, create_graph=True), grad(conditioned(x), x, dy))
    assert gradgradcheck(conditioned, x, fast_mode=True)


@pytest.mark.parametrize("name", PLAIN_CALLS)
def test_second_derivatives_of_a_constant_are_finite(name):
    x, *parameters = CALLS[name].arguments()
    x = torch.zeros_like(x).requires_grad_()
    (dx,) = grad(CALLS[name](x, *parameters).sin().sum(), x, create_graph=True)
    assert grad(dx.square().sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("name", CALLS)
def test_torch_func(name):
    function, (x, *parameters) = problem(name)

    def loss(x):
        return function(x, *parameters).sin().sum()

    stack = torch.randn(2, *SHAPE).double().requires_grad_()
    expected = torch.stack([grad(loss(one), one)[0] for one in stack])
    assert_agree(torch.vmap(torch.func.grad(loss))(stack), expected)
    assert_agree(grad(torch.vmap(loss)(stack).sum(), stack)[0], expected)
    tangent = torch.randn_like(x)
    _, product = torch.func.jvp(torch.func.grad(loss), (x,), (tangent,))
    assert_agree(product, torch.autograd.functional.vhp(loss, x, tangent)[1])


@pytest.mark.parametrize("name", PLAIN_CALLS)
def test_per_sample_gradients_are_accurate_far_from_zero(name):
    x, *parameters = CALLS[name].arguments(torch.float32)
    x, dy = x.detach() + 1e6, torch.randn(SHAPE)

    def loss(x):
        y = CALLS[name](x, *parameters)
        return (y * dy).sum(), y

    dx, y = torch.vmap(torch.func.grad(loss, has_aux=True))(x[None])
    exact = CALLS[name].exact(x, *parameters)
    exact.y.check(to_numpy(y[0]))
    exact.backward(to_numpy(dy)).dx.check(to_numpy(dx[0]))


@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.jacrev])
def test_third_derivatives_under_torch_func(transform):
    def by_steps(x):
        return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt()

    x = torch.randn(3, dtype=torch.float64)
    norms = (lambda x: functional.layer_norm(x, [3]), by_steps)
    assert_agree(*(transform(transform(transform(norm)))(x) for norm in norms))


def test_a_frozen_norm_keeps_no_input():
    x, weight, bias = CALLS["frozen"].arguments()
    y = CALLS["frozen"](between := x.clone(), weight.detach(), bias.detach())
    between = weakref.ref(between)
    assert between() is None
    expected = grad(CALLS["frozen"](x, weight, bias).sin().sum(), x)
    for create_graph in (False, True):
        assert_agree(grad(y.sin().sum(), x, retain_graph=True, create_graph=create_graph), expected)


def test_vmap_over_the_parameters_of_an_ensemble():
    models, x = [converted_twin(every_norm()) for _ in range(2)], torch.randn(SHAPE).double()
    state = torch.func.stack_module_state(models)
    models[0][5].momentum = models[1][5].momentum = 0.1  # A cumulative average reads its count.
    y = torch.vmap(lambda state: torch.func.functional_call(models[0], state, x))(state)
    assert_agree(y, torch.stack([model(x) for model in models]))
    assert_agree(state[1]["1.running_var"][1], models[1][1].running_var)


def test_vmap_refuses_to_blend_many_batches_into_one_running_mean():
    mean, var = torch.zeros(4), torch.ones(4)
    with pytest.raises(RuntimeError, match="vmap"):
        torch.vmap(lambda x: functional.batch_norm(x, mean, var, training=True))(
            torch.randn(2, 3, 4)
        )
    assert not mean.any()


def test_vmap_of_a_backward_pass_that_was_recorded_outside_it():
    function, arguments = problem("group")
    y, dys = function(*arguments), torch.randn(2, *SHAPE).double()

    def pull_back(dy):
        return grad(y, arguments[0], dy, retain_graph=True)[0]

    assert_agree(torch.vmap(pull_back)(dys), torch.stack([pull_back(dy) for dy in dys]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, place):
    def gradients(model):
        x = torch.arange(120.0).sin().view(SHAPE).to(place, torch.float64).requires_grad_()
        checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()
        return [tensor.grad for tensor in (x, *model.parameters())], model.state_dict()

    model = every_norm().to(place)
    assert_agree(gradients(converted_twin(model)), gradients(model))


def test_saved_tensor_hooks_can_move_the_input_away():
    model, x = every_norm(), torch.randn(SHAPE).double()
    fast, inputs = converted_twin(model), []
    fast[1].register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0])))

    def run(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            y = fast(x)
        assert inputs[0]() is None
        return y

    assert_agree(outcome(fast, x, run), outcome(model, x))


@pytest.mark.parametrize("name", [*PLAIN_CALLS, *ADD_NORMS])
def test_a_dropped_graph_is_freed_without_the_collector(name):
    function, arguments = problem(name)
    gc.disable()
    try:
        x = arguments[0].clone()
        function(x, *arguments[1:])
        x = weakref.ref(x)
        assert x() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("changed", range(3))
def test_changing_a_saved_tensor_is_caught(changed):
    function, arguments = problem("group-mask-silu")
    y = function(*arguments)
    arguments[changed].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_backward_uses_the_running_statistics_that_forward_did():
    x, weight, _ = CALLS["batch"].arguments()
    mean, var = torch.zeros(4).double(), torch.ones(4).double()
    y = functional.batch_norm(x, mean, var, weight, eps=0.0)
    functional.batch_norm(x + 5, mean, var, training=True)
    assert_agree(grad(y.sum(), weight)[0], x.sum((0, 2, 3)))
