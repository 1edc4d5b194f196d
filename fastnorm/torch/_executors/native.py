"""torch's own operators: its norm where that has the options and derivatives, or else the formula.

This serves tracers, transforms, and devices and tensor classes that the kernels do not know.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional as nn_functional

from fastnorm.torch._context import is_recorded, is_transformed, needs_torch_operators
from fastnorm.torch._executors import formula
from fastnorm.torch._executors.running import check_running
from fastnorm.torch._internals import count_transforms, in_forward_mode
from fastnorm.torch._spec import Found, Running, Spec, grouped, in_torch_layout, result_type


def execute(
    spec: Spec,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    running: Running | None,
) -> tuple[Tensor, Found | None]:
    is_foreign = is_recorded(x) or needs_torch_operators(x, weight, bias)
    if has(spec, weight, bias, mask):
        if running is None and _serves_torch_func():
            return _recentred(spec, x, weight, bias), None
        counts = running is not None and isinstance(running.momentum, Tensor)
        if (is_foreign and not counts) or is_lax(spec, x, running):
            return _forward(spec, x, weight, bias, running), None
    x = x if is_transformed() else in_torch_layout(x)
    if running is None or not spec.frozen:
        return formula.forward(spec, x, weight, bias, mask, None)
    check_running(running, x)
    if mask is None:
        return formula.scale_and_shift(spec, x, weight, bias, running), None
    return formula.forward(spec, x, weight, bias, mask, formula.given(spec, *running[:2]))[0], None


def has(spec: Spec, weight: Tensor | None, bias: Tensor | None, mask: Tensor | None) -> bool:
    """Whether torch has an operator for this call."""
    if mask is not None or spec.kind == "mvn" or spec.process_group is not None:
        return False
    return spec.kind in ("layer_norm", "rms_norm") or all(
        p is None or p.dim() == 1 for p in (weight, bias)
    )


def is_lax(spec: Spec, x: Tensor, running: Running | None) -> bool:
    """Whether the call has an argument that the kernels refuse, but torch may accept."""
    momentum = 0.0 if running is None or isinstance(running.momentum, Tensor) else running.momentum
    return (
        spec.eps < 0 or momentum < 0 or momentum > 1 or (spec.kind == "batch_norm" and x.dim() < 2)
    )


def _forward(
    spec: Spec, x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running | None
) -> Tensor:
    if spec.kind == "group_norm":
        y = nn_functional.group_norm(x, spec.groups, weight, bias, spec.eps)
    elif spec.kind in ("batch_norm", "instance_norm"):
        mean, var, momentum = running or (None, None, 0.0)
        run: Any = (
            nn_functional.batch_norm if spec.kind == "batch_norm" else nn_functional.instance_norm
        )
        y = run(x, mean, var, weight, bias, not spec.frozen, float(momentum), spec.eps)
    elif spec.axis[-1] == -1:
        y = _over_last_axes(spec, x, weight, bias)
    else:
        (axis,) = spec.axis
        y = _over_last_axes(spec, x.transpose(axis, -1), weight, bias).transpose(axis, -1)
    return formula.activate(y, spec.activation, spec.negative_slope)


def _over_last_axes(spec: Spec, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = list(x.shape[-len(spec.axis) :])
    if spec.kind == "rms_norm":
        return nn_functional.rms_norm(x, shape, weight, spec.eps)
    return nn_functional.layer_norm(x, shape, weight, bias, spec.eps)


def _serves_torch_func() -> bool:
    """Whether `_recentred` suits the transforms around this call, if there are any.

    torch's norms take their saved statistics for constants beyond the second derivative, and in
    nested forward mode.
    """
    return not (is_compiling() or in_forward_mode()) and 0 < count_transforms() <= 2


def _recentred(spec: Spec, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """torch's operator, on data without the large mean that would cost it accuracy.

    A norm that subtracts the mean is blind to a shift, so its derivatives are too.
    """
    dtype = result_type(x)
    wide = dtype if dtype is torch.float64 else torch.float32
    x = x if x.dtype is wide else x.to(wide)
    weight = weight if weight is None or weight.dtype is wide else weight.to(wide)
    bias = bias if bias is None or bias.dtype is wide else bias.to(wide)
    if spec.kind == "layer_norm":
        x = x - x.detach().mean(spec.axis, keepdim=True)
    elif spec.kind != "rms_norm":
        shape, axes = grouped(spec, x)
        values = x.reshape(shape)
        x = (values - values.detach().mean(axes, keepdim=True)).reshape(x.shape)
    y = _forward(spec, x, weight, bias, None)
    return y if dtype is wide else y.to(dtype)
