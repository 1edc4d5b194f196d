"""`recompute` frees the outputs of norms, and never changes a gradient."""

import copy
import gc
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as theirs
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastnorm.torch
from fastnorm.torch import convert, recompute
from tests.torch.cases import CALLS, SHAPE, channels_last, every_norm, randomized

IN_PLACE = [nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.Mish, nn.Hardswish, nn.Hardtanh]
ACTIVATIONS = [
    *(cls(inplace=inplace) for cls in IN_PLACE for inplace in (False, True)),
    nn.LeakyReLU(0.3),
    nn.GELU(),
    nn.GELU("tanh"),
    nn.Sigmoid(),
    nn.Tanh(),
    nn.Identity(),
]


@pytest.fixture(autouse=True)
def _without_the_collector():
    gc.disable()
    yield
    gc.enable()


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def memory_of(tensor):
    return StorageWeakRef(tensor.untyped_storage())


def consume(tensor):
    """Saves its argument, and has a gradient that depends on it."""
    return tensor.sin().sum()


def compare(after, differentiate=grad, around=nullcontext):
    """Check the gradients of `after(norm(x))`, and return whether the norm's output was freed."""
    norm, x = randomized(fastnorm.torch.GroupNorm(2, 4)), torch.randn(SHAPE, requires_grad=True)
    results = []
    for context in (nullcontext, recompute):
        with around(), context():
            y = norm(x)
            memory, loss = memory_of(y), after(y)
        del y
        is_freed = memory.expired()
        results.append(differentiate(loss, [x, *norm.parameters()]))
    assert_same(*results)
    return is_freed


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_the_outputs_of_a_norm_and_its_activation_are_freed(activation):
    memories = []

    def after(y):
        z = activation(y)
        memories.append(memory_of(z))
        return consume(z)

    def differentiate(loss, leaves):
        memories[-1] = memories[-1].expired()
        return grad(loss, leaves)

    assert compare(after, differentiate)
    assert memories == [False, True]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_norm_and_option_is_computed_again_exactly(name, dtype, place):
    x, *parameters = arguments = CALLS[name].arguments(dtype, place)

    def run():
        y = CALLS[name](channels_last(x), *parameters)
        return consume(theirs.silu(y)), memory_of(y)

    loss, memory = recompute()(run)()
    assert memory.expired()
    assert_same(grad(loss, arguments), grad(run()[0], arguments))


@pytest.mark.parametrize("training", [True, False])
def test_running_statistics_move_once(training):
    model, x = convert(every_norm().train(training)), torch.randn(SHAPE).double()

    def train(model, context):
        for _ in range(2):
            with context():
                loss = consume(model(x)) + consume(model(x.cos()))
            loss.backward()
        return [parameter.grad for parameter in model.parameters()], model.state_dict()

    assert_same(train(copy.deepcopy(model), recompute), train(model, nullcontext))


def unseen(write):
    """A write that leaves the tensor's node as it was."""

    def apply(tensor):
        with torch.no_grad():
            write(tensor)
        return tensor

    return apply


def replace_data(tensor):
    tensor.data = tensor.data.sign()


WRITES = {
    "recorded": lambda y: y.mul_(2),
    "recorded, to a view": lambda y: (y[1].mul_(2), y)[1],
    "under no_grad": unseen(lambda y: y[1, 1, 1, 1].add_(1)),
    "to a detached alias": unseen(lambda y: y.detach()[1, 1, 1, 1].add_(1)),
    "through data": unseen(lambda y: y.data.mul_(2)),
    "of data": unseen(replace_data),
    "transposing": unseen(lambda y: y.as_strided_(SHAPE, (40, 1, 20, 4))),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("activation", [nn.Identity(), nn.ReLU(), nn.ReLU(True), nn.SiLU(True)])
def test_a_write_before_the_activation(write, activation):
    compare(lambda y: consume(activation(WRITES[write](y))))


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("activation", [nn.SiLU(), nn.SiLU(True)])
def test_a_write_after_the_activation(write, activation):
    compare(lambda y: consume(WRITES[write](activation(y))))


def test_a_view_whose_data_is_replaced():
    """As binarized networks do."""
    compare(lambda y: consume(WRITES["of data"](theirs.hardtanh(y).flatten(1))))


class Overwrites(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, dy):
        return ctx.saved_tensors[0].cos_().mul_(dy)


def test_a_backward_may_overwrite_what_it_saved():
    assert compare(lambda y: consume(y) + Overwrites.apply(y.clone()).sum())
    assert compare(lambda y: consume(y.sigmoid()) + Overwrites.apply(y).sum())


def test_a_write_to_an_output_that_nothing_saved_is_harmless():
    def after(y):
        z = y.relu()
        return consume(y.add_(1)) + consume(z)

    compare(after)


@pytest.mark.parametrize("changed", ["x", "weight", "mask", "y", "other"])
def test_a_write_to_a_saved_tensor_is_still_caught(changed):
    norm, x = fastnorm.torch.GroupNorm(2, 4), torch.randn(SHAPE, requires_grad=True)
    tensors = {"x": x, "weight": norm.weight, "mask": x > 0, "other": x * 2}
    with recompute():
        tensors["y"] = norm(x, tensors["mask"])
        loss = consume(tensors["y"]) + consume(tensors["other"])
    tensors[changed].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


USES = {
    "views": lambda y: consume(y.flatten(2).transpose(1, 2)) + consume(y[1:, ::2, 1]),
    "expanded": lambda y: consume(y[:1].expand(SHAPE)),
    "several consumers": lambda y: consume(y) + consume(y.relu()) + (y * theirs.gelu(y)).sum(),
    "a clone that is overwritten": lambda y: consume(y) + consume(y.clone().relu_()),
    "two activations": lambda y: consume(theirs.silu(y.relu()).tanh()),
    "another norm": lambda y: consume(fastnorm.torch.functional.mvn(y.relu(), axis=0).tanh()),
    "another layout": lambda y: consume(y.contiguous(memory_format=torch.channels_last)),
    "another type": lambda y: consume(y.double()) + consume(y.half()),
    "complex": lambda y: consume(y.to(torch.complex64)).real,
}


@pytest.mark.parametrize("use", USES)
def test_views_copies_and_several_consumers(use):
    assert compare(USES[use])


def test_autocast():
    linear = nn.Linear(5, 5)
    assert compare(lambda y: consume(linear(y)), around=lambda: torch.autocast("cpu"))


def twice(loss, leaves):
    return grad(loss, leaves[1], retain_graph=True), grad(loss, leaves)


def penalty(loss, leaves):
    return grad(grad(loss, leaves[0], create_graph=True)[0].square().sum(), leaves)


def batched(loss, leaves):
    return grad(loss, leaves, torch.arange(3.0), is_grads_batched=True)


def mapped(loss, leaves):
    return torch.vmap(lambda seed: grad(loss, leaves, seed))(torch.arange(3.0))


@pytest.mark.parametrize("differentiate", [twice, penalty, batched, mapped])
@pytest.mark.parametrize("context", [nullcontext, recompute])
def test_other_backward_passes_outside_or_inside(differentiate, context):
    def within(loss, leaves):
        with context():
            return differentiate(loss, leaves)

    assert compare(lambda y: consume(y) + consume(theirs.gelu(y)), within)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpointing_either_way_round(reentrant, inside):
    model, x = convert(every_norm()), torch.randn(SHAPE).double()

    def gradients(model, context):
        tail = recompute()(model[4:]) if inside and context is recompute else model[4:]
        with nullcontext() if inside else context():
            y = checkpoint(tail, model[:4](x), use_reentrant=reentrant)
        consume(y).backward()
        return [parameter.grad for parameter in model.parameters()], model.state_dict()

    assert_same(gradients(copy.deepcopy(model), recompute), gradients(model, nullcontext))


def test_other_hooks_go_on_getting_every_tensor():
    def lossy():
        return saved_tensors_hooks(lambda t: t.detach().half(), lambda t: t.float())

    compare(lambda y: consume(theirs.silu(y)), around=lossy)
    compare(lambda y: lossy_consume(theirs.silu(y), lossy))


def lossy_consume(z, lossy):
    with lossy():
        return consume(z)


def test_parameters_may_be_freed_until_the_norms_own_backward():
    """As FSDP does."""
    norm, linear = randomized(fastnorm.torch.LayerNorm(5)), nn.Linear(5, 5)
    x = torch.randn(SHAPE)
    expected = grad(linear(norm(x)).sum(), linear.weight)
    with recompute():
        loss = linear(norm(x)).sum()
    norm.weight.untyped_storage().resize_(0)
    assert_same(grad(loss, linear.weight), expected)


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_outlives_the_graph_or_its_backward(backward):
    x = torch.randn(SHAPE, requires_grad=True).clone()
    memory = memory_of(x)
    with recompute():
        loss = consume(fastnorm.torch.GroupNorm(2, 4)(x).relu()).exp()
    del x
    assert not memory.expired()
    if backward:
        loss.backward()
    else:
        del loss
    assert memory.expired()


def test_it_stands_aside_for_torch_func_and_the_compiler():
    norm, x = fastnorm.torch.GroupNorm(2, 4), torch.randn(SHAPE, requires_grad=True)

    def loss(x):
        with recompute():
            return consume(norm(x))

    expected = grad(loss(x), x)[0]
    assert_close(torch.func.grad(loss)(x), expected)
    assert_close(grad(torch.compile(loss, fullgraph=True, backend="aot_eager")(x), x)[0], expected)
