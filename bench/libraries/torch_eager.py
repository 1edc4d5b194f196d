"""PyTorch eager, through `torch.nn.functional`.

PyTorch has no MVN, so every operator that can stand in for it is a form. Activations work in place
where PyTorch allows it. A masked norm is written out, with a multiplication for the mask (faster
than `where`, though it lets NaN through) and no update of the running statistics.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from bench.case import Case
from bench.inputs import INT8_STEPS, OUTPUT_RANGE, Inputs
from bench.libraries import Form

# Takes x, weight and bias.
Function = Callable[[Tensor, Tensor | None, Tensor | None], Tensor | tuple[Tensor, Tensor]]

ACTIVATIONS = {
    "relu": functional.relu_,
    "leaky_relu": functional.leaky_relu_,
    "silu": partial(functional.silu, inplace=True),
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def forms(inputs: Inputs) -> Iterator[Form]:
    if inputs.case.is_quantized:
        yield _quantized_form(inputs)
        return
    for name, function in functions(inputs).items():
        yield Form(name, partial(function, inputs.x, inputs.weight, inputs.bias))


def forward_backward_forms(inputs: Inputs) -> Iterator[Form]:
    """Forward, then `autograd.grad`, which unlike `backward` adds nothing to `.grad`."""
    arguments = [
        None if tensor is None else tensor.detach().requires_grad_()
        for tensor in (inputs.x, inputs.weight, inputs.bias)
    ]
    leaves = [tensor for tensor in arguments if tensor is not None]
    dy = (inputs.dy, inputs.dy) if inputs.case.residual else inputs.dy

    def step(function: Function) -> object:
        return torch.autograd.grad(function(*arguments), leaves, dy)

    for name, function in functions(inputs).items():
        yield Form(name, partial(step, function))


def functions(inputs: Inputs) -> dict[str, Function]:
    """The whole computation of the case, in each way worth trying."""
    return {name: with_steps(norm, inputs) for name, norm in _norms(inputs).items()}


def with_steps(norm: Function, inputs: Inputs) -> Function:
    """Add what the case does before or after its norm."""
    case, residual = inputs.case, inputs.residual

    def add_and_norm(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        total = x + residual
        return norm(total, weight, bias), total

    if case.residual:
        return add_and_norm
    if case.activation:
        activation = ACTIVATIONS[case.activation]
        return lambda x, w, b: activation(norm(x, w, b))
    if case.is_integer:
        return lambda x, w, b: norm(x.float(), w, b)
    return norm


def scale_and_shift(case: Case, h: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is None:
        return h
    return torch.addcmul(bias.view(case.parameter_shape), h, weight.view(case.parameter_shape))


def _norms(inputs: Inputs) -> dict[str, Function]:
    case = inputs.case
    if case.masked:
        return {"written out": partial(_masked_norm, case, inputs.mask.to(inputs.dtype))}
    if case.per_sample:
        return _per_sample_norms(case)
    eps, row, groups, plane = case.eps, (case.features,), case.groups, case.shape[2:]
    mean, var, training = inputs.running_mean, inputs.running_var, case.op == "batch"

    def instance_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return functional.instance_norm(x, weight=weight, bias=bias, eps=eps)

    match case.op:
        case "layer":
            return {"layer_norm": lambda x, w, b: functional.layer_norm(x, row, w, b, eps)}
        case "rms":
            return {"rms_norm": lambda x, w, b: functional.rms_norm(x, row, w, eps)}
        case "group":
            return {"group_norm": lambda x, w, b: functional.group_norm(x, groups, w, b, eps)}
        case "instance":
            return {"instance_norm": instance_norm}
        case "mvn":
            return {
                "instance_norm": instance_norm,
                "group_norm": lambda x, w, b: functional.group_norm(x, row[0], eps=eps),
                "layer_norm": lambda x, w, b: functional.layer_norm(x, plane, eps=eps),
            }
    return {"batch_norm": lambda x, w, b: functional.batch_norm(x, mean, var, w, b, training)}


def _quantized_form(inputs: Inputs) -> Form:
    """Its kernel is channels-last, so its time on channels-first input includes a conversion."""
    warnings.filterwarnings("ignore", "torch.quantize_per_tensor")  # Its deprecation notice.
    x = torch._make_per_tensor_quantized_tensor(inputs.x, inputs.step, 0)
    vectors = (inputs.weight, inputs.bias, inputs.running_mean, inputs.running_var)
    scalars = (inputs.case.eps, OUTPUT_RANGE / INT8_STEPS, 0 if inputs.dtype.is_signed else 128)
    call = partial(torch.ops.quantized.batch_norm2d.default, x, *vectors, *scalars)
    return Form("quantized batch_norm2d", call)


def _per_sample_norms(case: Case) -> dict[str, Function]:
    samples, channels, *plane = case.shape
    groups = case.groups if case.op == "group" else channels

    def norm_then_affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return scale_and_shift(case, functional.group_norm(x, groups), weight, bias)

    def as_one_sample(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        one = x.reshape(1, samples * channels, *plane)
        y = functional.group_norm(one, samples * groups, weight.flatten(), bias.flatten())
        return y.view(case.shape)

    return {"group_norm, addcmul": norm_then_affine, "group_norm as one sample": as_one_sample}


def _masked_norm(
    case: Case, mask: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    axes, valid, channels_per_group = case.axes, mask, 1
    if case.op == "group":
        x, valid = x.unflatten(1, (case.groups, -1)), mask.unsqueeze(1)
        axes, channels_per_group = tuple(range(2, x.ndim)), x.shape[2]
    count = valid.sum(axes, keepdim=True) * channels_per_group
    centred = (x - (x * valid).sum(axes, keepdim=True) / count) * valid
    h = centred * torch.rsqrt(centred.square().sum(axes, keepdim=True) / count + case.eps)
    if weight is None:
        return h
    return scale_and_shift(case, h.reshape(case.shape), weight, bias) * mask
