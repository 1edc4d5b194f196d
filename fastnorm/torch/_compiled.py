"""The kernels inside a graph of `torch.compile`.

A compiled graph has no use for an operator's derivative, but would still pass through the Python
that checks for one, twice a call. So the compiler is shown `fastnorm::compiled`, which it expands
into operators that have none, and that return no more than is needed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastnorm.torch import _kernels, _operators
from fastnorm.torch._operators import SPEC, TENSORS, library, register, spec_of
from fastnorm.torch._spec import in_torch_layout, result_type


def _output(x: Tensor, weight: Any, bias: Any, mask: Any, *fields: Any) -> Any:
    return _kernels.define(spec_of(fields), in_torch_layout(x), weight, bias, mask).forward()


def _fake_output(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(in_torch_layout(x), dtype=result_type(x))


def _forward(x: Tensor, weight: Any, bias: Any, mask: Any, *fields: Any) -> tuple[Tensor, ...]:
    norm = _kernels.define(spec_of(fields), in_torch_layout(x), weight, bias, mask)
    y, stats = norm.forward(return_stats=True)
    mean = _operators.absent(x) if stats.mean is None else stats.mean.contiguous()
    return y, mean, stats.rstd.contiguous()


def _fake_forward(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return _operators.fake_forward(x, *arguments)[:3]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = torch.ops.fastnorm.bare_forward(*inputs)
        _operators.save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        return _operators.differentiate(ctx, dy, operator=torch.ops.fastnorm.bare_backward)


def _expand(x: Tensor, weight: Any, bias: Any, mask: Any, updates: bool, *fields: Any) -> Any:
    """y, and also the mean and rstd if there are running statistics to update."""
    tensors = (x, weight, bias, mask)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        results = _Differentiable.apply(*tensors, *fields)  # type: ignore[no-untyped-call]
    elif updates:
        results = torch.ops.fastnorm.bare_forward(*tensors, *fields)
    else:
        results = [torch.ops.fastnorm.bare_output(*tensors, *fields)]
    return list(results if updates else results[:1])


register(f"bare_output({TENSORS}, {SPEC}) -> Tensor", _output, _fake_output)
register(f"bare_forward({TENSORS}, {SPEC}) -> (Tensor, Tensor, Tensor)", _forward, _fake_forward)
register(f"bare_backward{_operators.BACKWARD}", _operators.backward, _operators.fake_backward)
library.define(f"compiled({TENSORS}, bool updates, {SPEC}) -> Tensor[]")  # type: ignore[no-untyped-call]
library.impl("compiled", _expand, "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]
normalize = torch.ops.fastnorm.compiled
