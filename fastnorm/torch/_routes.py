"""Sends each call by the quickest route that is right for it.

kernels    ordinary tensors, and no gradient is wanted
eager      the same, inside an autograd node
operators  something intercepts operators: the compiler, a dispatch mode, a subclass
torch's    a tracer, the device or the tensor's class knows no others; or torch.func is active
formula    likewise, where torch's operators lack an option or a derivative
"""

from __future__ import annotations

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function
from torch.profiler import record_function

from fastnorm.torch import _compiled, _eager, _formula, _kernels, _native
from fastnorm.torch._arguments import boolean
from fastnorm.torch._context import (
    has_function_mode,
    is_recorded,
    is_transformed,
    is_unobserved,
    needs_torch_operators,
)
from fastnorm.torch._internals import in_profiler
from fastnorm.torch._running import Running, check_running, update_running
from fastnorm.torch._spec import Spec, count_values, in_torch_layout, result_type


def normalize(
    spec: Spec,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None = None,
    running: Running | None = None,
) -> Tensor:
    if mask is not None:
        mask = boolean(mask)
    if not is_unobserved(x, weight, bias):
        return _normalize_in_view(spec, x, weight, bias, mask, running)
    if not x.is_contiguous():
        x = in_torch_layout(x)
    y: Tensor
    try:
        if is_grad_enabled() and (
            x.requires_grad
            or (weight is not None and weight.requires_grad)
            or (bias is not None and bias.requires_grad)
        ):
            y = _eager.normalize(x, weight, bias, (spec, mask, running))
        elif in_profiler():
            with record_function(f"fastnorm::{_kernels.OPERATORS[spec.kind]}"):
                y = _kernels.forward(spec, x, weight, bias, mask, running, False)
        else:
            y = _kernels.forward(spec, x, weight, bias, mask, running, False)
    except ValueError:
        if not (_native.is_lax(spec, x, running) and _native.has(spec, weight, bias, mask)):
            raise
        y = _native.forward(spec, x, weight, bias, running)
    return y


def add_and_normalize(
    spec: Spec, x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    if not (is_unobserved(x, weight, bias) and type(residual) is Tensor):
        if residual.shape != x.shape:
            raise ValueError(
                f"residual has shape {list(residual.shape)}, but needs the input's, {list(x.shape)}"
            )
        total = x.to(result_type(x)) + residual.to(result_type(residual))
        total = total if total.is_nested else in_torch_layout(total)
        return normalize(spec, total, weight, bias).to(result_type(x)), total
    x = in_torch_layout(x)
    results: tuple[Tensor, Tensor]
    tensors = (x, residual, weight, bias)
    if is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        results = _eager.add_and_normalize(x, residual, weight, bias, spec)
    else:
        results = _kernels.define(spec, x, weight, bias, None).forward(residual=residual)
    return results


def _normalize_in_view(
    spec: Spec,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    running: Running | None,
) -> Tensor:
    """Normalize with operators that torch can see."""
    y: Tensor
    if has_function_mode(x) and not is_recorded(x):
        y = handle_torch_function(normalize, (x,), spec, x, weight, bias, mask, running)
        return y

    if running is None and _native.serves_torch_func(spec, weight, bias, mask):
        return _native.recentred(spec, x, weight, bias)
    foreign, transformed = needs_torch_operators(x, weight, bias), is_transformed()
    updates = running is not None and not spec.frozen
    if _native.has(spec, weight, bias, mask):
        counts = running is not None and isinstance(running.momentum, Tensor)
        if (foreign and not counts) or _native.is_lax(spec, x, running):
            return _native.forward(spec, x, weight, bias, running)
    if running is not None:
        check_running(running, x)
    x = x if transformed else in_torch_layout(x)
    given = running if spec.frozen else None
    if given is not None and mask is None and (transformed or is_dynamo_compiling()):
        return _formula.scale_and_shift(spec, x, weight, bias, given)

    # A tracer cannot follow the formula's collectives.
    if transformed or (foreign and not (spec.process_group and is_recorded(x))):
        statistics = None
        if given is not None:
            rstd = _formula.reciprocal_std(spec, _formula.widened(given.var))
            statistics = _formula.widened(given.mean), rstd
        y, mean, rstd, count = _formula.forward(spec, x, weight, bias, mask, statistics)
    elif is_dynamo_compiling() and not (spec.frozen or spec.process_group):
        results: list[Tensor] = _compiled.normalize(x, weight, bias, mask, updates, *spec)
        if not updates:
            return results[0]
        (y, mean, rstd), count = results, count_values(spec, x, mask)
    else:
        given_mean, given_var = (None, None) if given is None else (given.mean, given.var)
        y, mean, rstd, count = torch.ops.fastnorm.norm(
            x, weight, bias, mask, given_mean, given_var, *spec
        )
    if running is not None and updates:
        parts = (mean.detach(), rstd.detach(), count)
        mean, rstd, count = (part[None] if spec.kind == "batch" else part for part in parts)
        update_running(running, mean, rstd, count, spec.eps)
    return y
