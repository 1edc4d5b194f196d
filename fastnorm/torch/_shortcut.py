"""Ordinary inference on the CPU, in one step.

Inside a model, each layer finds the cache cold, and a Python function then costs about 4 µs. The
routes take a dozen, which is all that the kernels gain on a norm of a megabyte.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, channels_last, get_num_threads, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_variadic

from fastnorm import _core
from fastnorm.torch._internals import count_dispatch_modes, in_profiler


def infer(
    operator: str,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    groups: int = 0,
    running: tuple[Any, Any] = (None, None),
    axis: int = -1,
) -> Tensor | None:
    """The norm's result, or None if the call needs the routes. `running` is only read."""
    if is_grad_enabled() or is_dynamo_compiling() or type(x) is not Tensor or not x.is_cpu:
        return None
    if has_torch_function_variadic(x, weight, bias) or count_dispatch_modes() or in_profiler():
        return None
    get_num_threads()  # See `is_unobserved`.
    try:
        if not (x.is_contiguous() or x.is_contiguous(memory_format=channels_last)):
            return None
        norm = _core.define(operator, x, weight, bias, axis=axis, num_groups=groups, eps=eps)
        y: Tensor = norm.forward(running_mean=running[0], running_var=running[1])
    except (TypeError, ValueError, RuntimeError):
        return None  # The front end refuses whatever is traced, transformed, sparse or wrong.
    return y
