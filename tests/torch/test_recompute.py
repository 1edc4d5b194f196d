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
from fastnorm.torch import convert, recompute, revert
from fastnorm.torch._recompute import checksums
from fastnorm.torch._recompute.recipes import Saved
from tests.torch.cases import CALLS, SHAPE, channels_last, every_norm, randomized
from tests.torch.libraries import EitherLayout, Llama, SteadyBatchNormAct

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
    """For fastnorm's group norm, and torch's, and torch's instance norm, whose result is a view."""
    norms = fastnorm.torch.GroupNorm(2, 4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)
    freed = [compare_one(randomized(norm), after, differentiate, around) for norm in norms]
    return all(freed)


def compare_one(norm, after, differentiate=grad, around=nullcontext):
    """Check the gradients of `after(norm(x))`, and return whether the norm's output was freed."""
    x, results = torch.randn(SHAPE, requires_grad=True), []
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
    assert memories == [False, True] * 3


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


TORCHS = {
    "batch": lambda x, w, b: theirs.batch_norm(x, None, None, w, b, True),
    "frozen": lambda x, w, b: theirs.batch_norm(x, b.detach(), w.detach().exp(), w, b),
    "instance": lambda x, w, b: theirs.instance_norm(x, weight=w, bias=b),
    "group": lambda x, w, b: torch.group_norm(x, 2, w, b),
    "layer": lambda x, w, b: theirs.layer_norm(x, [4], w, b),
    "rms": lambda x, w, b: theirs.rms_norm(x, [4], w + b),
}


@pytest.mark.parametrize("name", TORCHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_torchs_functions_keep_only_their_input(name, dtype, layout, place):
    shapes = (3, 4, 9, 4), (4,), (4,)
    leaves = [torch.randn(shape).to(place, dtype).requires_grad_() for shape in shapes]

    def run():
        return consume(TORCHS[name](layout(leaves[0]), *leaves[1:]).relu_())

    loss = recompute()(run)()
    kept = {
        saved.tensor.untyped_storage()
        for saved in gc.get_objects()
        if type(saved) is Saved and saved.tensor.numel() == leaves[0].numel()
    }
    assert len(kept) == 1
    assert_same(grad(loss, leaves), grad(run(), leaves))


@pytest.mark.parametrize("shape", [(1, 4, 3, 6), (2, 4, 1, 6), (2, 1, 3, 6)])
@pytest.mark.parametrize(
    "strides", [(72, 1, 24, 4), (4, 1, 24, 4), (144, 1, 48, 8), (0, 1, 24, 4), (72, 1, 0, 4)]
)
def test_a_norm_that_is_repeated_from_a_copy_keeps_its_layout(shape, strides):
    leaf = torch.randn(300, dtype=torch.bfloat16, requires_grad=True)

    def run():
        return grad(consume(theirs.rms_norm(leaf.as_strided(shape, strides), [6])), leaf)

    assert_same(recompute()(run)(), run())


@pytest.mark.parametrize("norm", [nn.InstanceNorm2d(4), nn.RMSNorm(5, dtype=torch.bfloat16)])
def test_an_input_that_torch_does_not_keep_may_still_be_overwritten(norm):
    leaf = torch.randn(SHAPE, dtype=torch.bfloat16, requires_grad=True)

    def run():
        x = channels_last(leaf)
        x += norm(x).sin()
        return grad(consume(x), leaf)

    assert_same(recompute()(run)(), run())


@pytest.mark.parametrize("cls", [Llama, EitherLayout, SteadyBatchNormAct])
def test_a_librarys_class_once_it_is_converted(cls):
    layer, x = convert(randomized(cls(4))), torch.randn(3, 4, 2, 4, requires_grad=True)
    with recompute():
        loss, memory = consume(y := layer(x)), memory_of(y)
    del y
    assert memory.expired()
    assert_same(grad(loss, x), grad(consume(layer(x)), x))


def test_tensors_that_have_no_checksum_are_kept():
    norm, x = nn.LayerNorm(5), torch.randn(3, 5, requires_grad=True)

    def run():
        nested = torch.nested.as_nested_tensor([x[:1], x[1:]], layout=torch.jagged)
        sparse = torch.eye(3).to_sparse().requires_grad_()
        assert nn.LayerNorm(5, device="meta")(x.to("meta")).relu().is_meta
        empty = nn.BatchNorm1d(5)(x[:0]).relu()
        return grad(sum(map(consume, [norm(nested).values(), sparse.mm(norm(x)), empty])), x)

    assert_same(recompute()(run)(), run())


def test_a_tensor_subclass():
    class Tagged(torch.Tensor):
        pass

    for norm in (nn.GroupNorm(2, 4), convert(nn.GroupNorm(2, 4))):
        model = nn.Sequential(norm, nn.ReLU(True))
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].as_subclass(Tagged))
        assert compare_one(model, consume)


@pytest.mark.parametrize("swap", [convert, revert])
@pytest.mark.parametrize("training", [True, False])
def test_running_statistics_move_once(training, swap):
    model, x = swap(every_norm().train(training)), torch.randn(SHAPE).double()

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
    "to one value, through data": unseen(lambda y: y.data[1, 2, 1, 3].add_(1e-3)),
    "a clamp, through data": unseen(lambda y: y.data.clamp_(-2.5, 2.5)),
    "a swap, through NumPy": unseen(lambda y: y.detach().numpy()[1, 1].sort()),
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


@pytest.mark.parametrize("cls", [nn.LayerNorm, fastnorm.torch.LayerNorm])
@pytest.mark.parametrize("changed", ["x", "weight", "cast"])
def test_an_unseen_write_to_what_the_output_came_from(cls, changed):
    linear, start = nn.Linear(5, 5).double(), torch.randn(SHAPE)

    def run():
        norm, x = cls(5), start.clone()
        tensors = {"x": x, "weight": norm.weight, "cast": norm(x).double()}
        tensors[changed].data[..., 2] = 7
        return grad(linear(tensors["cast"]).sum(), linear.weight)

    assert_same(recompute()(run)(), run())


@pytest.mark.parametrize("measure", [checksums.checksum, checksums.by_operators])
@pytest.mark.parametrize("size", [5, 64, 300_001])
def test_a_checksum_sees_any_value_sign_or_order(measure, size):
    x = torch.randn(size)
    changed = [x.clone() for _ in range(4)]
    changed[0][0], changed[1][-1] = x[0].nextafter(x[0] + 1), x[-1].nextafter(x[-1] + 1)
    changed[2][1::2].neg_()
    changed[3][:4] = x[[2, 3, 0, 1]]
    assert measure(x.clone().untyped_storage()) == measure(x.untyped_storage())
    assert len({measure(each.untyped_storage()) for each in (x, -x, *changed)}) == 6


def test_a_loop_over_slices_does_not_read_the_whole_each_time(monkeypatch):
    calls = []
    monkeypatch.setattr("fastnorm.torch._recompute.recipes.checksum", calls.append)
    with recompute():
        y = nn.LayerNorm(5)(torch.randn(100, 5))
        sum(consume(row.tanh()) + consume(row) for row in y)
    assert len(calls) == 2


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


@pytest.mark.parametrize("cls", [nn.GroupNorm, fastnorm.torch.GroupNorm])
@pytest.mark.parametrize("backward", [False, True])
def test_nothing_outlives_the_graph_or_its_backward(backward, cls):
    x = torch.randn(SHAPE, requires_grad=True).clone()
    memory = memory_of(x)
    with recompute():
        loss = consume(cls(2, 4)(x).relu()).exp()
    del x
    assert not memory.expired()
    if backward:
        loss.backward()
    else:
        del loss
    assert memory.expired()


@pytest.mark.parametrize("norm", [nn.GroupNorm(2, 4), convert(nn.GroupNorm(2, 4))])
def test_it_stands_aside_for_torch_func_and_the_compiler(norm):
    x = torch.randn(SHAPE, requires_grad=True)

    def loss(x):
        with recompute():
            return consume(norm(x))

    expected = grad(loss(x), x)[0]
    assert_close(torch.func.grad(loss)(x), expected)
    assert_close(grad(torch.compile(loss, fullgraph=True, backend="aot_eager")(x), x)[0], expected)
    compiled = torch.compile(nn.Sequential(norm, nn.Tanh()), fullgraph=True, backend="aot_eager")
    assert_close(grad(recompute()(compiled)(x).sum(), x), grad(norm(x).tanh().sum(), x))
