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
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from fastnorm import Stats
from fastnorm.torch._context import is_first_order
from fastnorm.torch._executors import formula, kernels, operator
from fastnorm.torch._spec import Gradients, Needs, Spec, as_tensors, grouped, result_type, sum_over


def gradients(
    spec: Spec,
    dy: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    stats: Stats,
    needs: Needs,
) -> Gradients:
    stats = as_tensors(stats, dy)
    if x is None or mask is not None or spec.kind == "mvn" or spec.activation or spec.process_group:
        return formula.backward(spec, dy, x, weight, bias, mask, stats, needs)
    grads: Gradients = FastGradients.apply(dy, x, weight, bias, (spec, stats, needs))  # type: ignore[no-untyped-call]
    return grads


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
        return tuple(kernels.backward(spec, dy, x, weight, bias, None, stats, needs))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        dy, x, weight, bias = ctx.saved_tensors
        spec, stats, needs = ctx.state
        u, of_dweight, of_dbias = incoming
        only_dx = of_dweight is None and of_dbias is None
        if u is not None and only_dx and is_first_order(u):
            return *_through_dx(spec, stats, u, dy, x, weight), None, None

        with torch.enable_grad():
            dy, x, weight, bias = inputs = formula.aliases(dy, x, weight, bias)
            grads = formula.backward(spec, dy, x, weight, bias, None, stats, needs)
        return *formula.pull_back(grads, inputs, incoming, ctx.needs_input_grad[:4]), None


def _through_dx(
    spec: Spec, stats: Stats, u: Tensor, dy: Tensor, x: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """What reaches dy, x and the weight. Autograd rounds each to its own type."""
    dtype = torch.promote_types(result_type(x), torch.float32)
    u, dy, x = u.to(dtype), dy.to(dtype), x.to(dtype)

    def pass_back(values: Tensor) -> Any:
        return operator.gradients(spec, values, x, None, None, None, stats, (True, False, False))[0]

    back = to_dy = pass_back(u)
    g, to_weight = dy, None
    if weight is not None:
        scale = formula.aligned("weight", weight.to(dtype), spec, x)
        g, to_dy = dy * scale, back * scale
        to_weight = (back * dy).sum_to_size(scale.shape).reshape(weight.shape)
    if spec.frozen:
        return to_dy, None, to_weight

    h, dx = operator.execute(spec, x, None, None, None, None)[0], pass_back(g)
    shape, axes = grouped(spec, x)
    count = math.prod(shape[axis] for axis in axes)
    h, dx, g, u, back = (values.reshape(shape) for values in (h, dx, g, u, back))

    def factor(first: Tensor, second: Tensor) -> Tensor:
        total = sum_over(first * second, axes)
        result: Tensor = stats.rstd.reshape(total.shape) * total / -count
        return result.to(dtype)

    to_x = (h * factor(g, back)).addcmul_(back, factor(g, h)).addcmul_(dx, factor(u, h))
    return to_dy, to_x.reshape(x.shape), to_weight
