"""Chooses the executor of each call, and keeps the running statistics."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from fastnorm.torch import _context
from fastnorm.torch._executors import eager, native, operator
from fastnorm.torch._executors.running import check_running, update_running
from fastnorm.torch._spec import Found, Running, Spec, in_torch_layout, result_type

Executor = Callable[..., tuple[Tensor, Found | None]]


def normalize(
    spec: Spec,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None = None,
    running: Running | None = None,
) -> Tensor:
    y: Tensor
    if mask is not None and not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}, but must be a torch.Tensor")
    execute = _choose(spec, x, weight, bias, mask, running)
    if execute is None:
        y = handle_torch_function(normalize, (x,), spec, x, weight, bias, mask, running)
        return y
    y, found = execute(spec, x, weight, bias, mask, running)
    if running is not None and found is not None:
        check_running(running, x)
        update_running(running, spec, found)
    return y


def _choose(
    spec: Spec,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    running: Running | None,
) -> Executor | None:
    """None if a function mode, or x's own class, is to be passed the call first."""
    is_compiled = is_dynamo_compiling()
    if native.is_lax(spec, x, running) and native.has(spec, weight, bias, mask):
        return native.execute
    if not is_compiled and eager.accepts(x, weight, bias):
        return eager.execute
    if _context.is_recorded(x):  # A tracer cannot follow the formula's collectives.
        return operator.execute if spec.process_group else native.execute
    if _context.needs_torch_operators(x, weight, bias):
        return native.execute
    if not is_compiled and _context.awaits_torch_function(x):
        return None
    is_fusible = is_compiled and spec.frozen and mask is None
    return native.execute if is_fusible or _context.is_transformed() else operator.execute


def add_and_normalize(
    spec: Spec, x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum. Only the kernels take both in one pass."""
    if type(residual) is Tensor and _choose(spec, x, weight, bias, None, None) is eager.execute:
        y, total = eager.execute(spec, x, weight, bias, None, None, residual)[0]
        return y, total
    if residual.shape != x.shape:
        raise ValueError(
            f"residual has shape {list(residual.shape)}, but needs the input's, {list(x.shape)}"
        )
    total = x.to(result_type(x)) + residual.to(result_type(residual))
    total = total if total.is_nested else in_torch_layout(total)
    return normalize(spec, total, weight, bias).to(result_type(x)), total
