"""A `Spec` as one of torch's own norm operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional as nn_functional

from fastnorm.torch._formula import activate
from fastnorm.torch._internals import count_transforms, in_forward_mode
from fastnorm.torch._running import Running
from fastnorm.torch._spec import Spec, grouped, result_type


def has(spec: Spec, weight: Tensor | None, bias: Tensor | None, mask: Tensor | None) -> bool:
    """Whether torch has an operator for this call."""
    if mask is not None or spec.kind == "mvn" or spec.process_group is not None:
        return False
    return spec.kind in ("layer", "rms") or all(p is None or p.dim() == 1 for p in (weight, bias))


def is_lax(spec: Spec, x: Tensor, running: Running | None) -> bool:
    """Whether the call has an argument that the kernels refuse, but torch may accept."""
    momentum = 0.0 if running is None or isinstance(running.momentum, Tensor) else running.momentum
    return spec.eps < 0 or momentum < 0 or momentum > 1 or (spec.kind == "batch" and x.dim() < 2)


def forward(
    spec: Spec, x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running | None
) -> Tensor:
    if spec.kind == "group":
        y = nn_functional.group_norm(x, spec.groups, weight, bias, spec.eps)
    elif spec.kind in ("batch", "instance"):
        mean, var, momentum = running or (None, None, 0.0)
        run: Any = nn_functional.batch_norm if spec.kind == "batch" else nn_functional.instance_norm
        y = run(x, mean, var, weight, bias, not spec.frozen, float(momentum), spec.eps)
    elif spec.axis[-1] == -1:
        y = _over_last_axes(spec, x, weight, bias)
    else:
        (axis,) = spec.axis
        y = _over_last_axes(spec, x.transpose(axis, -1), weight, bias).transpose(axis, -1)
    return y if spec.activation is None else activate(y, spec.activation, spec.negative_slope)


def _over_last_axes(spec: Spec, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = list(x.shape[-len(spec.axis) :])
    if spec.kind == "rms":
        return nn_functional.rms_norm(x, shape, weight, spec.eps)
    return nn_functional.layer_norm(x, shape, weight, bias, spec.eps)


def serves_torch_func(
    spec: Spec, weight: Tensor | None, bias: Tensor | None, mask: Tensor | None
) -> bool:
    """Whether `recentred` suits the transforms around this call, if there are any.

    torch's norms take their saved statistics for constants beyond the second derivative, and in
    nested forward mode.
    """
    return (
        not (is_compiling() or in_forward_mode())
        and 0 < count_transforms() <= 2
        and has(spec, weight, bias, mask)
    )


def recentred(spec: Spec, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """torch's operator, on data without the large mean that would cost it accuracy.

    A norm that subtracts the mean is blind to a shift, so its derivatives are too.
    """
    dtype = result_type(x)
    wide = dtype if dtype is torch.float64 else torch.float32
    x = x if x.dtype is wide else x.to(wide)
    weight = weight if weight is None or weight.dtype is wide else weight.to(wide)
    bias = bias if bias is None or bias.dtype is wide else bias.to(wide)
    if spec.kind == "layer":
        x = x - x.detach().mean(spec.axis, keepdim=True)
    elif spec.kind != "rms":
        shape, axes = grouped(spec, x)
        values = x.reshape(shape)
        x = (values - values.detach().mean(axes, keepdim=True)).reshape(x.shape)
    y = forward(spec, x, weight, bias, None)
    return y if dtype is wide else y.to(dtype)
