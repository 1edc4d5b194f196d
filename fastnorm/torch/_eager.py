"""Autograd nodes that call the kernels with no dispatcher in between."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from fastnorm import Moments, Stats
from fastnorm.torch import _kernels, _operators, _second_order
from fastnorm.torch._context import is_plain_backward
from fastnorm.torch._recompute import Kept, is_recomputing, remember
from fastnorm.torch._running import Running
from fastnorm.torch._spec import Gradients, Needs, Spec, in_torch_layout, is_linear


def _gradients(
    spec: Spec,
    dy: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    stats: Stats,
    needs: Needs,
) -> Gradients:
    is_plain = is_plain_backward(dy, x)
    if is_plain and not is_grad_enabled():
        x = in_torch_layout(dy) if x is None else x  # Its values then have no effect.
        return _kernels.backward(spec, dy, x, weight, bias, mask, stats, needs)
    stats = _kernels.as_tensors(stats, dy)
    if is_plain and x is not None and _second_order.covers(spec, mask):
        return _second_order.gradients(dy, x, weight, bias, (spec, stats, needs))
    return _operators.gradients(spec, dy, x, weight, bias, mask, stats.mean, stats.rstd, needs)


def _again(
    spec: Spec,
    inputs: list[Kept],
    weight: Tensor | None,
    bias: Tensor | None,
    given: Running | None,
    moments: Moments | None,
) -> Tensor:
    """A norm's output once more, with no collective and no update of running statistics."""
    x, *masks = (kept.get() for kept in inputs)
    mask = masks[0] if masks else None
    y: Tensor = _kernels.forward(spec, x, weight, bias, mask, given, False, moments)
    return y


class FastNorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        rest: tuple[Spec, Tensor | None, Running | None],
    ) -> Any:
        spec, mask, running = rest
        moments = None if spec.process_group is None else _kernels.shared_moments(spec, x, mask)
        y, stats = _kernels.forward(spec, x, weight, bias, mask, running, True, moments)
        ctx.state = spec, stats
        if spec.frozen and is_linear(spec, weight, bias, mask):
            ctx.save_for_backward(None, weight, bias, mask)
            return y
        ctx.save_for_backward(x, weight, bias, mask)
        if is_recomputing():
            # Before backward, FSDP may free the parameters, and another call move the statistics.
            weight, bias = (None if p is None else p.clone() for p in (weight, bias))
            given = None
            if running is not None and spec.frozen:
                given = Running(running.mean.clone(), running.var.clone(), 0.0)
            inputs = [Kept(tensor) for tensor in (x, mask) if tensor is not None]
            make = partial(_again, spec, inputs, weight, bias, given, moments)
            ctx.recipe = remember(y, ctx, make, inputs)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mask = ctx.saved_tensors
        spec, stats = ctx.state
        ctx.recipe = None
        needs = ctx.needs_input_grad[:3]
        return *_gradients(spec, dy, x, weight, bias, mask, stats, needs), None


class FastAddNorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        spec: Spec,
    ) -> tuple[Tensor, Tensor]:
        norm = _kernels.define(spec, x, weight, bias, None)
        y, total, stats = norm.forward(residual=residual, return_stats=True, private=True)
        ctx.save_for_backward(total, weight, bias, None)
        ctx.set_materialize_grads(False)
        ctx.state = spec, stats
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return dtotal, dtotal, None, None, None
        total, weight, bias, _ = ctx.saved_tensors
        spec, stats = ctx.state
        of_x, of_residual, of_weight, of_bias, _ = ctx.needs_input_grad
        needs = (of_x or of_residual, of_weight, of_bias)
        incoming = [dy] if dtotal is None else [dy, dtotal]
        if not is_grad_enabled() and all(is_plain_backward(d, total) for d in incoming):
            norm = _kernels.define(spec, total, weight, bias, None)
            dx, dweight, dbias = norm.backward(dy, stats, needs=needs, dtotal=dtotal)
        else:
            dx, dweight, dbias = _gradients(spec, dy, total, weight, bias, None, stats, needs)
            if dx is not None and dtotal is not None:
                dx = dx + dtotal
        return dx, dx, dweight, dbias, None


# Function.apply wraps these in Python that only matters under torch.func, which never gets here.
normalize: Callable[..., Tensor] = super(Function, FastNorm).apply
add_and_normalize: Callable[..., tuple[Tensor, Tensor]] = super(Function, FastAddNorm).apply
