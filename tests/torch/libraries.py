"""Norm classes in the forms that model libraries give them, and others that only look alike."""

import torch
from torch import nn
from torch.nn import functional


def unit_rms(x, eps: float):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


class Llama(nn.Module):
    """Rounds to the input's type, and then scales."""

    def __init__(self, width):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.ones(width)), 1e-6

    def forward(self, hidden):
        return self.weight * unit_rms(hidden.float(), self.variance_epsilon).to(hidden.dtype)


class T5(Llama):
    """Gives the weight's type."""

    def forward(self, x):
        return self.weight * unit_rms(x.float(), self.variance_epsilon).to(self.weight.dtype)


class Gemma(Llama):
    def forward(self, x):
        return (unit_rms(x.float(), self.variance_epsilon) * (1 + self.weight.float())).type_as(x)


class BareNorm(nn.Module):
    def __init__(self, width):
        super().__init__()

    def forward(self, x):
        return unit_rms(x, 1e-4)


class ChannelNorm(nn.Module):
    """With its own names and shapes for the parameters."""

    def __init__(self, width):
        super().__init__()
        self.beta = nn.Parameter(torch.zeros(width, 1, 1))
        self.gamma = nn.Parameter(torch.ones(width, 1, 1))

    def forward(self, x):
        var, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
        return (x - mean) / torch.sqrt(var + 1e-5) * self.gamma + self.beta


class EitherLayout(nn.LayerNorm):
    channels_first = True

    def forward(self, x):
        if not self.channels_first:
            return super().forward(x)
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class WideGroupNorm(nn.GroupNorm):
    def __init__(self, width):
        super().__init__(2, width)

    def forward(self, x):
        parameters = self.weight.float(), self.bias.float()
        return functional.group_norm(x.float(), 2, *parameters, self.eps).to(x.dtype)


class BatchNormAct(nn.BatchNorm2d):
    def __init__(self, width):
        super().__init__(width, momentum=None)
        self.drop, self.act = nn.Identity(), nn.SiLU(inplace=True)

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


class SteadyBatchNormAct(BatchNormAct):
    def __init__(self, width):
        super().__init__(width)
        self.momentum = 0.1


class FrozenBatchNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(width))

    def forward(self, x):
        scale = self.weight / (self.running_var + 1e-5).sqrt()
        return x * scale[:, None, None] + (self.bias - self.running_mean * scale)[:, None, None]


KNOWN = [
    Llama,
    T5,
    Gemma,
    BareNorm,
    ChannelNorm,
    EitherLayout,
    WideGroupNorm,
    BatchNormAct,
    SteadyBatchNormAct,
    FrozenBatchNorm,
]


def _mean_square(x):
    return x.square().mean(-1, keepdim=True)


def _counts_calls(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return Llama.forward(self, x)


def _counts_in_a_dict(self, x):
    self.calls.update(count=1)
    return Llama.forward(self, x)


def _falls_back(self, x):
    try:
        return Llama.forward(self, x)
    except RuntimeError:
        return x


def _unless(is_exception):
    return lambda self, x: x if is_exception(self, x) else Llama.forward(self, x)


IS_SWITCHED_OFF = False

# The forward of a class that is otherwise `Llama`.
LOOK_ALIKES = {
    "eps outside the root": lambda self, x: self.weight * x / (_mean_square(x).sqrt() + 1e-6),
    "clamped far away": lambda self, x: Llama.forward(self, x.clamp(-1e9, 1e9)),
    "branches on data": lambda self, x: x if x.sum().item() > 1e9 else Llama.forward(self, x),
    "stops a gradient": lambda self, x: self.weight * x * (_mean_square(x).data + 1e-6).rsqrt(),
    "ignores its weight": lambda self, x: unit_rms(x, 1e-6),
    "differs in evaluation": lambda self, x: Llama.forward(self, x) * (1 if self.training else 2),
    "drops out": lambda self, x: functional.dropout(Llama.forward(self, x), 1e-9),
    "a little larger": lambda self, x: Llama.forward(self, x) * 1.001,
    "takes a gate": lambda self, x, gate=None: Llama.forward(self, x),
    "gives a pair": lambda self, x: (Llama.forward(self, x), x),
    "counts its calls": _counts_calls,
    "counts in a dict": _counts_in_a_dict,
    "falls back": _falls_back,
    "may communicate": _unless(lambda self, x: torch.distributed.is_initialized()),
    "branches on a size": _unless(lambda self, x: x.shape[1] == 77),
    "branches on a length": _unless(lambda self, x: len(x) > 10_000),
    "branches on a derived size": _unless(lambda self, x: (x * 1).numel() > 1 << 30),
    "branches on grad mode": _unless(lambda self, x: not torch.is_grad_enabled()),
    "branches on a gradient": _unless(lambda self, x: not x.requires_grad),
    "branches on autocast": _unless(lambda self, x: torch.is_autocast_enabled("cpu")),
    "branches on a global": _unless(lambda self, x: IS_SWITCHED_OFF),
    "branches on a child's class": _unless(lambda self, x: isinstance(self.act, nn.ReLU)),
    "reads a config": lambda self, x: self.weight * unit_rms(x, self.config.eps),
    "reads a list": lambda self, x: Llama.forward(self, x) * self.scales[0],
    "takes a slice": lambda self, x: Llama.forward(self, x[:1000]),
    "rounds far away": lambda self, x: Llama.forward(self, x + (x / 1e12).int()),
    "has a small higher term": lambda self, x: Llama.forward(self, x + 1e-9 * x**3),
}
