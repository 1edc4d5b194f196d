"""Every norm in torch's elementary operations, in float64 where the device has it.

This is the slow way. It serves what a kernel cannot: higher derivatives, forward mode,
`torch.func`, and options that torch's own norms lack on devices that fastnorm has no kernels for.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as nn_functional

from fastnorm import Stats, _checks
from fastnorm.torch._arguments import check_activation
from fastnorm.torch._executors.distributed import sum_over_ranks
from fastnorm.torch._spec import (
    Activation,
    Found,
    Gradients,
    Needs,
    Running,
    Spec,
    count_values,
    grouped,
    result_type,
    statistics_shape,
    sum_over,
)


def activate(z: Tensor, activation: Activation | None, negative_slope: float) -> Tensor:
    check_activation(activation)
    if activation is None:
        return z
    if activation == "relu":
        return nn_functional.relu(z)
    if activation == "leaky_relu":
        return nn_functional.leaky_relu(z, negative_slope)
    if activation == "silu":
        return nn_functional.silu(z)
    return nn_functional.gelu(z, approximate="tanh" if activation == "gelu_tanh" else "none")


def widened(values: Tensor) -> Tensor:
    return values.to(torch.float32 if values.device.type in ("mps", "xpu") else torch.float64)


def reciprocal_std(spec: Spec, var: Tensor) -> Tensor:
    """rstd, with no infinity in it or in its derivatives where the variance is 0."""
    if spec.eps_mode not in ("inside_sqrt", "outside_sqrt"):
        raise ValueError(f"eps_mode is {spec.eps_mode!r}, not 'inside_sqrt' or 'outside_sqrt'")
    if not spec.eps >= 0:
        raise ValueError(f"eps is {spec.eps}, but must be at least 0")
    if not spec.normalize_variance:
        return torch.ones_like(var)
    inside, outside = (spec.eps, 0.0) if spec.eps_mode == "inside_sqrt" else (0.0, spec.eps)
    square = var + inside
    spread = torch.where(square == 0, 0, torch.where(square == 0, 1, square).sqrt()) + outside
    return torch.where(spread == 0, 0, 1 / torch.where(spread == 0, 1, spread))


def given(spec: Spec, mean: Tensor | None, var: Tensor | None) -> Stats | None:
    """Frozen statistics, as `forward` takes them."""
    if mean is None or var is None:
        return None
    return Stats(widened(mean), reciprocal_std(spec, widened(var)), True)


def forward(
    spec: Spec,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    stats: Stats | None,
) -> tuple[Tensor, Found]:
    """If the norm is frozen, `stats` are used instead of x's own."""
    dtype = result_type(x)
    if mask is not None:
        _checks.mask(mask.dtype, mask.shape, x.shape)
        mask = mask.bool()
    shape, axes = grouped(spec, x)
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    valid = None if mask is None else mask.expand(x.shape).reshape(shape)
    count = sum_over_ranks(count_values(spec, x, mask), spec.process_group)

    def average(values: Tensor) -> Tensor:
        total = sum_over_ranks(sum_over(values, axes), spec.process_group)
        return total / count.reshape(kept).clamp_min(1)

    values = _masked(valid, widened(x).reshape(shape))
    if stats is not None and spec.frozen:
        mean, rstd = stats.mean.reshape(kept), stats.rstd.reshape(kept)
        values = _masked(valid, values - mean)
    else:
        mean = values.new_zeros(kept)
        # The second pass removes the first one's rounding, so that a constant leaves exactly 0.
        for _ in range(0 if spec.kind == "rms_norm" else 2):
            shift = average(values)
            mean, values = mean + shift, _masked(valid, values - shift)
        rstd = reciprocal_std(spec, average(values.square()))

    z = (values * rstd).reshape(x.shape)
    if weight is not None:
        z = z * aligned("weight", weight, spec, x)
    if bias is not None:
        z = z + aligned("bias", bias, spec, x)
    y = _masked(mask, activate(_masked(mask, z), spec.activation, spec.negative_slope)).to(dtype)
    statistics = statistics_shape(spec, x)
    return y, (mean.reshape(statistics), rstd.reshape(statistics), count)


def scale_and_shift(
    spec: Spec, x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running
) -> Tensor:
    """Frozen batch norm, in steps that the compiler can fuse, or fold into a convolution.

    With no sum to take, float32 meets the accuracy bounds, as long as the mean is subtracted first.
    """
    dtype = result_type(x)
    wide = torch.promote_types(torch.promote_types(dtype, running.mean.dtype), torch.float32)

    def spread(name: str, values: Tensor) -> Tensor:
        values = aligned(name, values, spec, x)
        if values.requires_grad and torch.is_grad_enabled():
            values = widened(values).expand(x.shape)  # Its gradient is then summed in float64.
        return values.to(wide)

    var = spread("running_var", running.var)
    rstd = (var + spec.eps).rsqrt() if spec.eps > 0 else reciprocal_std(spec, var)
    # The compiler stores a stack, where it would otherwise take the root again for each element.
    mean, rstd = torch.stack([spread("running_mean", running.mean), rstd])
    z = (x.to(wide) - mean) * rstd
    if weight is not None:
        z = z * spread("weight", weight)
    if bias is not None:
        z = z + spread("bias", bias)
    return activate(z, spec.activation, spec.negative_slope).to(dtype)


def backward(
    spec: Spec,
    dy: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    stats: Stats,
    needs: Needs,
) -> Gradients:
    """Gradients that can be differentiated in turn, if grad mode is on."""
    if x is None:  # The norm is linear.
        scale = stats.rstd if weight is None else stats.rstd * weight
        return dy * aligned("weight", scale, spec, dy), None, None
    with torch.enable_grad():
        x, weight, bias = inputs = aliases(x, weight, bias)
        y = forward(spec, x, weight, bias, mask, stats)[0]
    dx, dweight, dbias = pull_back([y], inputs, [dy.to(y.dtype)], needs)
    return dx, dweight, dbias


def aliases(*tensors: Tensor | None) -> list[Any]:
    """Derivatives by these are partial ones, even where one tensor was computed from another."""
    return [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]


def pull_back(
    outputs: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    incoming: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of the inputs that `needs` picks, with None for any that is absent."""
    pairs = [
        (output, grad)
        for output, grad in zip(outputs, incoming, strict=True)
        if output is not None and output.requires_grad and grad is not None
    ]
    if not pairs:
        return [None] * len(needs)
    roots, seeds = zip(*pairs, strict=True)
    wanted = list(itertools.compress(inputs, needs))
    create_graph = torch.is_grad_enabled()
    found = iter(
        torch.autograd.grad(roots, wanted, seeds, create_graph=create_graph, allow_unused=True)
    )
    return [next(found) if need else None for need in needs]


def _masked(mask: Tensor | None, values: Tensor) -> Tensor:
    return values if mask is None else torch.where(mask, values, 0)


def aligned(name: str, parameter: Tensor, spec: Spec, x: Tensor) -> Tensor:
    """A weight or bias, reshaped to broadcast against x."""
    if spec.kind in ("layer_norm", "rms_norm"):
        axes = grouped(spec, x)[1]
    else:
        axes = [0, 1] if parameter.dim() == 2 and spec.kind != "batch_norm" else [1]
    needed = [x.shape[axis] for axis in axes]
    if list(parameter.shape) != needed:
        raise ValueError(f"{name} has shape {list(parameter.shape)}, but needs {needed}")
    return parameter.reshape([size if axis in axes else 1 for axis, size in enumerate(x.shape)])
