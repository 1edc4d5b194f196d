"""What torch is doing around a call, which decides how the call may be made."""

from __future__ import annotations

import torch
from torch import Tensor, get_num_threads, nn, strided
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import has_torch_function_unary

from fastnorm.torch._internals import (
    count_dispatch_modes,
    in_export,
    in_forward_mode,
    in_jit_trace,
    in_torch_func,
    is_legacy_batchedtensor,
    is_virtual_zero,
)

_PLAIN = frozenset({Tensor, nn.Parameter, type(None)})


def is_unobserved(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """Whether these are ordinary tensors, and only autograd could be watching what happens."""
    return (
        not is_dynamo_compiling()
        and type(x) in _PLAIN
        and type(weight) in _PLAIN
        and type(bias) in _PLAIN
        and (x.is_cpu or x.is_cuda)
        and x.layout is strided
        and not (
            x.is_nested
            or has_torch_function_unary(x)
            or count_dispatch_modes()
            or in_torch_func()
            or in_forward_mode()
            or in_jit_trace()
        )
        # torch gives a new thread its thread count only when it is first asked for it.
        and get_num_threads() > 0
    )


def has_function_mode(x: Tensor) -> bool:
    """Whether a mode, such as that of `torch.set_default_device`, asks to be passed each call."""
    return not is_dynamo_compiling() and type(x) in _PLAIN and has_torch_function_unary(x)


def is_recorded(x: Tensor) -> bool:
    """Whether a tracer is making a program that must run without fastnorm."""
    return isinstance(x, Proxy) or in_export() or (not is_dynamo_compiling() and in_jit_trace())


def is_transformed() -> bool:
    """Whether forward mode or a `torch.func` transform needs to see each step."""
    return in_torch_func() or in_forward_mode()


def is_first_order(dy: Tensor) -> bool:
    """Whether a backward pass wants just one gradient, and will not differentiate it."""
    return not (torch.is_grad_enabled() or is_transformed() or is_legacy_batchedtensor(dy))


def is_plain_backward(dy: Tensor, x: Tensor | None) -> bool:
    """Whether a backward pass may hand these to a kernel."""
    return is_unobserved(dy, x, None) and not (is_legacy_batchedtensor(dy) or is_virtual_zero(dy))


def needs_torch_operators(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """Whether a tracer, the device or a tensor's class knows only torch's own operators."""
    return (
        is_recorded(x)
        or not (x.is_cpu or x.is_cuda)
        or x.is_nested
        or x.layout != strided
        or any(_dispatches_itself(type(tensor)) for tensor in (x, weight, bias))
    )


def _dispatches_itself(cls: type) -> bool:
    """True of DTensor, say, but not of a subclass that only carries metadata."""
    return cls not in _PLAIN and any(
        "__torch_dispatch__" in base.__dict__ for base in cls.__mro__ if base is not Tensor
    )
