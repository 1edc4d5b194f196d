"""`torch.ops.fastnorm.norm` and its backward, for dispatch modes and tensor subclasses.

Stored programs name them, so their schemas are fixed.

An operator that writes to its arguments cannot have a derivative, so these return the
statistics and leave the running ones to the caller. An output that is absent is an empty tensor.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastnorm import Stats
from fastnorm.torch import _formula, _kernels
from fastnorm.torch._context import is_first_order
from fastnorm.torch._internals import in_forward_mode
from fastnorm.torch._running import Running
from fastnorm.torch._spec import (
    Gradients,
    Needs,
    Spec,
    count_values,
    in_torch_layout,
    is_linear,
    result_type,
    statistics_shape,
)

TENSORS = "Tensor x, Tensor? weight, Tensor? bias, Tensor? mask"
SPEC = (
    "str kind, float eps, str? activation, float negative_slope, int[] axis, int groups, "
    "bool frozen, str? process_group, bool normalize_variance, str eps_mode"
)
_FORWARD = (
    f"({TENSORS}, Tensor? given_mean, Tensor? given_var, {SPEC})"
    " -> (Tensor y, Tensor mean, Tensor rstd, Tensor count)"
)
BACKWARD = (
    f"(Tensor dy, {TENSORS}, Tensor mean, Tensor rstd, bool[3] needs, {SPEC})"
    " -> (Tensor dx, Tensor dweight, Tensor dbias)"
)

# They take any strides, so the compiler may leave data in the layout that its convolutions want.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)

library = torch.library.Library("fastnorm", "DEF")  # type: ignore[no-untyped-call]


def spec_of(fields: tuple[Any, ...]) -> Spec:
    return Spec(*fields[:4], tuple(fields[4]), *fields[5:])  # type: ignore[call-arg]


def absent(x: Tensor) -> Tensor:
    return x.new_empty(0, dtype=torch.float64)


def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    given_mean: Tensor | None,
    given_var: Tensor | None,
    *fields: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if in_forward_mode():  # The dispatcher would drop the tangent without a word.
        raise NotImplementedError(
            "forward-mode derivatives cannot pass through an exported or traced fastnorm "
            "operator; take them on the model itself"
        )
    spec, x = spec_of(fields), in_torch_layout(x)
    given = None
    if spec.frozen and given_mean is not None and given_var is not None:
        given = Running(given_mean, given_var, 0.0)
    moments = _kernels.shared_moments(spec, x, mask)
    y, stats = _kernels.forward(spec, x, weight, bias, mask, given, True, moments)
    stats = _kernels.as_tensors(stats, x)
    if moments is not None:
        count = moments.count
    else:
        count = count_values(spec, x, mask) if _is_counted(spec) else absent(x).long()
    mean = absent(x) if stats.mean is None else stats.mean
    return y, mean.contiguous(), stats.rstd.contiguous(), count.contiguous()


def _is_counted(spec: Spec) -> bool:
    """Only running statistics need the counts."""
    return spec.kind in ("batch", "instance") and not spec.frozen


def fake_forward(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    spec = spec_of(arguments[-len(Spec._fields) :])
    shape = statistics_shape(spec, x)
    return (
        torch.empty_like(in_torch_layout(x), dtype=result_type(x)),
        absent(x) if spec.kind == "rms" else x.new_empty(shape, dtype=torch.float64),
        x.new_empty(shape, dtype=torch.float64),
        x.new_empty(shape if _is_counted(spec) else [0], dtype=torch.int64),
    )


def backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    needs: list[bool],
    *fields: Any,
) -> tuple[Tensor, ...]:
    spec, x = spec_of(fields), in_torch_layout(x)
    stats = Stats(None if spec.kind == "rms" else mean, rstd, spec.frozen)
    wanted = (needs[0], needs[1], needs[2])
    grads = _kernels.backward(spec, dy, x, weight, bias, mask, stats, wanted)
    dx, dweight, dbias = (absent(x) if grad is None else grad for grad in grads)
    return dx, dweight.contiguous(), dbias.contiguous()


def fake_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    needs: list[bool],
    *fields: Any,
) -> tuple[Tensor, ...]:
    return (
        torch.empty_like(in_torch_layout(x), dtype=result_type(x)) if needs[0] else absent(x),
        weight.new_empty(weight.shape) if weight is not None and needs[1] else absent(x),
        bias.new_empty(bias.shape) if bias is not None and needs[2] else absent(x),
    )


def gradients(
    spec: Spec,
    dy: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    needs: Needs,
    operator: Any = None,
) -> Gradients:
    """The backward operator's gradients, or the formula's if they will be differentiated."""
    if x is None:
        scale = rstd if weight is None else rstd * weight
        return dy * _formula.aligned("weight", scale, spec, dy), None, None
    mean = absent(x) if mean is None else mean
    if not is_first_order(dy):
        given = (mean, rstd) if spec.frozen else None
        return _formula.backward(spec, dy, x, weight, bias, mask, given, needs)
    operator = operator or torch.ops.fastnorm.norm_backward
    grads = operator(dy, x, weight, bias, mask, mean, rstd, needs, *spec)
    dx, dweight, dbias = (grad if need else None for grad, need in zip(grads, needs, strict=True))
    return dx, dweight, dbias


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    spec, (x, weight, bias, mask) = spec_of(inputs[-len(Spec._fields) :]), inputs[:4]
    # The same as the eager route: checkpointing may run forward by one and again by the other.
    ctx.save_for_backward(None if is_linear(spec, weight, bias, mask) else x, weight, bias, mask)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.spec, ctx.statistics = spec, output[1:3]


def differentiate(
    ctx: Any, dy: Tensor | None, *_: None, operator: Any = None
) -> tuple[Tensor | None, ...]:
    x, weight, bias, mask = ctx.saved_tensors
    mean, rstd = ctx.statistics
    needs, others = ctx.needs_input_grad[:3], ctx.needs_input_grad[3:]
    grads: Gradients = (None, None, None)
    if dy is not None:
        grads = gradients(ctx.spec, dy, x, weight, bias, mask, mean, rstd, needs, operator)
    return *grads, *[None] * len(others)


def _refuse_to_differentiate(*_: Any) -> None:
    raise NotImplementedError(
        "a traced fastnorm backward has no derivative; take higher derivatives on the model itself"
    )


def register(schema: str, real: Any, fake: Any) -> str:
    """Define an operator, and return its full name."""
    name = library.define(schema, tags=_TAGS)  # type: ignore[no-untyped-call]
    library.impl(name, real, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"fastnorm::{name}", fake, lib=library)
    return f"fastnorm::{name}"


torch.library.register_autograd(
    register(f"norm{_FORWARD}", _forward, fake_forward),
    differentiate,
    setup_context=save,
    lib=library,
)
torch.library.register_autograd(
    register(f"norm_backward{BACKWARD}", backward, fake_backward),
    _refuse_to_differentiate,
    lib=library,
)
