"""A backward pass that can be differentiated, at the kernels' speed in the case that matters.

A gradient penalty sends a gradient u back through dx alone. With h the normalized input,
g = dy * weight, B the backward pass without a weight (so dx = B(g)) and E a statistic's average:

    to dy       B(u) * weight
    to weight   the sum of B(u) * dy
    to x        -rstd * (h * E[g * B(u)] + B(u) * E[g * h] + dx * E[u * h]), or 0 if frozen

Any other use of the gradients, and any higher derivative, goes through the formula.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from fastnorm import Stats
from fastnorm.torch import _formula, _kernels
from fastnorm.torch._context import is_plain_backward
from fastnorm.torch._spec import Gradients, Needs, Spec, grouped, result_type, sum_over


def covers(spec: Spec, mask: Tensor | None) -> bool:
    """True of every layer that `convert` makes, within one process."""
    return spec.kind != "mvn" and mask is None and not (spec.activation or spec.process_group)


class FastGradients(Function):
    @staticmethod
    def forward(
        ctx: Any,
        dy: Tensor,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        state: tuple[Spec, Stats, Needs],
    ) -> Any:
        spec, stats, needs = ctx.state = state
        ctx.save_for_backward(dy, x, weight, bias)
        ctx.set_materialize_grads(False)
        return tuple(_kernels.backward(spec, dy, x, weight, bias, None, stats, needs))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        dy, x, weight, bias = ctx.saved_tensors
        spec, stats, needs = ctx.state
        u, of_dweight, of_dbias = incoming
        only_dx = of_dweight is None and of_dbias is None
        if u is not None and only_dx and is_plain_backward(u, x) and not torch.is_grad_enabled():
            return *_through_dx(spec, stats, u, dy, x, weight), None, None

        with torch.enable_grad():
            dy, x, weight, bias = inputs = _formula.aliases(dy, x, weight, bias)
            given = (stats.mean, stats.rstd) if spec.frozen else None
            grads = _formula.backward(spec, dy, x, weight, bias, None, given, needs)
        return *_formula.pull_back(grads, inputs, incoming, ctx.needs_input_grad[:4]), None


gradients: Callable[..., Gradients] = FastGradients.apply


def _through_dx(
    spec: Spec, stats: Stats, u: Tensor, dy: Tensor, x: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """What reaches dy, x and the weight. Autograd rounds each to its own type."""
    dtype = torch.promote_types(result_type(x), torch.float32)
    u, dy, x = u.to(dtype), dy.to(dtype), x.to(dtype)
    bare = Stats(stats.mean, stats.rstd, spec.frozen)

    def pass_back(values: Tensor) -> Any:
        return _kernels.backward(spec, values, x, None, None, None, bare, (True, False, False))[0]

    back = to_dy = pass_back(u)
    g, to_weight = dy, None
    if weight is not None:
        scale = _formula.aligned("weight", weight.to(dtype), spec, x)
        g, to_dy = dy * scale, back * scale
        to_weight = (back * dy).sum_to_size(scale.shape).reshape(weight.shape)
    if spec.frozen:
        return to_dy, None, to_weight

    h, dx = _kernels.forward(spec, x, None, None, None, None, False), pass_back(g)
    shape, axes = grouped(spec, x)
    count = math.prod(shape[axis] for axis in axes)
    h, dx, g, u, back = (values.reshape(shape) for values in (h, dx, g, u, back))

    def factor(first: Tensor, second: Tensor) -> Tensor:
        total = sum_over(first * second, axes)
        result: Tensor = stats.rstd.reshape(total.shape) * total / -count
        return result.to(dtype)

    to_x = (h * factor(g, back)).addcmul_(back, factor(g, h)).addcmul_(dx, factor(u, h))
    return to_dy, to_x.reshape(x.shape), to_weight
