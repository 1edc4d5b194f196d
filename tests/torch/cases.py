"""The calls and layers that the tests of fastnorm.torch share."""

import copy
from dataclasses import dataclass, field
from functools import partial

import ml_dtypes
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastnorm.torch import convert, functional
from tests.support import reference

SHAPE = (3, 4, 2, 5)
RUNNING_MEAN = torch.linspace(-1, 1, 4, dtype=torch.float64)
RUNNING_VAR = RUNNING_MEAN.exp()


def to_numpy(tensor):
    if not isinstance(tensor, torch.Tensor):
        return tensor
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def padding_mask(x):
    """Sample i lacks the last i + 1 positions of each line."""
    lengths = x.shape[-1] - 1 - torch.arange(x.shape[0], device=x.device)
    return torch.arange(x.shape[-1], device=x.device) < lengths.view(-1, *[1] * (x.dim() - 1))


@dataclass(frozen=True)
class Call:
    """A function of (x, *parameters), on input of SHAPE, beside its exact counterpart."""

    kind: str
    parameter_shapes: tuple = ((4,), (4,))
    options: dict = field(default_factory=dict)
    masked: bool = False

    def arguments(self, dtype=torch.float64, place="cpu"):
        shapes = (SHAPE, *self.parameter_shapes)
        return [torch.randn(shape).to(place, dtype).requires_grad_() for shape in shapes]

    def keywords(self, x):
        return {**self.options, "mask": padding_mask(x)} if self.masked else self.options

    def __call__(self, x, *parameters):
        options = self.keywords(x)
        if self.kind == "batch":
            return functional.batch_norm(x, None, None, *parameters, training=True, **options)
        if self.kind == "frozen":
            mean, var = RUNNING_MEAN.to(x.device), RUNNING_VAR.to(x.device)
            return functional.batch_norm(x, mean, var, *parameters, **options)
        if self.kind == "instance":
            return functional.instance_norm(x, None, None, *parameters, **options)
        if self.kind == "group":
            return functional.group_norm(x, 2, *parameters, **options)
        if self.kind == "layer":
            return functional.layer_norm(x, x.shape[2:], *parameters, **options)
        if self.kind == "rms":
            return functional.rms_norm(x, x.shape[2:], *parameters, eps=1e-5, **options)
        return functional.mvn(x, **options)

    def exact(self, x, *parameters):
        options = {name: to_numpy(value) for name, value in self.keywords(x).items()}
        running = {"running_mean": RUNNING_MEAN.numpy(), "running_var": RUNNING_VAR.numpy()}
        norm = {
            "batch": reference.batch_norm,
            "frozen": partial(reference.batch_norm, **running),
            "instance": reference.instance_norm,
            "group": lambda x, *rest, **named: reference.group_norm(x, 2, *rest, **named),
            "layer": partial(reference.layer_norm, axis=(2, 3)),
            "rms": partial(reference.layer_norm, axis=(2, 3), centred=False),
            "mvn": reference.mvn,
        }[self.kind]
        return norm(*map(to_numpy, (x, *parameters)), **options)

    def check(self, run, arguments):
        """Hold `run`'s output and gradients to the library's accuracy bounds."""
        exact, y = self.exact(*arguments), run(*arguments)
        assert y.dtype == arguments[0].dtype
        exact.y.check(to_numpy(y))
        dy = torch.randn(y.shape).to(y)
        grads = [*torch.autograd.grad(y, arguments, dy), None, None][:3]
        exact.backward(to_numpy(dy)).check(map(to_numpy, grads))


PLANES = ((2, 5), (2, 5))
PLAIN_CALLS = {
    "batch": Call("batch"),
    "frozen": Call("frozen"),
    "instance": Call("instance"),
    "group": Call("group"),
    "layer": Call("layer", PLANES),
    "rms": Call("rms", PLANES[:1]),
    "mvn": Call("mvn", (), {"axis": (2, 3)}),
}
CALLS = PLAIN_CALLS | {
    "batch-mask-relu": Call("batch", options={"activation": "relu"}, masked=True),
    "frozen-mask-gelu": Call("frozen", options={"activation": "gelu"}, masked=True),
    "instance-bare": Call("instance", ()),
    "instance-mask-leaky": Call(
        "instance", options={"activation": "leaky_relu", "negative_slope": 0.2}, masked=True
    ),
    "group-mask-silu": Call("group", options={"activation": "silu"}, masked=True),
    "group-per-sample": Call("group", ((3, 4), (3, 4))),
    "layer-gelu-tanh": Call("layer", PLANES, {"activation": "gelu_tanh"}),
    "layer-mask": Call("layer", PLANES, masked=True),
    "rms-silu": Call("rms", PLANES[:1], {"activation": "silu"}),
    "rms-mask": Call("rms", PLANES[:1], masked=True),
    "mvn-mask-outside": Call(
        "mvn", (), {"axis": (0, -1), "eps": 0.1, "eps_mode": "outside_sqrt"}, masked=True
    ),
    "mvn-mean-only": Call("mvn", (), {"axis": None, "normalize_variance": False}),
}


def randomized(model):
    """Parameters and running statistics that a wrong formula cannot pass with."""
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5)
    return model


def every_norm():
    """A float64 model for (N, 4, H, 5) input. Each norm's work survives the next one."""
    norms = [
        nn.BatchNorm2d(4),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.BatchNorm2d(4, momentum=None),
        nn.GroupNorm(2, 4),
        nn.LayerNorm(5),
        nn.RMSNorm(5),
    ]
    layers = [layer for norm in norms for layer in (randomized(norm), nn.Tanh())]
    return nn.Sequential(nn.Conv2d(4, 4, 1), *layers).double()


def converted_twin(model):
    return convert(copy.deepcopy(model))


def require(library):
    if library.startswith("monai") and not hasattr(torch.jit, "interface"):
        pytest.skip("MONAI needs TorchScript, which this release of torch lacks")
    return pytest.importorskip(library)


def runs_on_fastnorm(model, x):
    y = model(x.detach().requires_grad_())
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each is not None and each not in nodes]
    return any(node.name() == "FastNormBackward" for node in nodes)


def outcome(model, x, run=None):
    """The output, every gradient and the state after one pass of `run`, by default the model."""
    x = x.detach().requires_grad_()
    y = (model if run is None else run)(x)
    dy = torch.arange(y.numel()).cos().view(y.shape).to(y)
    grads = torch.autograd.grad(y, [x, *model.parameters()], dy)
    return {"y": y, "grads": grads, "state": dict(model.state_dict())}


def assert_agree(actual, expected):
    """Equal but for float64's rounding."""
    assert_close(actual, expected, rtol=1e-10, atol=1e-10)
