"""The kernels as operators, for the compiler and dispatch modes.

`fastnorm::norm` expands into `fastnorm::forward` and `fastnorm::backward`. Those have no derivative
of their own, so a compiled graph does not pass through the Python that would look for one. An
operator that writes cannot be differentiated, so running statistics are left to the caller.
"""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fastnorm import Stats
from fastnorm.torch._context import is_first_order, is_transformed
from fastnorm.torch._executors import formula, kernels
from fastnorm.torch._internals import outside_torch_function
from fastnorm.torch._spec import (
    Found,
    Gradients,
    Needs,
    Running,
    Spec,
    as_tensors,
    count_values,
    in_torch_layout,
    is_linear,
    result_type,
    statistics_shape,
)

_TENSORS = "Tensor x, Tensor? weight, Tensor? bias, Tensor? mask"
_GIVEN = "Tensor? given_mean, Tensor? given_var"
# Stored programs name this one, so it is fixed. An output that is absent is an empty tensor.
_NORM = (
    f"norm({_TENSORS}, {_GIVEN}, str kind, float eps, str? activation, float negative_slope, "
    "int[] axis, int groups, bool frozen, str? process_group, bool normalize_variance, "
    "str eps_mode) -> (Tensor y, Tensor mean, Tensor rstd, Tensor count)"
)
# These take the spec as one text, since each argument costs the dispatcher a conversion.
_FORWARD = f"forward(str spec, {_TENSORS}, {_GIVEN}, bool measures) -> Tensor[]"
_BACKWARD = (
    f"backward(str spec, Tensor dy, {_TENSORS}, Tensor? mean, Tensor rstd, bool[3] needs)"
    " -> Tensor[]"
)


def execute(
    spec: Spec,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    running: Running | None,
) -> tuple[Tensor, Found | None]:
    given = running[:2] if running is not None and spec.frozen else (None, None)
    y, mean, rstd, count = torch.ops.fastnorm.norm(
        in_torch_layout(x), weight, bias, mask, *given, *spec
    )
    return y, None if running is None or spec.frozen else (mean, rstd, count)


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
    """The backward operator's gradients, or the formula's if they will be differentiated."""
    stats = as_tensors(stats, dy)
    if x is None or not is_first_order(dy):
        return formula.backward(spec, dy, x, weight, bias, mask, stats, needs)
    with outside_torch_function():
        tensors = (dy, x, weight, bias, mask, stats.mean, stats.rstd)
        found = iter(torch.ops.fastnorm.backward(json.dumps(spec), *tensors, needs))
    dx, dweight, dbias = (next(found) if need else None for need in needs)
    return dx, dweight, dbias


def _spec_of(fields: Any) -> Spec:
    kind = fields[0] if fields[0].endswith(("_norm", "mvn")) else f"{fields[0]}_norm"  # as stored
    return Spec(kind, *fields[1:4], tuple(fields[4]), *fields[5:])  # type: ignore[call-arg]


@lru_cache
def _parsed(text: str) -> Spec:
    return _spec_of(json.loads(text))


def _norm(x: Tensor, weight: Any, bias: Any, mask: Any, mean: Any, var: Any, *fields: Any) -> Any:
    spec, tensors = _spec_of(fields), (x, weight, bias, mask, mean, var)
    # Only running statistics need the counts.
    is_counted = spec.kind in ("batch_norm", "instance_norm") and not spec.frozen
    if is_transformed():
        y, found = formula.forward(spec, x, weight, bias, mask, formula.given(spec, mean, var))
        return y, *found
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors[:3]):
        y, *statistics = _Differentiable.apply(*tensors, spec)  # type: ignore[no-untyped-call]
    else:
        y, *statistics = torch.ops.fastnorm.forward(json.dumps(spec), *tensors, is_counted)
    if not is_counted:
        absent = (x.new_empty(0, dtype=t) for t in (torch.float64, torch.float64, torch.int64))
        return y, *absent
    rstd, mean, *shared = statistics
    return y, mean, rstd, shared[0] if shared else count_values(spec, x, mask)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        (x, weight, bias, mask), spec = inputs[:4], inputs[-1]
        y, *statistics = torch.ops.fastnorm.forward(json.dumps(spec), *inputs[:-1], True)
        # Without an activation the bias's values do not matter, so it may change before backward.
        saved_bias, unsaved_bias = (bias, None) if spec.activation else (None, bias)
        x = None if is_linear(spec, weight, bias, mask) else x
        ctx.save_for_backward(x, weight, saved_bias, mask)
        ctx.mark_non_differentiable(*statistics)
        ctx.set_materialize_grads(False)
        mean = None if spec.kind == "rms_norm" else statistics[1]
        ctx.state = spec, Stats(mean, statistics[0], spec.frozen), unsaved_bias
        return y, *statistics

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        x, weight, bias, mask = ctx.saved_tensors
        spec, stats, unsaved_bias = ctx.state
        bias, needs = unsaved_bias if bias is None else bias, ctx.needs_input_grad[:3]
        if dy is None:
            return (None,) * 7
        return *gradients(spec, dy, x, weight, bias, mask, stats, needs), None, None, None, None


def _forward(
    text: str, x: Tensor, weight: Any, bias: Any, mask: Any, mean: Any, var: Any, measures: bool
) -> list[Tensor]:
    """y, and if it `measures`: rstd, the mean unless it is RMS norm, and all ranks' count."""
    spec, x = _parsed(text), in_torch_layout(x)
    given = None if mean is None else Running(mean, var, 0.0)
    moments = kernels.shared_moments(spec, x, mask)
    results = kernels.forward(spec, x, weight, bias, mask, given, measures, moments)
    if not measures:
        return [results]
    y, stats = results[0], as_tensors(results[1], x)
    statistics = (stats.rstd, stats.mean, None if moments is None else moments.count)
    return [y, *(each.contiguous() for each in statistics if each is not None)]


def _fake_forward(text: str, x: Tensor, *arguments: Any) -> list[Tensor]:
    spec, measures = _parsed(text), arguments[-1]
    types = [torch.float64] * (1 + (spec.kind != "rms_norm")) + [torch.int64] * bool(
        spec.process_group
    )
    statistics = [x.new_empty(statistics_shape(spec, x), dtype=t) for t in types if measures]
    return [torch.empty_like(in_torch_layout(x), dtype=result_type(x)), *statistics]


def _backward(text: str, dy: Tensor, x: Tensor, *arguments: Any) -> list[Tensor]:
    """The gradients that are needed."""
    spec, (weight, bias, mask, mean, rstd, needs) = _parsed(text), arguments
    x, stats = in_torch_layout(x), Stats(mean, rstd, spec.frozen)
    dx, *others = kernels.backward(spec, dy, x, weight, bias, mask, stats, needs)
    pairs = zip(others, (weight, bias), strict=True)
    grads = [grad.to(of.dtype).contiguous() for grad, of in pairs if grad is not None]
    return grads if dx is None else [dx, *grads]


def _fake_backward(text: str, dy: Tensor, x: Tensor, *arguments: Any) -> list[Tensor]:
    parameters, needs = arguments[:2], arguments[-1]
    grads = [p.new_empty(p.shape) for p, need in zip(parameters, needs[1:], strict=True) if need]
    return [torch.empty_like(in_torch_layout(x), dtype=result_type(x))] * needs[0] + grads


def _register() -> Any:
    library: Any = torch.library.Library("fastnorm", "DEF")  # type: ignore[no-untyped-call]
    # They take any strides, so the compiler may leave data as its convolutions want them.
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
    library.impl(library.define(_NORM, tags=tags), _norm, "CompositeImplicitAutograd")
    bare = ((_FORWARD, _forward, _fake_forward), (_BACKWARD, _backward, _fake_backward))
    for schema, real, fake in bare:
        name = library.define(schema, tags=tags)
        library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastnorm::{name}", fake, lib=library)
    return library


_library = _register()  # The operators last as long as it does.
